"""Baselines and benchmark drivers. The product never imports these."""
