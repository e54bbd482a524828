"""Tasks that write or choose text."""
