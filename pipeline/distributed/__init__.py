"""Ranks, the collectives between them, and the watchdog that ends a stuck one."""
