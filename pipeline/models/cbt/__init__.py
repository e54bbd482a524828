"""CBT: a text, a visual and a cross-modal transformer, trained by contrast on continuous features."""
