"""Writing, indexing and reading shards, and the order of their records."""
