"""The checkpoint format, its store, and the one rule for deleting."""
