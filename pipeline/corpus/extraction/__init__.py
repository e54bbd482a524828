"""`extract`: shards to a stream of features, regions, actions or dense captions that joins to them by key."""

from datamodules.core.exports import lazy_exports

__all__ = ["extract"]
__getattr__ = lazy_exports(__name__, {"command": __all__})
