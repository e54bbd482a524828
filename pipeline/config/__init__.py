"""Recipes: typed sections, and reading them from YAML with dotted overrides."""
