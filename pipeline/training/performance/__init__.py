"""Choosing kernels and the size of a micro-batch by trial."""
