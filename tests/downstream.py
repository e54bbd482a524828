"""Generated videos with every kind of annotation, and short fine-tuning runs on them."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

import pipeline
from datamodules import Caption, Record
from datamodules.core.record import Label, Question, Score
from datamodules.media import write_video
from datamodules.shards.format.manifest import Extractor, Manifest, VideoSummary
from datamodules.shards.format.writer import encode_features, write_shard
from launch.subcommands.demo_clips import COLOURS, FPS, GROUNDS, SAMPLE_RATE, SHAPES, SIZE, Scene, draw, sound
from pipeline.hub.exporting import write_export
from tests.every_model import Bench

CORE_TASKS = ["retrieval", "classification", "segmentation", "localisation", "qa", "captioning"]
_WORDS = [*GROUNDS, *COLOURS, *SHAPES]
CODED = Extractor("coded", "synthetic", len(_WORDS))
KINDS = {"classification": ["ground"], "segmentation": ["step"], "anticipation": ["step"], "recommendation": ["viewer"]}
QUIET = {"trainer.accelerator": "cpu", "trainer.workers": 0, "wandb.mode": "disabled"}
BRIEF = {
    "trainer.steps": 2,
    "trainer.log_every": 1,
    "stages.all.global_batch_size": 6,
    "stages.all.group_size": 2,
    "stages.all.groups_per_micro_batch": 3,
}


def story(number, rng):
    """A record, and the scene of each of its seconds: bare ground, then three shapes whose colours follow in order."""
    ground, first, colours = str(rng.choice(list(GROUNDS))), rng.integers(len(COLOURS)), list(COLOURS)
    scenes = [Scene(colours[(first + n) % len(colours)], str(rng.choice(SHAPES)), "left", ground) for n in range(3)]
    lengths = [rng.integers(1, 6), *rng.integers(1, 4, 3)]
    edges = np.cumsum(lengths).astype(float).tolist()
    timed = list(zip(scenes, pairwise(edges), strict=True))
    scene, span = timed[rng.integers(3)]
    options = rng.permutation([scene.colour, *rng.choice([c for c in colours if c != scene.colour], 2, False)]).tolist()
    claimed, mood = str(rng.choice([scene.shape, rng.choice(SHAPES)], p=[0.25, 0.75])), rng.integers(2)
    record = Record(
        f"v{number}",
        tuple(Caption(f"a {scene.colour} {scene.shape} on {ground}", *span) for scene, span in timed),
        duration=edges[-1],
        subtitles=(Caption("a " + ("circle", "cross")[mood], 0, edges[-1]),),
        questions=(
            Question("a", "choice", tuple(options), options.index(scene.colour), *span, "choice"),
            Question(scene.colour, "open", (), scene.shape.title(), *span, "open"),
            Question(f"a {scene.shape} on ___", "open", (), ground, *span, "blank"),
            Question(f"a {claimed}", "statement", (), claimed == scene.shape, *span, "statement"),
        ),
        classes=(
            Label(ground, "ground"),
            Label("dark" if ground in ("black", "brown") else "light", "shade"),
            Label(f"fan of {scenes[0].colour} on {ground}", "viewer"),
            *(Label(scene.colour, "step", n, *span) for n, (scene, span) in enumerate(timed)),
        ),
        scores=(Score(list(GROUNDS).index(ground) - 1.5 + 2.0 * mood - 1),),
        steps=tuple(scene.colour for scene in scenes),
    )
    return record, ground, [None] * lengths[0] + [s for s, n in zip(scenes, lengths[1:], strict=True) for _ in range(n)]


def write_coded(folder, count, seed, edit=lambda record: record, spoil=()):
    """Feature shards, whose rows name what is shown, with noise."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)

    def video(number):
        record, ground, seconds = story(number, rng)
        rows = np.array([[word in (scene or [ground]) for word in _WORDS] for scene in seconds], dtype=float)
        rows += 0.1 * rng.normal(size=rows.shape) + (np.nan if record.video_id in spoil else 0)
        return edit(record), {"coded.npy": encode_features(rows)}

    shards = [write_shard(folder / "shard-000000.tar", map(video, range(count)))]
    Manifest(shards, streams={"coded": CODED}, settings={"split": f"seed{seed}"}).write(folder)
    return folder


def write_synthetic(folder, count, seed):
    """The same stories as real videos with sound."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)

    def video(number):
        record, ground, seconds = story(number, rng)
        bare = np.full((FPS, SIZE, SIZE, 3), GROUNDS[ground], dtype=np.uint8)
        frames = np.concatenate([draw(scene, rng)[FPS : 2 * FPS] if scene else bare for scene in seconds])
        audio = np.concatenate([sound(s)[:SAMPLE_RATE] if s else np.zeros(SAMPLE_RATE, np.float32) for s in seconds])
        write_video(folder / "clip.mp4", frames, FPS, audio, SAMPLE_RATE)
        return record, {"mp4": (folder / "clip.mp4").read_bytes()}

    shards = [write_shard(folder / "shard-000000.tar", map(video, range(count)))]
    Manifest(shards, VideoSummary(SIZE, FPS, count, True)).write(folder)
    return folder


def export_new(model, shards, folder, overrides=None):
    """An untrained tiny model that reads these shards."""
    write_export(Bench.new(model, shards, overrides).saved, folder)
    return folder


@dataclass
class FineTune:
    """Calling it trains, so it is also a case for `tests.ranks.launch`."""

    recipe: str
    init: object
    shards: object
    out: object
    overrides: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def __call__(self):
        kinds = KINDS.get("classification" if self.recipe == "linear_probe" else self.recipe)
        settings = QUIET | BRIEF | ({"task.kinds": kinds} if kinds else {}) | self.overrides
        pipeline.train(f"finetune/{self.recipe}", self.shards, self.out, settings, init=self.init, **self.options)
        return self.out

    def into(self, out, overrides=None, **options):
        return replace(self, out=out, overrides=self.overrides | (overrides or {}), options=self.options | options)


def score(task, model, shards, settings=None, **options):
    return pipeline.evaluate(task, model, shards, settings, **{"workers": 0, "device": "cpu"} | options)
