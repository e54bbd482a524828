"""HERO: a cross-modal transformer over each subtitle, then a temporal one over the whole clip."""
