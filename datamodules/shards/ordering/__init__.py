"""Which record sits at each position of a run."""
