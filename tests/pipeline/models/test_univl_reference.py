"""UniVL against the authors' code, through `import`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import pipeline
from datamodules import UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.models.univl.batch import Corruption, Pair, collate
from tests.every_model import watch
from tests.support import cli, train_toy, write_feature_shards

OBJECTIVES = ("mil_nce", "mlm", "mfm_nce", "lr", "align")


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "univl"


@pytest.fixture(scope="module")
def imported(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("imported")
    report = pipeline.import_checkpoint("univl", folder / "weights.safetensors", out)
    assert (report.missing, report.unexpected) == ([], [])
    return out


def batch_of(case):
    pairs = []
    for i in range(9):
        text, frames, decoder = (case[f"in.{name}_mask"][i].bool() for name in ("text", "video", "decoder"))
        corruption = Corruption(
            case["in.ids_masked"][i, text].numpy(),
            (case["in.mlm_labels"][i, text] >= 0).numpy(),
            (case["in.frame_labels"][i, frames] >= 0).numpy(),
            case["in.decoder_ids"][i, decoder].numpy(),
            case["in.decoder_labels"][i, decoder].numpy(),
        )
        pairs.append(Pair(case["in.ids"][i, text].numpy(), case["in.video"][i, frames].numpy(), corruption))
    return collate([[pairs[0:3], pairs[3:6], pairs[6:9]]], all_pairs=True)


def test_states_and_losses_match_the_authors_code(folder, imported):
    case, network = load_file(folder / "case.safetensors"), pipeline.load(imported).build()
    outputs = {name: watch(module) for name, module in network.named_modules() if name.count(".") < 2}
    batch = batch_of(case)
    losses = network(batch, OBJECTIVES)
    texts, videos = losses.embeddings["mil_nce"]
    text, video, decoder = (case[f"in.{name}_mask"].bool() for name in ("text", "video", "decoder"))

    def matches(ours, name, mask=None):
        torch.testing.assert_close(ours, case[name] if mask is None else case[name][mask], rtol=0, atol=1e-4)

    for side, mask in (("text", text), ("video", video)):
        clean, masked = outputs[f"{side}_encoder"][0].chunk(2)
        matches(clean, f"out.{side}_states", mask)
        matches(masked, f"out.{side}_states_masked", mask)
    matches(texts.flatten(0, 1), "out.text_pooled")
    matches(videos.flatten(0, 1), "out.video_pooled")
    matches(
        network.embed_text(batch.ids, batch.text) @ network.embed_video(batch.video, batch.frames).T, "out.similarity"
    )
    matches(outputs["cross_encoder"][0][: batch.cross.matched_tokens], "out.cross_states", torch.cat([text, video], 1))
    matches(outputs["word_head"][0], "out.mlm_logits")
    matches(outputs["frame_head"][0], "out.frame_predictions")
    matches(outputs["pair_scorer"][0].view(9, 9), "out.align_scores")
    matches(outputs["text_decoder"][0], "out.decoder_states", decoder)
    matches(outputs["text_decoder.head"][0], "out.decoder_logits", decoder)
    matches(network.contrast("mil_nce", texts[None], videos[None])[0], "loss.mil_nce")
    for ours, theirs in {"mlm": "mlm", "mfm_nce": "mfm_nce", "align": "align", "lr": "lr_no_padding"}.items():
        matches(losses.by_group[ours][0], f"loss.{theirs}")


def test_an_import_refuses_another_s3d_of_the_same_width(folder, tmp_path):
    vocabulary = tmp_path / "vocabulary"
    vocabulary.mkdir()
    (vocabulary / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nchop\nonion\n")
    (vocabulary / "config.json").write_text(json.dumps({"model_type": "bert"}))
    pipeline.import_checkpoint("univl", folder / "weights.safetensors", tmp_path / "model", tokenizer=str(vocabulary))
    shards = write_feature_shards(tmp_path / "shards", [12], extractor=Extractor("s3d", "torchvision/KINETICS400", 24))
    settings = {"trainer.steps": 2, "data.max_tokens": 12}
    with pytest.raises(UserError, match=r"expects features from s3d_howto100m.*has features from s3d "):
        train_toy(shards, tmp_path / "run", settings, init=tmp_path / "model")
    with pytest.raises(UserError, match="s3d_howto100m"):
        pipeline.evaluate_retrieval(tmp_path / "model", shards)
    assert train_toy(
        shards, tmp_path / "run", settings | {"video.allow_other_extractor": True}, init=tmp_path / "model"
    ).finished


def test_a_pickled_checkpoint_with_legacy_names_imports_alike(folder, imported, tmp_path):
    tensors = load_file(folder / "weights.safetensors")
    legacy = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): v
        for k, v in tensors.items()
    }
    torch.save(legacy, tmp_path / "univl.pretrained.bin")
    pipeline.import_checkpoint("univl", tmp_path / "univl.pretrained.bin", tmp_path / "out", heads=4)
    torch.testing.assert_close(pipeline.load(tmp_path / "out").weights, pipeline.load(imported).weights, rtol=0, atol=0)


def test_every_missing_and_unexpected_key_is_reported(folder, tmp_path, capfd):
    tensors = load_file(folder / "weights.safetensors")
    tensors["stray.weight"] = tensors.pop("similarity_dense.weight")
    del tensors["cross.encoder.layer.0.attention.self.value.bias"]
    save_file(tensors, tmp_path / "partial.safetensors")
    arguments = "import", "univl", tmp_path / "partial.safetensors", "--out", tmp_path / "out", "--heads", 4
    report = (
        "Missing: cross.encoder.layer.0.attention.self.value.bias, similarity_dense.weight\nUnexpected: stray.weight"
    )
    status, _, errors = cli(capfd, *arguments)
    assert status == 2 and report in errors and not (tmp_path / "out").exists()
    status, output, _ = cli(capfd, *arguments, "--allow_missing")
    assert status == 0 and report in output


def test_importing_runs_no_code_from_the_file(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, tmp_path / "checkpoint.bin")
    with pytest.raises(UserError, match="objects other than tensors"):
        pipeline.import_checkpoint("univl", tmp_path / "checkpoint.bin", tmp_path / "out")
    assert not (tmp_path / "ran").exists()
