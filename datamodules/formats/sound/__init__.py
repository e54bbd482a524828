"""Readers of datasets that label sound and speech."""
