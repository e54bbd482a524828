"""ClipBERT: a trainable 2D CNN on a few sampled frames, and one BERT over its grid and the text."""
