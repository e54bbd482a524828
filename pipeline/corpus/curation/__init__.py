"""`curate`: a view of some shards with better captions and fewer videos, which copies no video.

It measures first (`fit`, `fingerprints`), a shard at a time and into files that are kept (`measurements`). It then
decides (`selection`, `duplicates`), holding a few numbers for each video, and writes the view (`view`, `page`).
"""

from datamodules.core.exports import lazy_exports

__all__ = ["curate"]
__getattr__ = lazy_exports(__name__, {"command": __all__})
