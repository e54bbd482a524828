"""The decoder backends and what they share."""
