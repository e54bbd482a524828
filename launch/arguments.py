"""The command line's grammar. Nothing here imports torch, so `--help` answers at once."""

import sys
from argparse import SUPPRESS
from fractions import Fraction
from importlib import metadata
from typing import Any, NoReturn

from jsonargparse import ArgumentParser
from jsonargparse.typing import ClosedUnitInterval, NonNegativeInt, PositiveInt

from datamodules.formats import FORMATS, TAR_FORMAT
from launch import exit_codes
from pipeline.config.corpus import DEFAULT_SCORER, DEFAULT_WHISPER
from pipeline.config.task import TASKS

RECIPE_FLAGS = {
    "steps": ("trainer.steps", "length of the whole run, which the stages share in the recipe's proportions"),
    "seed": ("trainer.seed", "seed of the data order, the first weights and dropout"),
    "backbone": ("video.backbone", "what makes features from video, or which stored ones to prefer"),
    "strategy": ("trainer.strategy", "ddp, fsdp or deepspeed"),
    "checkpoint_every": ("checkpoint.every", "steps between checkpoints"),
    "log_every": ("trainer.log_every", "steps between lines of metrics.jsonl"),
}
"""Short spellings of recipe keys."""

DOCTOR_REPORT = "vidlang-doctor.json"

_SHARDS = "a folder of tars, a brace pattern, a URL or pipe:COMMAND; or several by weight, as in '3*a::1*b'"
_JOINABLE = "one folder of tars, by its path, a brace pattern or a URL"
_PRECISIONS = ["fp32", "bf16", "fp16"]
_VIDEOS = "video files or folders of them, or one folder of shards"
_MODEL = "a run, a checkpoint, an export or its name on the Hugging Face Hub"
_RECIPE = "a shipped name such as univl/tiny, or a YAML file"
_OVERRIDES = "Any recipe key can be set as --section.key VALUE, such as --model.dropout 0."


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        print(f"vidlang: {' '.join(message.split())}. See `vidlang COMMAND --help`", file=sys.stderr)
        sys.exit(exit_codes.MISTAKE)


def rate(text: str) -> float:
    """A number or a fraction."""
    try:
        return float(Fraction(text))
    except ZeroDivisionError as error:
        raise ValueError(text) from error


def _guarding(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decode_deadline", type=float, default=60.0, help="seconds without a frame after which a decoder is killed"
    )


def _sharing(parser: ArgumentParser) -> None:
    _guarding(parser)
    parser.add_argument("--rank", type=NonNegativeInt, help="this host's number, from 0 (a Slurm array task's)")
    parser.add_argument("--world_size", type=PositiveInt, help="hosts that share the work (1, or a Slurm array's size)")


def _prepare(parser: ArgumentParser) -> None:
    parser.add_argument("format", help=", ".join(sorted([*FORMATS, TAR_FORMAT])))
    parser.add_argument(
        "--annotations",
        help="the annotation file or folder (for videos, subtitles, whisper and videofolder, the videos' folder)",
    )
    parser.add_argument(
        "--videos",
        help="the folder of video, picture or sound files; required without --features. For webdataset, the tars: "
        "a file, a folder, a brace pattern, a URL or pipe:COMMAND",
    )
    parser.add_argument("--out", required=True, help="the folder to write shards to")
    parser.add_argument("--split", help="keep only this split of the annotations")
    parser.add_argument(
        "--columns",
        nargs="+",
        action="extend",
        metavar="FIELD=COLUMN",
        help="for table and videofolder: their column names",
    )
    parser.add_argument("--exclude", help="a file of video ids to leave out: one on each line, or a table")
    parser.add_argument(
        "--features",
        nargs="+",
        help="store these in place of the videos: a folder of .npy, .npz or HDF5 files, or one .npz or HDF5 file. "
        "Several are concatenated",
    )
    parser.add_argument("--extractor", help="for --features: the name of what made them, such as s3d_howto100m")
    parser.add_argument("--rate", type=rate, help="for --features: their rows for each second, such as 1 or 2/3")
    parser.add_argument("--array", help="for --features: the array to read, where a video has several")
    parser.add_argument("--for", dest="recipe", help="store the size and frame rate that serve this recipe")
    parser.add_argument("--keep_source", action="store_true", help="store the files as they are, without re-encoding")
    parser.add_argument("--short_side", type=PositiveInt, help="pixels at most (256 unless --for is given)")
    parser.add_argument("--fps", type=float, help="frames a second at most (10 unless --for is given)")
    parser.add_argument("--crf", type=NonNegativeInt, help="H.264 quality; lower is finer (23)")
    parser.add_argument("--shard_records", type=PositiveInt, default=2000, help="videos in a shard at most")
    parser.add_argument("--shard_megabytes", type=float, default=1000.0, help="source files' size that ends a shard")
    parser.add_argument("--workers", type=NonNegativeInt, help="processes (one for each core)")
    _sharing(parser)


def _extract(parser: ArgumentParser) -> None:
    parser.add_argument("shards", help=_SHARDS)
    parser.add_argument(
        "--backbone",
        required=True,
        help="for features, a timm model such as resnet18, an image or video encoder on Hugging Face, s3d, colours, "
        "s3d_howto100m, s3d_howto100m_vlm, or several as in resnet152+s3d; for regions, detr or "
        "fasterrcnn_resnet50_fpn; for actions, verbs; for dense captions, caption_file, captioner, detections",
    )
    parser.add_argument("--out", required=True, help="the folder to write the stream's shards to")
    parser.add_argument(
        "--weights",
        help="in place of the published weights: a file or `random`, one for each part as in published+s3d.pth; "
        "for detr and captioner, a Hugging Face name or a folder",
    )
    parser.add_argument("--stream", help="the name to store the stream under (the backbone's)")
    parser.add_argument("--rate", type=rate, help="rows for each second of video, such as 2/3 (1)")
    parser.add_argument("--size", type=PositiveInt, help="side of the frames in pixels (the backbone's own)")
    parser.add_argument("--window", type=PositiveInt, help="frames behind each feature (the backbone's own)")
    parser.add_argument("--regions", type=PositiveInt, help="regions (10) or dense captions (5) for each row at most")
    parser.add_argument("--verbs", help="for verbs: a file with a verb on each line, in place of the English list")
    parser.add_argument("--annotations", help="for caption_file: the dense captions")
    parser.add_argument("--format", help="for caption_file: their format, as for `prepare` (table)")
    parser.add_argument("--videos", help="for caption_file: the videos' folder, if they give absolute paths")
    parser.add_argument("--from_stream", help="for detections: the stream of regions to word (the newest)")
    parser.add_argument(
        "--batch_frames", type=PositiveInt, help="frames in a batch (512 on a GPU, 16 on a CPU; fewer over 224 pixels)"
    )
    parser.add_argument("--precision", choices=_PRECISIONS, help="of the network (fp16 on a GPU, fp32 on a CPU)")
    _running(parser)


def _running(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=NonNegativeInt, help="decoding processes for each device (1 on a CPU, up to 8 for a GPU)"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument(
        "--devices", type=PositiveInt, help="processes on this host (one for each GPU, or one on a CPU)"
    )
    _sharing(parser)


def _fastest_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        default="auto",
        choices=["auto", *_PRECISIONS],
        help="auto is fp16 on a GPU, bf16 on a CPU that has it, and otherwise fp32",
    )


def _transcribe(parser: ArgumentParser) -> None:
    parser.add_argument("shards", help=_JOINABLE)
    parser.add_argument("--out", required=True, help="the folder to write the narration's shards to")
    parser.add_argument("--model", default=DEFAULT_WHISPER, help="a Whisper model on Hugging Face, or its folder")
    parser.add_argument("--language", help="such as en, zh or French (detected for each video)")
    parser.add_argument(
        "--into",
        default="auto",
        choices=["auto", "captions", "subtitles"],
        help="where the narration goes. auto makes it the captions of a video that has none, and otherwise subtitles",
    )
    parser.add_argument("--beams", type=PositiveInt, default=3, help="of the search; 1 is faster and errs more")
    parser.add_argument("--batch_size", type=PositiveInt, help="windows of 30 s (16 on a GPU, 8 on a CPU)")
    _fastest_precision(parser)
    _running(parser)


def _curate(parser: ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("shards", help=_JOINABLE)
    parser.add_argument("--out", required=True, help="the folder to write the view to")
    parser.add_argument(
        "--scorer", default=DEFAULT_SCORER, help="an image-text model on Hugging Face, a run, an export, or none"
    )
    parser.add_argument("--min_score", type=float, help="drop captions under it (what 9 in 10 mismatched pairs miss)")
    parser.add_argument("--max_shift", type=NonNegativeInt, default=10, help="seconds that a timed caption may move")
    parser.add_argument("--keep_duplicates", action="store_true", help="do not look for copies among the videos")
    parser.add_argument("--test_shards", **several, help="drop the videos that are copies of theirs")
    parser.add_argument("--category", **several, help="keep only the videos that have one of these labels")
    parser.add_argument("--query", **several, help="keep only the videos that best fit one of these texts")
    parser.add_argument("--keep_share", type=float, help="for --query: the share of the videos to keep, such as 0.25")
    parser.add_argument("--measurements", help="the folder that keeps scores for another time (measurements in --out)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _fastest_precision(parser)
    _running(parser)


def _check(parser: ArgumentParser) -> None:
    parser.add_argument("shards", help=_SHARDS)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--max_bad_rate", type=ClosedUnitInterval, default=0.0, help="the share of bad records that still exits with 0"
    )
    parser.add_argument("--workers", type=NonNegativeInt, help="processes (one for each core)")
    _guarding(parser)


def _preview(parser: ArgumentParser) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("recipe", help=_RECIPE)
    parser.add_argument("--shards", required=True, help=_SHARDS)
    parser.add_argument("--out", default="preview.html", help="the page to write")
    parser.add_argument("--samples", type=PositiveInt, default=12, help="how many records to show")
    parser.add_argument("--stage", help="the stage whose objectives corrupt them (the last)")
    parser.add_argument("--init", help="for a fine-tuning recipe, the run or export that it starts from")


def _train(parser: ArgumentParser) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("recipe", help=_RECIPE)
    parser.add_argument("--shards", help=f"required: {_SHARDS}")
    parser.add_argument("--out", help="required: the run folder. The same command on the same folder continues the run")
    parser.add_argument(
        "--val_shards", help="shards on which to score retrieval, or the recipe's task, during training"
    )
    parser.add_argument("--init", help="a run, checkpoint or export whose weights a new run starts from")
    parser.add_argument("--devices", type=PositiveInt, help="ranks on each host (every GPU, or one CPU process)")
    for flag, (key, description) in RECIPE_FLAGS.items():
        parser.add_argument(f"--{flag}", help=f"{description} ({key})")
    parser.add_argument("--extend", action="store_true", help="lengthen the run to a larger --steps")
    parser.add_argument(
        "--allow_changes", action="store_true", help="continue although the recipe or the shards differ"
    )
    parser.add_argument(
        "--start_over", action="store_true", help="begin at step 0 if the checkpoints are lost, and keep the old files"
    )
    parser.add_argument("--dry_run", action="store_true", help="make every check, describe the job and stop")
    parser.add_argument("--print_config", dest="show_recipe", action="store_true", help="print the resolved recipe")


def _train_here(parser: ArgumentParser) -> None:
    _train(parser)
    parser.add_argument("--restarts", type=NonNegativeInt, default=3, help="retries after a store's outage ran out")


def _status(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="a run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _launch(parser: ArgumentParser) -> None:
    parser.add_argument("scheduler", choices=["slurm"])
    _train(parser)
    parser.add_argument("--nodes", type=PositiveInt, required=True, help="hosts to ask for")
    _slurm(parser)


def _slurm(parser: ArgumentParser) -> None:
    parser.add_argument("--partition", help="Slurm partition")
    parser.add_argument("--constraint", help="features that the nodes must have, as sbatch spells them")
    parser.add_argument("--gres", help="resources of each node, such as gpu:a100:4, as sbatch spells them")
    parser.add_argument("--account", help="Slurm account")
    parser.add_argument("--time", help="time limit of each attempt, as sbatch spells it")
    parser.add_argument("--cpus_per_task", type=PositiveInt, help="cores a rank (on GPUs, its workers and one more)")
    parser.add_argument("--signal_seconds", type=PositiveInt, default=180, help="warning before the time limit")
    parser.add_argument("--restarts", type=NonNegativeInt, default=3, help="retries after a crash, in one allocation")
    parser.add_argument(
        "--requeues",
        type=NonNegativeInt,
        default=3,
        help="returns to the queue in a row without a save, as in an outage",
    )
    parser.add_argument("--sbatch", action="append", help="another sbatch option, as --sbatch=--qos=low; may repeat")


def _doctor(parser: ArgumentParser) -> None:
    parser.epilog = "On a cluster, use `vidlang launch slurm doctor --nodes N`, or start it with torchrun."
    parser.add_argument(
        "--json", action="store_true", help="print the report as one JSON object, in place of the table"
    )
    parser.add_argument("--out", help=f"the file to write the report to ({DOCTOR_REPORT}, or none with --json)")
    parser.add_argument("--shards", help=f"whose store to time: {_SHARDS}. Without it, generated ones")
    parser.add_argument(
        "--checkpoint.folder",
        help="the folder or URL in which to try a save (a temporary folder, or the report's with several hosts)",
    )
    parser.add_argument("--devices", type=PositiveInt, help="ranks on each host (every GPU, or one CPU process)")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"], help="what the ranks run on")
    parser.add_argument("--time_limit", type=float, default=285.0, help="seconds for all the checks together")


def _compare(parser: ArgumentParser) -> None:
    parser.add_argument("plan", help="a shipped name such as tiny or msrvtt, or a YAML file")
    parser.add_argument(
        "--weights",
        nargs="+",
        action="extend",
        metavar="[NAME=]PATH",
        help="exports or runs to fine-tune and score, in place of the plan's",
    )
    parser.add_argument("--shards", help=f"to train on, in place of the plan's: {_SHARDS}")
    parser.add_argument("--val_shards", help="on which to choose each fine-tuning's best checkpoint")
    parser.add_argument("--test_shards", help="to score")
    parser.add_argument("--out", required=True, help="the folder for runs and report. The same command continues")
    parser.add_argument("--steps", type=PositiveInt, help="length of each pre-training, and the most of a fine-tuning")
    parser.add_argument(
        "--max_failed_rate",
        type=ClosedUnitInterval,
        default=0.0,
        help="the share of failed results that still exits with 0",
    )
    parser.add_argument("--jobs", type=PositiveInt, default=1, help="runs at once on this host")
    parser.add_argument("--devices", type=PositiveInt, help="ranks of a run on each host (its share of the GPUs)")
    parser.add_argument("--dry_run", action="store_true", help="check the plan, print the commands left and stop")
    parser.add_argument(
        "--nodes", type=PositiveInt, help="submit a Slurm job of this many hosts for each model and seed"
    )
    _slurm(parser)
    parser.add_argument("--slurm_job", help=SUPPRESS)


def _bench(parser: ArgumentParser) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("recipe", help=_RECIPE)
    parser.add_argument("--shards", help=f"{_SHARDS}. Without it, synthetic ones like HowTo100M's")
    parser.add_argument("--init", help="for a fine-tuning recipe, the run or export that it starts from")
    parser.add_argument("--ranks", type=PositiveInt, default=1, help="time one rank's share of a job this large")
    parser.add_argument("--seconds", type=float, default=10.0, help="for each of a stage's loader and model")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _evaluate(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Keys of the task and wandb sections can be set as in --task.method rerank. "
        "--video.allow_other_extractor true accepts another extractor of the same width."
    )
    parser.add_argument("task", choices=list(TASKS))
    _using(parser)
    parser.add_argument("--shards", required=True, help=_SHARDS)
    parser.add_argument("--out", help="a folder for the result, the predictions and a W&B run")
    parser.add_argument("--devices", type=PositiveInt, default=1, help="ranks that share the work")
    parser.add_argument("--batch_size", type=PositiveInt, default=64, help="examples in a batch at most")
    parser.add_argument("--speed", action="store_true", help="also time the model's forward pass")


def _parameters(parser: ArgumentParser) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("recipe", help=_RECIPE)
    parser.add_argument("--shards", required=True, help=_SHARDS)
    parser.add_argument("--init", help="for a fine-tuning recipe, the run or export that it starts from")
    parser.add_argument("--depth", type=PositiveInt, default=2, help="how many names a part's path may have")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _initialise(parser: ArgumentParser) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("recipe", help=_RECIPE)
    parser.add_argument("--shards", required=True, help=_SHARDS)
    parser.add_argument("--out", required=True, help="the folder to write an export to")
    for flag in ("seed", "backbone"):
        parser.add_argument(f"--{flag}", help=f"{RECIPE_FLAGS[flag][1]} ({RECIPE_FLAGS[flag][0]})")


def _sampling(parser: ArgumentParser, records: int) -> None:
    parser.add_argument("--shards", required=True, help=_SHARDS)
    parser.add_argument("--records", type=PositiveInt, default=records, help="how many to draw from them")
    _loading(parser)


def _objectives(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="a run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _sampling(parser, 2048)


def _prune(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("--head_share", type=float, required=True, help="of each attention layer's heads to keep")
    parser.add_argument("--out", required=True, help="the folder to write an export to")
    _sampling(parser, 512)


def _subset(parser: ArgumentParser) -> None:
    parser.add_argument("shards", help=_JOINABLE)
    parser.add_argument("--share", type=float, required=True, help="of the videos to keep, such as 0.1")
    parser.add_argument("--out", required=True, help="the folder to write the view to")
    parser.add_argument("--seed", type=NonNegativeInt, default=0, help="of the draw")


def _index(parser: ArgumentParser) -> None:
    _using(parser)
    parser.add_argument("videos", nargs="+", help=_VIDEOS)
    parser.add_argument("--out", required=True, help="the index's folder. Videos that it holds already are passed over")


def _search(parser: ArgumentParser) -> None:
    _using(parser)
    parser.add_argument("query", help="what to look for")
    parser.add_argument("videos", nargs="+", help=f"{_VIDEOS}, or an index")
    parser.add_argument("--top", type=PositiveInt, default=10, help="how many videos to list")
    parser.add_argument("--method", default="auto", choices=["auto", "embeddings", "pairs"], help="how to score")


def _caption(parser: ArgumentParser) -> None:
    parser.epilog = "Keys of the task section can be set as in --task.beams 1."
    _using(parser)
    parser.add_argument("videos", nargs="+", help=_VIDEOS)


def _using(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _loading(parser)
    _video_weights(parser)


def _loading(parser: ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="use a run's best validated checkpoint, not its newest")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--workers", type=NonNegativeInt, default=1, help="loader processes")


def _video_weights(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--video.weights", help="the file of a backbone that vidlang cannot download, such as s3d_howto100m.pth"
    )


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="a run or one of its checkpoints")
    parser.add_argument("--out", required=True, help="the folder to write to")
    parser.add_argument("--best", action="store_true", help="use the run's best validated checkpoint, not its newest")
    _video_weights(parser)


def _import(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="the architecture, such as univl")
    parser.add_argument("checkpoint", help="the authors' PyTorch or safetensors file, or VATT's TensorFlow checkpoint")
    parser.add_argument("--out", required=True, help="the folder to write an export to")
    parser.add_argument("--heads", type=PositiveInt, help="attention heads (one for each 64 of width)")
    parser.add_argument(
        "--tokenizer", help="the Hugging Face model or folder whose vocabulary the weights use, or VATT's file of words"
    )
    parser.add_argument("--allow_missing", action="store_true", help="start tensors that the file lacks at random")
    _video_weights(parser)


def _fetch(parser: ArgumentParser) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("recipe", help=_RECIPE)
    parser.add_argument("--skip_backbone", action="store_true", help="for a run on stored features, which needs none")


def _vocabulary(parser: ArgumentParser) -> None:
    parser.epilog = _OVERRIDES
    parser.add_argument("recipe", help="a VideoBERT recipe, which gives the tree's size and the features")
    parser.add_argument("--shards", required=True, help=_SHARDS)
    parser.add_argument("--out", required=True, help="the file to write, for --model.visual_vocabulary")


def _demo(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="univl", help="the architecture")
    parser.add_argument("--out", default="vidlang-demo", help="the folder for its videos, shards and run")
    parser.add_argument("--steps", type=PositiveInt, help="length of the run (the tiny recipe's)")


_COMMANDS = {
    "demo": (_demo, "Generate clips, shard them, pre-train and score retrieval, with no download"),
    "prepare": (_prepare, "Write videos and their captions as shards"),
    "transcribe": (_transcribe, "Write down what is said in some shards as timed narration, with Whisper"),
    "curate": (_curate, "Write a view of some shards without ill-fitting captions, duplicates or other domains"),
    "subset": (_subset, "Write a view of some shards that has a random share of their videos"),
    "extract": (_extract, "Store features, regions, actions or dense captions for every video of some shards"),
    "vocabulary": (_vocabulary, "Fit VideoBERT's visual words to the features of some shards"),
    "check": (_check, "Read every record of some shards, measure them and name the bad ones"),
    "preview": (_preview, "Write an HTML page of samples as a recipe's model gets them"),
    "fetch": (_fetch, "Download a recipe's weights and tokeniser, for hosts with no internet"),
    "train": (_train_here, "Start a run, or continue it"),
    "status": (_status, "Say whether a run is running, stopped, finished or failed, why, and how it is doing"),
    "launch": (_launch, "Submit a run to Slurm, or with `doctor` for its recipe, a check of the allocation"),
    "doctor": (_doctor, "Check the devices, kernels, collectives, store and checkpoints, and write a report"),
    "bench": (_bench, "Time a recipe's loader and model apart, and find the largest micro-batch that fits"),
    "parameters": (_parameters, "List the parts of a recipe's network, with their sizes and learning rates"),
    "initialise": (_initialise, "Write a recipe's model as it is before the first step, as an export"),
    "objectives": (_objectives, "Score a run at each of its objectives on some shards, beside chance"),
    "evaluate": (_evaluate, "Score a run or an export"),
    "compare": (_compare, "Pre-train, fine-tune and score several models under one plan, and write a report"),
    "index": (_index, "Embed some videos once, so that `search` need not read them"),
    "search": (_search, "Find the videos that best match a text"),
    "caption": (_caption, "Write a caption for each video"),
    "prune": (_prune, "Write a model without its least important attention heads"),
    "export": (_export, "Write a run's model as safetensors with its config, tokeniser and model card"),
    "import": (_import, "Convert the authors' checkpoint to an export"),
}


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="vidlang",
        print_config=None,
        description="Video-language pre-training.",
        version=metadata.version("vidlang"),
    )
    subcommands = parser.add_subcommands(dest="command")
    for name, (add_arguments, description) in _COMMANDS.items():
        command = _Parser(description=description, print_config=None)
        add_arguments(command)
        subcommands.add_subcommand(name, command, help=description)
    return parser
