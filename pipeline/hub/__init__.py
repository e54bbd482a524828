"""Exports, and importing the authors' checkpoints."""
