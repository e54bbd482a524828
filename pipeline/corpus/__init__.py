"""Commands that run a model or a loader over shards."""
