"""The training loop and everything that keeps it alive: strategies, checkpoints, tracking, signals."""
