"""Measuring a recipe on the hardware at hand, apart from any run."""
