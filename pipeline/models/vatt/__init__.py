"""VATT: transformers over raw video, audio and text."""
