"""Readers of datasets that label actions and steps."""
