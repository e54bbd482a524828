"""Devices, weights by name, and checks of paths."""
