"""`extract`: shards to a stream of features, regions, actions or dense captions that joins to them by key."""

from pipeline.extraction.command import extract

__all__ = ["extract"]
