"""Labelled excerpts of YouTube uploads, which some downloaders cut out and others keep whole."""

from collections import Counter
from collections.abc import Iterator, Mapping

from datamodules.core.record import Label, Source, Span
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.videos import VideoFolder

Excerpts = Mapping[tuple[str, Span], tuple[str, list[Label]]]
"""By upload and span: the place in the annotations, and the labels, of which a test set may have none."""

# The ActivityNet crawler and CVDF pad the seconds; audiosetdl counts milliseconds.
_CUT_NAMES = (
    *("{id}_{start:06.0f}_{end:06.0f}", "{id}_{start:g}_{end:g}", "{id}_{start_ms:.0f}_{end_ms:.0f}"),
    *(
        "{id}_{start:.1f}_{end:.1f}",
        "{id}_{start:.3f}_{end:.3f}",
        "{id}_{start:g}-{end:g}",
        "{id}_{start:.1f}-{end:.1f}",
    ),
    *("{id}_{start:06.0f}", "{id}_{start:g}", "{id}_{start:.3f}", "{id}_{start_ms:.0f}"),
)


def cut_names(upload: str, span: Span) -> list[str]:
    times = {"start": span[0], "end": span[1], "start_ms": 1000 * span[0], "end_ms": 1000 * span[1]}
    return [name.format(id=upload, **times) for name in _CUT_NAMES]


def excerpt_sources(excerpts: Excerpts, folder: VideoFolder) -> Iterator[Source]:
    """A name with times marks a cut file. One named by id alone is left for `Record.fitted_to` to tell by duration."""
    counts = Counter(upload for upload, _ in excerpts)
    for (upload, (start, end)), (where, labels) in excerpts.items():
        names = cut_names(upload, (start, end))
        cut = folder.first(*names, f"Y{names[4]}")
        is_alone = counts[upload] == 1
        is_valid = 0 <= start < end
        # A file that has to serve several excerpts can only be the whole upload.
        span = None if is_valid and (cut or is_alone) else (start, end)
        draft = Draft()
        for label in labels:
            draft.label(where, label, span)
        if not labels:
            draft.segment(where, span)
        path = cut or folder.find(upload, f"Y{upload}", f"id_{upload}")
        excerpt = None if cut or span else (start, end)
        yield draft.to_source(upload if is_alone else names[0], path, excerpt=excerpt)
