"""A model on video files, without the trainer."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch

import pipeline
from datamodules import ShardSet, UserError, prepare
from tests.downstream import FineTune, export_new, score
from tests.every_model import MODELS, with_streams, without_warm_up
from tests.support import cli

TEXTS = ["a red circle moves left", "a blue cross"]


@pytest.fixture(scope="module")
def few(synthetic, tmp_path_factory):
    """A folder of three videos, and shards of their very bytes."""
    folder = tmp_path_factory.mktemp("few")
    (folder / "videos").mkdir()
    for number in range(3):
        shutil.copy(synthetic.parent / f"clip{number:04d}.mp4", folder / "videos")
    (folder / "table.csv").write_text("".join(synthetic.read_text().splitlines(True)[:7]))
    prepare("table", folder / "table.csv", folder / "videos", folder / "shards", encoding=None, workers=0)
    return folder / "videos", folder / "shards"


@pytest.fixture(scope="module")
def captioner(few, untrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("captioner")
    pipeline.export(FineTune("captioning", untrained("univl", few[1]), few[1], folder / "run")(), folder / "model")
    return folder / "model"


@pytest.mark.parametrize("name", MODELS)
def test_files_score_as_their_shards_do(name, few, stories, untrained):
    model = pipeline.load(untrained(name, stories), workers=0)
    scores = model.score(TEXTS, few[0])
    torch.testing.assert_close(scores, model.score(TEXTS, ShardSet(few[1])), rtol=0, atol=0)
    assert scores.shape == (2, 3) and len(scores.unique()) > 2
    if name in ("univl", "vlm", "vatt", "victor"):
        torch.testing.assert_close(model.embed_texts(TEXTS) @ model.embed_videos(few[0]).T, scores)
    else:
        with pytest.raises(UserError, match="vidlang train finetune/retrieval --init"):
            model.embed_videos(few[0])


def test_a_warm_up_lets_a_model_embed_unless_it_is_turned_off(few, tmp_path):
    pipeline.initialise("videobert/tiny", few[1], tmp_path / "with", {"model.tree_levels": 1})
    assert len(pipeline.load(tmp_path / "with").embed_texts(TEXTS)) == 2
    off = without_warm_up("videobert") | {"model.tree_levels": 1}
    pipeline.initialise("videobert/tiny", few[1], tmp_path / "without", off)
    with pytest.raises(UserError, match="does not embed"):
        pipeline.load(tmp_path / "without").embed_texts(TEXTS)


def test_a_model_of_stored_features_runs_their_backbone_itself(few, tmp_path):
    features = with_streams(few[1], tmp_path, "colours")
    model = pipeline.load(export_new("univl", features, tmp_path / "model"))
    assert not model.spec.has_backbone
    torch.testing.assert_close(model.embed_videos(few[0]), model.embed_videos(ShardSet(features)), atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["univl", "vlm"])
def test_a_consensus_of_samples_captions_unless_beams_are_asked_for(name, few, untrained, tmp_path):
    run = FineTune("captioning", untrained(name, few[1]), few[1], tmp_path, {"task.samples": 200})()
    model, result = pipeline.load(run, workers=0), score("captioning", run, few[1])
    assert (result.protocol["samples"], result.protocol["beams"]) == (200, None)
    written = [row["prediction"] for row in result.predictions]
    assert written == [model.caption(video)[0] for video in sorted(few[0].iterdir())]
    greedy = model.caption(few[0], beams=1)
    assert greedy == model.caption(few[0], samples=None, beams=1) != written


def test_search_and_caption_name_what_they_cannot_read(captioner, few, tmp_path, capfd):
    folder, model = shutil.copytree(few[0], tmp_path / "videos"), pipeline.load(captioner)
    (folder / "broken.mp4").write_bytes(b"not a video")
    status, output, errors = cli(capfd, "search", captioner, TEXTS[0], folder, "--top", 2, "--json")
    found, scores = json.loads(output), model.score(TEXTS[0], few[0])[0]
    assert [Path(row["video"]).name for row in found["videos"]] == [
        f"clip{n:04d}.mp4" for n in scores.argsort(descending=True)[:2]
    ]
    assert status == 0 and found["unreadable"][0]["key"].endswith("broken.mp4") and "broken.mp4" in errors

    status, output, errors = cli(capfd, "caption", captioner, folder, "--task.beams", 2)
    written = [row["prediction"] for row in score("captioning", captioner, few[1], {"beams": 2}).predictions]
    assert status == 0 and [line.split("\t")[1] for line in output.splitlines()] == written and "broken.mp4" in errors
    with pytest.raises(UserError, match=r"broken\.mp4: cannot be decoded"):
        model.embed_videos(folder)
    for videos, message in ((tmp_path / "nowhere", "no file or folder"), (captioner, "found no videos")):
        status, _, errors = cli(capfd, "caption", captioner, videos)
        assert status == 2 and message in errors


def test_an_export_has_a_model_card_and_loads_by_its_hub_name(captioner, tmp_path, monkeypatch):
    assert {path.name for path in captioner.iterdir()} == {
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "README.md",
    }
    card = huggingface_hub.ModelCard.load(captioner / "README.md")
    assert card.data.library_name == "vidlang" and "captioning" in card.data.tags and "steps: 2" in card.text
    assert str(captioner.parent) not in card.text

    # The client's own cache, as a download leaves it.
    repository, commit = tmp_path / "models--someone--captioner", "0" * 40
    shutil.copytree(captioner, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(pipeline.load("someone/captioner").weights, pipeline.load(captioner).weights)
    with pytest.raises(UserError, match="is no path here, and the Hugging Face Hub did not give it"):
        pipeline.load("someone/another")


def test_the_readmes_example_and_the_cards_run_against_an_export(captioner, few, tmp_path, monkeypatch, capsys):
    shutil.copytree(captioner, tmp_path / "model")
    shutil.copytree(few[0], tmp_path / "videos")
    for name in ("clip.mp4", "videos/a.mp4", "videos/b.mp4"):
        shutil.copy(few[0] / "clip0000.mp4", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    for page in (Path(__file__).parents[3] / "README.md", captioner / "README.md"):
        code = re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]
        exec(code.replace("THIS_MODEL", "model"), {})
        assert repr(pipeline.load("model").caption("clip.mp4")) in capsys.readouterr().out


def test_a_model_that_needs_a_stored_stream_asks_for_shards(few, untrained):
    model = pipeline.load(untrained("decembert", few[1]))
    model = replace(model, spec=replace(model.spec, data=replace(model.spec.data, dense_captions="auto")))
    with pytest.raises(UserError, match=r"only shards hold.* has no dense captions"):
        model.score(TEXTS, few[0])
