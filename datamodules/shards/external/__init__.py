"""Tars that other programs wrote: finding their records, reading them in place, and fetching them to convert."""
