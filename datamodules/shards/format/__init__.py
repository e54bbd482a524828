"""What a folder of shards holds, and how it is written."""
