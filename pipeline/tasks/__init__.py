"""Downstream tasks, each written once against an architecture's Downstream."""
