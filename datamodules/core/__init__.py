"""The typed Record, errors, limits and small helpers. It imports nothing else of ours."""
