"""`transcribe`: the speech in some shards as timed narration, in shards that join to them by key."""

from datamodules.core.exports import lazy_exports

__all__ = ["transcribe"]
__getattr__ = lazy_exports(__name__, {"command": __all__})
