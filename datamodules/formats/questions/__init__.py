"""Readers of datasets of questions and queries about videos."""
