"""Worker processes that survive a decoder's hang or crash, and how their batches reach the device."""
