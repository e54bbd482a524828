"""What all architectures share: their interfaces, the registry, and a model as it is saved."""
