"""Sources to shards, and checking the result."""
