"""Weights & Biases: one run across restarts and outages, which never prompts and never stops training.

Training only appends to a journal. A thread sends the journal on, from wherever the server's copy of the run ends.
"""

from pipeline.tracking.tracker import JOURNAL_NAME, Tracker

__all__ = ["JOURNAL_NAME", "Tracker"]
