"""`vidlang compare`: many models pre-trained, fine-tuned and scored under one plan."""
