"""ActBERT: streams of words, actions and regions, joined by tangled blocks."""
