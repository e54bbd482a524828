"""Tasks that rank videos or moments."""
