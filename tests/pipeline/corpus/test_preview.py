import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import pipeline
from datamodules import prepare
from tests.every_model import MODELS, Bench, without_warm_up
from tests.support import cli, write_feature_shards


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def frames(self):
        sources = [attributes["src"] for _, attributes in self.tags if attributes.get("class") == "frame"]
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))) for source in sources]


@pytest.mark.parametrize("model", MODELS)
def test_every_models_page_has_frames_and_tokens_and_needs_no_other_file(model, narrated, tmp_path):
    pipeline.preview(f"{model}/tiny", narrated, tmp_path / "page.html", {"trainer.workers": 0}, samples=5)
    page = Page(tmp_path / "page.html")
    assert [tag for tag, _ in page.tags].count("article") == 5 and len(page.frames()) >= 5
    assert any(attributes.get("class", "").startswith("token") for _, attributes in page.tags)
    assert all(a[key].startswith("data:") for _, a in page.tags for key in ("src", "href") if key in a)


def test_the_frames_and_masks_are_those_that_training_draws(narrated, tmp_path):
    overrides = without_warm_up("videobert") | {"trainer.seed": 3, "data.word_mask_rate": 0.9}
    pipeline.preview("videobert/tiny", narrated, tmp_path / "page.html", overrides, samples=1)
    bench = Bench.new("videobert", narrated, overrides)
    place = bench.shards.order(3).locate(0)
    sample = bench.collator().sample(bench.shards.read(place.shard, place.record), np.random.default_rng([3, 0]))
    page = Page(tmp_path / "page.html")
    assert np.array_equal(page.frames(), sample.video.reshape(-1, 32, 32, 3))
    assert " ".join(map(bench.saved.tokenizer.piece, sample.masked_ids)) in page.text and "[MASK]" in page.text
    assert [a.get("class") for _, a in page.tags].count("row chosen") == sample.selected_frames.sum()


def test_captions_and_ids_stay_text(synthetic, tmp_path):
    caption, name = "</li><script>alert(1)</script> &amp; <img src=x>", "<b>&.mp4"
    (tmp_path / name).write_bytes((synthetic.parent / "clip0000.mp4").read_bytes())
    (tmp_path / "t.csv").write_text(f"video,caption\n{name},{caption}\n")
    prepare("table", tmp_path / "t.csv", tmp_path, tmp_path / "<i>", workers=0)
    pipeline.preview("univl/tiny", tmp_path / "<i>", tmp_path / "page.html", samples=1)
    page = Page(tmp_path / "page.html")
    assert caption in page.text and "<b>&" in page.text and not {"script", "b", "i"} & {tag for tag, _ in page.tags}


def test_the_command_shows_features_and_replaced_records_and_refuses_mistakes(tmp_path, capfd):
    shards, page = write_feature_shards(tmp_path / "shards", [4], spoil=["v1"]), tmp_path / "page.html"
    command = "preview", "univl/tiny", "--shards", shards
    assert cli(capfd, *command, "--out", page, "--samples", 4, "--data.max_tokens", 8)[0] == 0
    assert re.search('Replaced v1: .*not finite.*class="heat"', page.read_text(), re.DOTALL)
    for mistake in (["--stage", "absent"], ["--samples", 1000], ["--out", shards / "manifest.json"]):
        status, _, message = cli(capfd, *command, *mistake)
        assert status == 2 and str(mistake[1]) in message
