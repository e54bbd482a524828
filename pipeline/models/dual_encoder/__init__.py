"""A plain dual encoder: the control that a pre-trained architecture should beat."""
