import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from datamodules import ShardSet
from datamodules.core.record import Caption, Label, Record
from datamodules.formats import FORMATS
from datamodules.media import write_video
from launch.cli import main

PAGE = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()
TITLE = Caption("Linen dress", kind="title")
DRESS = Record(
    "8001",
    (TITLE, Caption("A model turns to show the dress", kind="description")),
    classes=(Label("Clothing", "top"), Label("Dresses", "leaf")),
)
CEREALS = (Label("SIL", "action", None, 0, 1), Label("take_bowl", "action", None, 1, 2))
# For each of an example's commands, the file that it reads and the record that it stores.
EXAMPLES = {
    "Alivol-10M": {"8001.mp4": DRESS, "covers/a7.jpg": Record("8001", (TITLE,))},
    "How2": {"-ZZ9s6Yy0aE.mp4": Record("-ZZ9s6Yy0aE", (Caption("first fold the paper", 0.2, 1.4),))},
    "MPII Cooking": {
        "s08-d02-cam-002.avi": Record("s08-d02-cam-002", classes=(Label("cut slices", "action", None, 0, 49 / 29.4),))
    },
    "Breakfast": {"P03/cam01/P03_cereals.avi": Record("P03/cam01/P03_cereals", classes=CEREALS)},
    "Auto-captions on GIF": {"000017.gif": Record("000017", (Caption("a cat jumps off a table"),))},
}


def test_the_table_lists_every_format():
    table = PAGE.partition("\n## ")[0]
    assert sorted(re.findall(r"^\| \[?`(\w+)`", table, re.MULTILINE)) == sorted(FORMATS)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_stores_its_records(name, write, tmp_path, monkeypatch):
    table, commands = re.search(rf"\*\*{name}\*\*:.*?```csv\n(.*?)```\s+```sh\n(.*?)```", PAGE, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    frames = np.random.default_rng(0).integers(0, 255, (8, 32, 32, 3), dtype=np.uint8)
    for command, (file, record) in zip(commands.splitlines(), EXAMPLES[name].items(), strict=True):
        path, arguments = write(f"videos/{file}"), shlex.split(command)[1:]
        if path.suffix in (".jpg", ".gif"):
            first, *others = map(Image.fromarray, frames)
            first.save(
                path, **({"save_all": True, "append_images": others, "duration": 250} if path.suffix == ".gif" else {})
            )
        else:
            write_video(tmp_path / "clip.mp4", frames, 4)
            (tmp_path / "clip.mp4").replace(path)
        write(arguments[arguments.index("--annotations") + 1], table)
        assert main([*arguments, "--workers", "0"]) == 0
        [stored] = ShardSet(arguments[arguments.index("--out") + 1])
        assert replace(stored.record, duration=0) == record
