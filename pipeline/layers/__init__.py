"""The padding-free transformer. States are flat `(tokens, width)`; only attention sees sequence boundaries."""
