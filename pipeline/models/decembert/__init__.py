"""DeCEMBERT: one BERT over frames, dense captions and a window of narration."""
