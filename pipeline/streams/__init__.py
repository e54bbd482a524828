"""What models read beside features and frames: detected regions, actions and dense captions."""
