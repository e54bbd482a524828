"""Packed sequences, attention masks, and the kernels that work on them."""
