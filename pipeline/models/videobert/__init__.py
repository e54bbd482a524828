"""VideoBERT: BERT over words and visual words."""
