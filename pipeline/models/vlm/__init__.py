"""VLM: one encoder, whose attention mask suits it to each task."""
