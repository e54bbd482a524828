"""A query's time and recall in a search index of a million clips.

    python -m benchmarks.search_scale [CLIPS [WIDTH]]

The embeddings are synthetic, and shaped as a dual encoder's are: a few directions hold most of the variance, and the
videos and the texts each share an offset of their own. The time leaves out the text encoder.
"""

import json
import statistics
import sys
import time
from tempfile import TemporaryDirectory

import numpy as np

from pipeline.hub.search_index import SearchIndex
from pipeline.inference import PART_VIDEOS

_QUERIES, _TOP = 50, 10


def measure(clips: int = 1_000_000, width: int = 768) -> dict[str, float]:
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((width, width)))[0] / np.sqrt(np.arange(1, width + 1))[:, None]

    def embeddings(count: int, offset: np.ndarray) -> np.ndarray:
        rows = rng.standard_normal((count, width), np.float32) @ basis.astype(np.float32) + offset
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    video_offset, text_offset = 0.15 * rng.standard_normal((2, width), np.float32)
    queries, scores = embeddings(_QUERIES, text_offset), []
    with TemporaryDirectory() as folder:
        index = SearchIndex.for_weights(folder, "synthetic")
        for first in range(0, clips, PART_VIDEOS):
            rows = embeddings(min(PART_VIDEOS, clips - first), video_offset)
            index.add([str(first + number) for number in range(len(rows))], rows)
            scores.append(queries @ rows.T)
        exact, seconds, recalls = np.argsort(-np.concatenate(scores, 1))[:, :_TOP], [], []
        for query, best in zip(queries, exact.tolist(), strict=True):
            start = time.perf_counter()
            found = index.nearest(query, _TOP)
            seconds.append(time.perf_counter() - start)
            recalls.append(len({int(one.video) for one in found} & set(best)) / _TOP)
    return {
        "milliseconds": 1000 * statistics.median(seconds),
        "first_query_milliseconds": 1000 * seconds[0],
        "recall": statistics.mean(recalls),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
