"""Both variants of VATT against the authors' code, through `import`."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import pipeline
from datamodules import UserError
from pipeline.core import tensorflow_checkpoint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.models.vatt.batch import VATTBatch
from pipeline.models.vatt.colour import draw_colour_map
from pipeline.models.vatt.tokens import Tokens, video_patches, zero_centred
from tests.every_model import SHORT, our_losses
from tests.support import cli, curve

BOTH = ("audio_nce", "mil_nce")
WORDS = ["<pad>", "the", "red", "circle", "dont", *(f"word{n}" for n in range(5, 47)), "<bos>", "<eos>", "<unk>"]
MODEL, VALUE = "model/layer_with_weights-0/", "/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.fixture(scope="module")
def specific(shared):
    return shared / "reference" / "vatt"


@pytest.fixture(scope="module", params=["specific", "agnostic"])
def folder(specific, request):
    return specific if request.param == "specific" else specific / "agnostic"


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "howto100m_en.txt"
    path.write_text("".join(f"{word}\n" for word in WORDS))
    return path


@pytest.fixture(scope="module")
def imported(folder, vocabulary, tmp_path_factory):
    out = tmp_path_factory.mktemp("imported")
    report = pipeline.import_checkpoint("vatt", folder / "weights.safetensors", out, tokenizer=str(vocabulary))
    assert (report.missing, report.unexpected) == ([], [])
    return out


class Case:
    """The reference's inputs as our tokens, and the imported network."""

    def __init__(self, folder, imported):
        self.tensors, self.model = load_file(folder / "case.safetensors"), pipeline.load(imported, workers=0)
        self.network = self.model.build()
        self.ids = self["in.ids"].flatten(0, 1).long()
        self.text = Tokens.of_words(self.ids[self.ids > 0], (self.ids > 0).sum(1).tolist(), self.network.config)

    def __getitem__(self, name):
        return self.tensors[name]

    def video(self, name="in.video"):
        patches, grid = video_patches(self[name], self.network.config)
        return Tokens.of(patches.flatten(0, 1), [np.arange(patches.shape[1])] * len(patches), grid)

    def audio(self, name="in.audio", present=None):
        patches = self[name].unflatten(1, (-1, self.network.config.patch_samples))
        present = torch.ones(len(patches), dtype=torch.bool) if present is None else present.bool()
        places = [np.arange(patches.shape[1] * has) for has in present.tolist()]
        return Tokens.of(patches[present].flatten(0, 1), places, (patches.shape[1],))

    def states(self, modality, tokens):
        """Of every token. The network's own last layer computes only the first of each sequence, which must agree."""
        network, calls = self.network, []
        encoder = network.get_submodule(f"{modality}_encoder")
        transformer = encoder.transformer or network.shared_transformer
        as_inputs = {"video": lambda v: zero_centred(v).flatten(1), "audio": torch.clone, "text": network.words}
        last, mask = transformer.layers[-1], tokens.joint.mask
        with last.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0])):
            firsts = encoder.encode(as_inputs[modality](tokens.values), tokens, network.shared_transformer)
        bias = transformer.relative_bias and transformer.relative_bias(mask.keys.longest)
        states = encoder.adapter(transformer.norm(last(calls[0], mask, None, bias)))
        torch.testing.assert_close(firsts, states[tokens.joint.firsts.rows])
        return states

    def matches(self, ours, theirs, atol=1e-4):
        torch.testing.assert_close(ours, self[theirs] if isinstance(theirs, str) else theirs, rtol=0, atol=atol)

    def embeddings_match(self):
        clips = AttentionMask.full(Packing.of([1] * 6))
        self.matches(self.network.embed_video(self["in.video"], clips), F.normalize(self["out.eval.video_to_text"]))
        # The last three words are the special ones, which no text spells.
        rows = [number for number, ids in enumerate(self.ids) if 0 < ids.max() < len(WORDS) - 3]
        texts = [" ".join(WORDS[n] for n in self.ids[row] if n) for row in rows]
        assert len(texts) > 5
        self.matches(self.model.embed_texts(texts), F.normalize(self["out.text_to_video"][rows]))


@pytest.fixture
def case(folder, imported):
    return Case(folder, imported)


def test_every_state_matches_the_authors_code(case):
    case.matches(case.states("video", case.video()), case["out.video_states"].flatten(0, 1))
    case.matches(case.states("audio", case.audio()), case["out.audio_states"].flatten(0, 1))
    case.matches(case.states("text", case.text), case["out.text_states"][F.pad(case.ids > 0, (1, 0), value=True)])


def test_the_heads_losses_and_running_statistics_match_the_authors_code(case):
    network, heard = case.network, case["in.has_audio"].bool()
    unchanged = torch.from_numpy(draw_colour_map(0, np.random.default_rng(0))).expand(6, 4, 3)
    batch = VATTBatch(case.video(), unchanged, case.audio(present=heard), case.text)
    outputs = {}
    for name in ("audio_head", "text_head", "video_head.1", "video_head.2"):
        network.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out}))

    our_losses(network, BOTH, batch)
    case.matches(outputs["video_head.1"][0], "out.eval.video_to_audio")
    case.matches(outputs["video_head.2"][0], "out.eval.video_to_text")

    losses = our_losses(network.train(), BOTH, batch)
    case.matches(outputs["video_head.1"][0], "out.video_to_audio")
    case.matches(outputs["video_head.2"][0], "out.video_to_text")
    case.matches(outputs["audio_head"][heard], case["out.audio_to_video"][heard])
    case.matches(outputs["text_head"], "out.text_to_video")
    for name in BOTH:
        case.matches(losses[name], f"loss.{name}")
    weights = pipeline.load_recipe("vatt/paper").stages["contrast"].weights
    case.matches(sum(weights[name] * losses[name] for name in BOTH), "loss.total")

    with torch.no_grad():
        network.after_step(
            network(batch, BOTH).remembered, lambda names: ((n, network.get_parameter(n)) for n in names)
        )
    for number, running in enumerate(network.memory):
        case.matches(running.mean, f"out.moving_mean.{number}")
        case.matches(running.variance, f"out.moving_variance.{number}")


def test_clips_of_another_size_match_the_authors_code(case):
    """More loosely, since they solve an ill-conditioned system in fp32."""
    for modality, tokens in ("video", case.video("in.resized.video")), ("audio", case.audio("in.resized.audio")):
        case.matches(case.states(modality, tokens), case[f"out.resized.{modality}_states"].flatten(0, 1), atol=1e-3)


def test_the_exports_embeddings_are_the_references_and_a_span_is_the_mean_of_raw_vectors(case):
    case.embeddings_match()
    spans = case.network.embed_video(case["in.video"], AttentionMask.full(Packing.of([3, 3])))
    case.matches(spans, F.normalize(case["out.eval.video_to_text"].view(2, 3, -1).mean(1)))


def test_an_import_has_the_paper_recipes_form(imported):
    spec, paper = pipeline.load(imported).spec, pipeline.load_recipe("vatt/paper")
    switches = {key: value for key, value in vars(paper.model).items() if isinstance(value, str | bool)}
    assert {key for key in switches if getattr(spec.model, key) != switches[key]} <= {"variant", "freeze_words"}
    assert spec.data == paper.data and (spec.video.size, spec.video.window, spec.video.rate * 6) == (32, 6, 10)


def test_the_export_searches_video_files(imported, synthetic, capfd):
    files = sorted(synthetic.parent.glob("*.mp4"))[:3]
    status, output, _ = cli(capfd, "search", imported, "The red circle!", *files, "--workers", 0)
    best = pipeline.load(imported, workers=0).score("the red circle", files)[0].argsort(descending=True)
    places = [output.index(files[number].stem) for number in best]
    assert status == 0 and places == sorted(places)


def test_imported_weights_go_on_training_with_their_word_vectors_frozen(imported, narrated, tmp_path):
    pipeline.train("vatt/tiny", narrated, tmp_path, SHORT | {"trainer.steps": 2}, init=imported)
    before, after = pipeline.load(imported).weights, pipeline.load(tmp_path).weights
    assert curve(tmp_path)[0]["gradient_norm"] > 0
    assert [name for name in before if torch.equal(before[name], after[name])] == ["words.weight"]


def copy_of(folder, to, change=None, config=None):
    tensors = load_file(folder / "weights.safetensors")
    save_file(tensors if change is None else change(tensors), to / "weights.safetensors")
    if config is not None:
        (to / "config.json").write_text(json.dumps(config))
    return to / "weights.safetensors"


def test_a_file_as_released_needs_no_config_and_finds_the_vocabulary_beside_it(specific, vocabulary, tmp_path):
    kernel = f"{MODEL}_head_layer/_bridge_heads/0/vid_to_hid/kernel"
    others = f"optimizer/beta_1{VALUE}", f"save_counter{VALUE}", f"{kernel}/.OPTIMIZER_SLOT/optimizer/m{VALUE}"
    file = copy_of(specific, tmp_path, lambda tensors: tensors | {name: torch.zeros(()) for name in others})
    shutil.copy(vocabulary, tmp_path)
    assert pipeline.import_checkpoint("vatt", file, tmp_path / "out").unexpected == []
    Case(specific, tmp_path / "out").embeddings_match()


def test_the_vocabulary_is_read_as_the_authors_read_it(specific, tmp_path):
    numbered = [f"{number} {word}" for number, word in enumerate(WORDS) if number != 7]
    (tmp_path / "words").write_text("\r\n".join(reversed(numbered)))
    file, words = specific / "weights.safetensors", str(tmp_path / "words")
    pipeline.import_checkpoint("vatt", file, tmp_path / "out", tokenizer=words)
    ids = pipeline.load(tmp_path / "out").tokenizer.sentence("Don't,  THE\tred-circle ... word8 word7 <pad>", 18)
    assert [WORDS[n] for n in ids] == ["<bos>", "dont", "the", "<unk>", "word8", "<unk>", "<unk>", "<eos>"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (None, "cannot read"),
        (WORDS[:-1], "lacks <unk>"),
        ([*WORDS, "more"], "the id 50, and the weights only 50"),
        ([*WORDS[1:], "the"], "repeats a word"),
        (["the 0.1 0.2"], "line 1 of"),
    ],
)
def test_a_bad_vocabulary_is_refused(specific, tmp_path, lines, message):
    if lines:
        (tmp_path / "words.txt").write_text("\n".join(lines))
    with pytest.raises(UserError, match=message):
        file, words = specific / "weights.safetensors", str(tmp_path / "words.txt")
        pipeline.import_checkpoint("vatt", file, tmp_path / "out", tokenizer=words)


def changing(name, change):
    key = f"{MODEL}_base_layer/{name}{VALUE}"
    return lambda tensors: tensors | {key: change(tensors[key]).contiguous()}


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda tensors: {k: t for k, t in tensors.items() if "vid_" in k}, None, "not a VATT pre-training checkpoint"),
        (lambda tensors: {k: t for k, t in tensors.items() if "va_to_vat/bn" not in k}, None, "lacks 4 tensors"),
        (changing("vid_backbone/_base/voxel_to_patch/kernel", lambda t: t[0]), None, "unlike VATT's"),
        (changing("aud_backbone/_base/tx/layers/1/mha/k/kernel", lambda t: t[1:]), None, "do not fit each other"),
        (changing("txt_backbone/agg_embedding", lambda t: t[1:]), None, "does not fit the other tensors"),
        (None, {"video": {"pre_norm": False}}, "video.pre_norm as False"),
        (None, {"audio": {"temporal_patch_size": 16, "temporal_patch_stride": 8}}, "temporal_patch_stride as 8"),
        (None, {"audio": {"num_heads": 5}}, "multiple of model.audio_heads"),
    ],
    ids=range(8),
)
def test_another_network_is_refused(specific, tmp_path, change, config, message):
    with pytest.raises(UserError, match=message):
        pipeline.import_checkpoint("vatt", copy_of(specific, tmp_path, change, config), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["ckpt", "ckpt.index", "ckpt.data-00000-of-00001"])
def test_without_tensorflow_the_command_names_the_extra(specific, tmp_path, monkeypatch, capfd, name):
    monkeypatch.setattr(tensorflow_checkpoint, "find_spec", lambda _: None)
    status, _, errors = cli(capfd, "import", "vatt", specific / name, "--out", tmp_path / "out")
    assert status == 2 and "pip install 'vidlang[tensorflow]'" in errors


def test_half_a_checkpoint_and_a_reader_that_is_killed_get_plain_messages(specific, tmp_path, monkeypatch):
    shutil.copy(specific / "ckpt.index", tmp_path)
    with pytest.raises(UserError, match="download both to one folder"):
        pipeline.import_checkpoint("vatt", tmp_path / "ckpt", tmp_path / "out")
    (tmp_path / "tensorflow.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(UserError, match=r"could not read .*status -9"):
        pipeline.import_checkpoint("vatt", specific / "ckpt", tmp_path / "out")


@pytest.fixture
def tensorflow(tmp_path, monkeypatch):
    """The extra, in a folder of its own, unless it is installed."""
    target = tmp_path / "extra"
    if find_spec("tensorflow") is None:
        project = tomllib.loads((Path(pipeline.__file__).parents[1] / "pyproject.toml").read_text())["project"]
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", target]
        subprocess.run([*install, *project["optional-dependencies"]["tensorflow"]], check=True)
        monkeypatch.setattr(sys, "path", [*sys.path, str(target)])
        monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)
    yield
    shutil.rmtree(target, ignore_errors=True)


_SAVE_WITH_MOMENTS = """
import sys, tensorflow as tf
from safetensors.numpy import load_file
tensors = load_file(sys.argv[1])
tensors |= {name.replace("/.ATTR", "/.OPTIMIZER_SLOT/optimizer/m/.ATTR"): t for name, t in tensors.items()}
tensors |= {"optimizer/iter/.ATTRIBUTES/VARIABLE_VALUE": 500000, "optimizer/beta_1/.ATTRIBUTES/VARIABLE_VALUE": 0.9}
values = [tf.constant(value) for value in tensors.values()]
tf.raw_ops.SaveV2(prefix=sys.argv[2], tensor_names=list(tensors), shape_and_slices=[""] * len(values), tensors=values)
"""


@pytest.mark.acceptance
@pytest.mark.usefixtures("tensorflow")
def test_tensorflows_own_format_imports_in_both_variants_unless_it_is_damaged(specific, vocabulary, tmp_path, capfd):
    agnostic, written = specific / "agnostic", tmp_path / "ckpt-500000"
    subprocess.run([sys.executable, "-c", _SAVE_WITH_MOMENTS, agnostic / "weights.safetensors", written], check=True)
    shutil.copy(agnostic / "config.json", tmp_path)
    for reference, prefix in (specific, specific / "ckpt"), (agnostic, written):
        out = tmp_path / reference.name
        status, output, _ = cli(capfd, "import", "vatt", prefix, "--tokenizer", vocabulary, "--out", out)
        assert status == 0 and "Missing: none\nUnexpected: none" in output
        Case(reference, out).embeddings_match()
    assert "tensorflow" not in sys.modules

    data = Path(f"{written}.data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:1000])
    status, _, errors = cli(capfd, "import", "vatt", written, "--out", tmp_path / "damaged")
    assert status == 2 and "TensorFlow could not read" in errors and "Traceback" not in errors
