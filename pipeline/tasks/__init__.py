"""Downstream tasks, written against what a network can do."""
