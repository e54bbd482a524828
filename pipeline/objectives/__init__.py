"""Corruptions and losses, each written once. A loss is one value for each group, reduced in fp32."""
