"""Readers of datasets that describe clips or pictures in sentences."""
