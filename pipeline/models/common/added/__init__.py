"""Objectives that a recipe adds to a model whose paper does not use them.

Each has its own head, and makes its own forward pass over one more pair of clip and caption sampled from each record.
"""
