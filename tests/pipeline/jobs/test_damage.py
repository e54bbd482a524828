"""Whatever happens to one file of a run, the same command finishes it exactly or names the file, and loses nothing."""

import random
import shutil
from collections import Counter

import pytest
import torch

from tests.ranks import BadRecords, SignalDuring
from tests.support import cli, files_in, saved_steps, saved_tensors, toy_arguments, train_toy, write_feature_shards

SETTINGS = {
    "stages.encoders.steps": 8,
    "stages.joint.steps": 4,
    "checkpoint.every": 2,
    "checkpoint.keep_last": 2,
    "checkpoint.keep_every": 3,
    "trainer.max_bad_steps": 2,
}
BAD = BadRecords(range(30, 50))
REWRITTEN = ("config.yaml", ".run.json", "wandb_id")
"""Each job writes these anew, from its command and its checkpoint."""
STRANGERS = [
    "notes.txt",
    "checkpoints/state.json",
    "checkpoints/step-00050000/model.pt",
    "checkpoints/step-00050000/state.json",
    *(f"checkpoints/step-{step:08d}{rest}" for step in (1, 8, 10, 12) for rest in ("", "/notes.txt", "/__1_0.distcp")),
]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Shards with bad records, a run at three points after a rollback, and another run's checkpoints."""
    root = tmp_path_factory.mktemp("damage")
    shards, run = write_feature_shards(root / "shards", [30, 30], spoil=("v3", "v40")), root / "finished"
    train_toy(shards, root / "unbroken", SETTINGS, callbacks=[BAD])
    for stop in (7, 10):
        tracked = {"wandb.mode": "offline"} if stop == 7 else {}
        train_toy(shards, run, SETTINGS | tracked, callbacks=[BAD, SignalDuring(stop)])
        shutil.copytree(run, root / f"stopped at {stop}", symlinks=True)
    train_toy(shards, run, SETTINGS)
    train_toy(shards, root / "stranger", SETTINGS | {"trainer.seed": 1})
    return root


def damage(run, world, rng):
    """Returns its kind, and the path that it touched."""
    kind = rng.choice(["removed", "cut", "altered", "joined"])
    if kind == "joined":
        theirs = [*STRANGERS, *(f"checkpoints/{one.name}" for one in sorted(world.glob("stranger/checkpoints/*")))]
        free = [one for one in theirs if not (run / one).exists()]
        name = rng.choice(free)
        if (world / "stranger" / name).is_dir() and rng.random() < 0.7:
            shutil.copytree(world / "stranger" / name, run / name)
        else:
            (run / name).parent.mkdir(exist_ok=True)
            (run / name).write_bytes(rng.randbytes(40))
        return kind, run / name
    # By name first, so that the few files that steer a run are hit as often as the many that hold tensors.
    files = sorted(path for path in run.rglob("*") if path.is_file() and not path.is_symlink() and path.stat().st_size)
    name = rng.choice(sorted({path.suffix if "wandb" in path.parent.parts else path.name for path in files}))
    path = rng.choice([path for path in files if name in (path.name, path.suffix)])
    content = bytearray(path.read_bytes())
    at = rng.randrange(len(content))
    if kind == "removed":
        path.unlink()
    elif kind == "cut":
        path.write_bytes(content[: rng.choice([at, len(content) - 1, 0])])
    else:
        digits = [place for place, byte in enumerate(content) if chr(byte).isdecimal()]
        if digits and rng.random() < 0.5:  # The change that leaves a text file well formed.
            at = rng.choice(digits)
            content[at] = rng.choice([digit for digit in b"0123456789" if digit != content[at]])
        else:
            content[at] ^= rng.randrange(1, 256)
        path.write_bytes(content)
    return kind, path


def lost(before, after, replaceable):
    """The files whose bytes are nowhere any more. A log may have grown, or have had lines set aside."""
    kept_lines = {line for name, content in after.items() if name.endswith(".jsonl") for line in content.split(b"\n")}
    return [
        name
        for name, content in before.items()
        if content not in after.values()
        and name not in replaceable
        and not after.get(name, b"").startswith(content)
        and not (name.endswith(".jsonl") and set(content.split(b"\n")) <= kept_lines)
    ]


def survives(world, seed, run, capfd):
    rng = random.Random(seed)
    base = world / rng.choice(["stopped at 7", "stopped at 10", "finished"])
    shutil.copytree(base, run, symlinks=True)
    kind, path = damage(run, world, rng)
    before, case = files_in(run), f"seed {seed}: {path.relative_to(run)} {kind} in '{base.name}'"
    tracked = {"wandb.mode": "offline"} if "wandb" in str(path.relative_to(run)) else {}
    status, _, errors = cli(capfd, "train", *toy_arguments(world / "shards", run, SETTINGS | tracked))
    if status == 2:
        assert path.name in errors and str(path.parent) in errors and files_in(run) == before, (case, errors)
        return kind, "named"
    assert status == 0, (case, errors)
    torch.testing.assert_close(saved_tensors(run), saved_tensors(world / "unbroken"), rtol=0, atol=0, msg=case)
    # Retention may take the run's own files of a checkpoint that an unbroken run does not keep either.
    kept = [f"step-{step:08d}" for step in saved_steps(world / "unbroken")]
    replaceable = [
        name for name in files_in(base) if name.startswith("checkpoints/step") and name.split("/")[1] not in kept
    ]
    if path.name == "state.json":
        replaceable = [name for name in replaceable if run / name != path.parent / name.rpartition("/")[2]]
    links = [str(link.relative_to(base)) for link in base.rglob("*") if link.is_symlink()]
    assert lost(before, files_in(run), [*replaceable, *REWRITTEN, *links]) == [], case
    return kind, "continued"


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(500), marks=[pytest.mark.acceptance, pytest.mark.timeout(7200)])], ids=len
)
def test_a_damaged_run_continues_exactly_or_names_the_file(world, tmp_path, capfd, seeds):
    outcomes = Counter()
    for seed in seeds:
        outcomes[survives(world, seed, run := tmp_path / str(seed), capfd)] += 1
        shutil.rmtree(run)
    print(sorted(outcomes.items()))
    assert sum(count for (_, outcome), count in outcomes.items() if outcome == "continued") > len(seeds) / 2
