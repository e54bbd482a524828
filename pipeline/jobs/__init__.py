"""`train`: a run folder, one `Trainer.fit` for each stage, and going back after a divergence."""
