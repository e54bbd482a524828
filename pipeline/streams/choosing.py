"""Finding the stream that a recipe names, or saying how to add it."""

import shlex

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import StreamKind
from datamodules.shards.shardset import ShardSet

AUTO = "auto"
TINY = "tiny"
"""Not a stored stream: a simple stand-in that the loader derives as it goes."""


def stored_stream(shards: ShardSet, kind: StreamKind, name: str) -> str:
    """The name of the stream of this kind that `name` selects. "auto" takes the newest."""
    held = list(shards.streams_of(kind))
    if name in held or (name == AUTO and held):
        return held[0] if name == AUTO else name
    what = kind.replace("_", " ")
    lacks = f"no {what}" if name == AUTO else f"no {what} named {name} (it has: {', '.join(held) or 'none'})"
    raise UserError(f"{shards.location} has {lacks}; {_remedy(shards, kind, name)}")


def require_video(shards: ShardSet, kind: StreamKind) -> None:
    if shards.video is None:
        raise UserError(
            f"{TINY} {kind.replace('_', ' ')} are derived from frames, and {shards.location} has no video; give it the "
            f"shards that `vidlang prepare` wrote. Or, to use stored ones, {_remedy(shards, kind, AUTO)}"
        )


def _remedy(shards: ShardSet, kind: StreamKind, name: str) -> str:
    def command(flags: str, needs_video: bool = False) -> str:
        source = "VIDEO_SHARDS" if needs_video and shards.video is None else shlex.quote(shards.location)
        return f"`vidlang extract {source} --backbone {flags}{'' if name == AUTO else f' --stream {name}'} --out DIR`"

    from_file = command("caption_file --annotations TABLE")
    if kind == "regions":
        ways = command("detr", needs_video=True)
    elif kind == "actions":
        ways = command("verbs")
    elif shards.streams_of("regions"):
        ways = f"{command('detections')} or {from_file}"
    else:
        ways = f"{command('captioner', needs_video=True)} or {from_file}"
    return f"add them with {ways}, and use DIR as the shards"
