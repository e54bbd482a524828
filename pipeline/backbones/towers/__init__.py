"""Public image, video and text encoders that `transformers` loads."""
