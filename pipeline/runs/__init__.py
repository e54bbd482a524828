"""The run folder and the state of a run. Nothing here imports torch."""
