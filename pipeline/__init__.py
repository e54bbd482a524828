"""Batches to gradients and scores."""
