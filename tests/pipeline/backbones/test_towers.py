"""Public encoders as backbones and as text towers, against `transformers` itself."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import pipeline
from datamodules import ShardSet
from datamodules.batches.clip_readers import frame_times
from datamodules.core.errors import UserError
from datamodules.media import open_video, write_video
from datamodules.preparation.preparing import prepare
from pipeline.backbones import build_backbone
from pipeline.backbones.towers import frozen
from pipeline.backbones.towers.text import TextTower
from pipeline.core.devices import seeded
from pipeline.layers.kernels.packing import Packing
from pipeline.models.common.added.towers import Towers
from tests.downstream import QUIET, FineTune, score
from tests.every_model import MODELS, SHORT, ShortRun, forget_steps_after
from tests.image_text import COLOURS, FPS, SIDE, scene, write_clip_model, write_text_model
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import assert_identical_runs, cli, curve, saved_tensors

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = SIZES | {"image_size": 32, "patch_size": 8}
TEXTS = [f"a {colour} scene" for colour in COLOURS]
WITH_TOWERS = {"model.text_tower": "auto", "model.query_bank": 8, "stages.all.objectives.tower_nce": 1}
WITH_FEATURES = [model for model in MODELS if model not in ("clipbert", "vatt")]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Videos of 48 by 36 pixels, which squashing and cropping make different squares of."""
    folder = tmp_path_factory.mktemp("wide")
    for number, colour in enumerate(COLOURS):
        write_video(folder / f"{colour}.mp4", np.ascontiguousarray(scene(colour, 2, number)[:, :36]), FPS)
    (folder / "t.csv").write_text("video,caption\n" + "".join(f"{c}.mp4,a {c} scene\n" for c in COLOURS))
    prepare("table", folder / "t.csv", folder, folder / "shards", encoding=None, workers=0)
    return folder / "shards"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(write_clip_model(tmp_path_factory.mktemp("clip"), steps=30))


@pytest.fixture(scope="module")
def embedded(wide, clip, tmp_path_factory):
    pipeline.extract(wide, clip, out := tmp_path_factory.mktemp("embedded"), stream="clip", workers=0)
    return out


def whole_frames(stored, window=1):
    with open_video(stored.video_file()) as video:
        return list(video.letterboxed_at(frame_times(np.arange(2), 1, window), SIDE)[:, :36])


def siglip():
    text = SIZES | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=PATCHES))
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    return model, processor, lambda pixels: model.get_image_features(pixels).pooler_output


def dinov2():
    model = transformers.Dinov2Model(transformers.Dinov2Config(**PATCHES | {"image_size": 64}))
    processor = transformers.BitImageProcessor(size={"shortest_edge": 38}, crop_size=32)
    return model, processor, lambda pixels: model(pixels).pooler_output


def vit_classifier():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**PATCHES))
    return model, transformers.ViTImageProcessor(size=32), lambda pixels: model.vit(pixels).last_hidden_state[:, 0]


def resnet():
    model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)
    return model, processor, lambda pixels: model(pixels).pooler_output.flatten(1)


def videomae():
    model = transformers.VideoMAEModel(transformers.VideoMAEConfig(**PATCHES, num_frames=4))
    processor = transformers.VideoMAEImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return model, processor, lambda pixels: model(pixels.view(2, 4, 3, 32, 32)).last_hidden_state.mean(1)


@pytest.mark.parametrize("make", [siglip, dinov2, vit_classifier, resnet, videomae])
@torch.no_grad()
def test_features_are_those_of_the_model_behind_its_own_processor(make, wide, tmp_path):
    with seeded(0):
        model, processor, embed = make()
    for part in (model.eval(), processor):
        part.save_pretrained(tmp_path / "model")
    pipeline.extract(wide, str(tmp_path / "model"), tmp_path / "out", stream="own", workers=0)
    shards = ShardSet(tmp_path / "out")
    for stored in shards:
        pixels = processor(whole_frames(stored, shards.streams["own"].window), return_tensors="pt").pixel_values
        ours, theirs = torch.from_numpy(stored.features("own").read(0, 2).astype(np.float32)), embed(pixels)
        assert (ours - theirs).norm() < 5e-3 * theirs.norm()


def test_a_timm_transformer_takes_another_size():
    backbone = build_backbone("vit_small_patch14_dinov2", "random", size=28)
    assert backbone(torch.zeros(3, 1, 28, 28, 3, dtype=torch.uint8)).shape == (3, 384)


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=10), add_pooling_layer=False),
        lambda: transformers.GPT2Model(transformers.GPT2Config(vocab_size=10, n_embd=16, n_layer=1, n_head=2)),
        lambda: transformers.T5Model(transformers.T5Config(vocab_size=10, d_model=16, d_ff=32, num_layers=1)),
    ],
    ids=["bert", "gpt2", "t5"],
)
@torch.no_grad()
def test_any_text_encoder_gives_the_mean_of_its_last_states_whatever_else_is_in_the_batch(make, tmp_path):
    words = write_text_model(tmp_path, model=(model := make()))
    texts, encoder = ["a red scene", "blue"], model.get_encoder() if model.config.is_encoder_decoder else model
    alone = [encoder(torch.tensor([[words[w] for w in text.split()]])).last_hidden_state.mean(1) for text in texts]
    torch.testing.assert_close(TextTower(str(tmp_path))(texts), torch.cat(alone))


def test_a_model_of_the_wrong_kind_is_named(tmp_path):
    write_text_model(tmp_path / "text")
    with pytest.raises(UserError, match="is a bert model, which does not embed pictures"):
        build_backbone(str(tmp_path / "text"))
    dinov2()[0].save_pretrained(tmp_path / "image")
    with pytest.raises(UserError, match="does not read text"):
        TextTower(str(tmp_path / "image"))


@pytest.fixture(scope="module")
@torch.no_grad()
def public_scores(wide, clip):
    """`(texts, videos)` cosines with the mean of each video's frames."""
    model, processor = (
        transformers.AutoModel.from_pretrained(clip),
        transformers.AutoImageProcessor.from_pretrained(clip),
    )
    ids = transformers.AutoTokenizer.from_pretrained(clip)(TEXTS, return_tensors="pt").input_ids
    outputs = [model(ids, processor(whole_frames(one), return_tensors="pt").pixel_values) for one in ShardSet(wide)]
    return outputs[0].text_embeds @ F.normalize(torch.stack([one.image_embeds.mean(0) for one in outputs])).T


@pytest.mark.parametrize("model", WITH_FEATURES)
def test_an_aligned_pair_starts_with_the_public_models_scores(model, embedded, public_scores, tmp_path):
    pipeline.initialise(f"{model}/tiny", embedded, tmp_path, WITH_TOWERS)
    ours = pipeline.load(tmp_path, device="cpu", workers=0).score(TEXTS, ShardSet(embedded))
    torch.testing.assert_close(ours, public_scores, rtol=0, atol=1e-3)


def test_so_does_the_dual_encoder_straight_from_video(wide, clip, public_scores, tmp_path, capfd):
    flags = "--backbone", clip, "--video.size", SIDE, "--shards", wide, "--out", tmp_path
    assert cli(capfd, "initialise", "dual_encoder/modern", *flags)[0] == 0
    ours = pipeline.load(tmp_path, device="cpu", workers=0).score(TEXTS, ShardSet(wide))
    torch.testing.assert_close(ours, public_scores, rtol=0, atol=1e-3)
    assert "never been trained" not in capfd.readouterr().err


def test_a_second_run_gets_a_frozen_towers_outputs_from_the_first_and_is_the_same(embedded, tmp_path, monkeypatch):
    ShortRun("univl", embedded, tmp_path / "first", WITH_TOWERS)()
    monkeypatch.setattr(frozen, "_loaded", None)
    ShortRun("univl", embedded, tmp_path / "second", WITH_TOWERS)()
    assert_identical_runs(tmp_path / "first", tmp_path / "second")
    weights = pipeline.load(tmp_path / "second").weights
    assert weights["towers.from_text.linear.weight"].any() and not [n for n in weights if n.startswith("towers.text.")]


def test_a_tower_can_train_in_part_and_then_travels_with_the_export(embedded, clip, public_scores, tmp_path):
    pipeline.initialise("dual_encoder/modern", embedded, tmp_path / "start")
    embeddings = "towers.text.model.text_model.embeddings"
    keys = {"model.train_text_tower": True, f"stages.all.learning_rate_scales.{embeddings}": 0}
    FineTune("retrieval", tmp_path / "start", embedded, tmp_path / "run", keys)()
    trained, public = pipeline.export(tmp_path / "run", tmp_path / "export").weights, TextTower(clip).state_dict()
    moved = {name for name, tensor in public.items() if not torch.equal(tensor, trained[f"towers.text.{name}"])}
    assert moved and not [name for name in moved if ".embeddings." in name]
    ours = pipeline.load(tmp_path / "export", device="cpu", workers=0).score(TEXTS, ShardSet(embedded))
    assert not torch.allclose(ours, public_scores, atol=1e-3)


def test_an_unaligned_text_tower_learns_to_match_the_features(embedded, tmp_path):
    write_text_model(tmp_path / "text")
    keys = {"model.text_tower": str(tmp_path / "text"), "stages.all.global_negatives": ["tower_nce"]}
    pipeline.initialise("dual_encoder/modern", embedded, tmp_path / "start", keys)
    keys |= {"trainer.steps": 40, "stages.all.learning_rate": 0.03}
    pipeline.train("dual_encoder/modern", embedded, tmp_path / "run", SHORT | keys)
    before, after = (score("retrieval", tmp_path / name, embedded).scores["R@1"] for name in ("start", "run"))
    assert before <= 50 < after


def test_the_backbones_text_tower_chooses_captions_that_fit_their_clips_better(embedded, clip, features, tmp_path):
    pipeline.initialise("univl/tiny", embedded, tmp_path / "model", {"data.max_tokens": 6})
    model, tower = pipeline.load(tmp_path / "model", workers=0), TextTower(clip).eval()
    rows = [torch.from_numpy(one.features("clip").read(0, 2).astype(np.float32)) for one in ShardSet(embedded)]
    clips = torch.stack([F.normalize(some, dim=-1).mean(0) for some in rows])
    with torch.no_grad():
        plain, judged = (
            F.cosine_similarity(tower(model.caption(ShardSet(embedded), samples=8, tower_weight=weight)), clips)
            for weight in (0, 1000)
        )
    assert (judged >= plain - 1e-3).all() and judged.mean() > plain.mean() + 0.1

    pipeline.initialise("univl/tiny", features, tmp_path / "other")
    with pytest.raises(UserError, match="needs a backbone with its own text tower"):
        pipeline.load(tmp_path / "other").caption(ShardSet(features), samples=8, tower_weight=1)


def test_a_query_bank_marks_down_the_clip_that_fits_the_commonest_captions():
    config = pipeline.ModelConfig(query_bank=4, tower_temperature=0.1)
    towers, clips = Towers(frozen.TowerSpec("", "", 2, 0, is_aligned=True), config, 2, None).eval(), torch.eye(2)
    towers.bank.texts.copy_(clips[[0, 0, 0, 1]])

    def handicaps():
        return towers.embed_clips(clips, Packing.of([1, 1]), None)[:, -1]

    assert not handicaps().any()
    towers.bank.strength.data.fill_(0.01)
    assert handicaps()[0] < handicaps()[1] < 0


def test_a_tower_whose_folder_has_changed_is_refused(embedded, clip, tmp_path):
    shutil.copytree(clip, tmp_path / "clip")
    pipeline.initialise(
        "dual_encoder/modern", embedded, tmp_path / "model", {"model.text_tower": str(tmp_path / "clip")}
    )
    assert json.loads((tmp_path / "model/config.json").read_text())["tower"]["is_aligned"]
    write_clip_model(tmp_path / "clip", steps=0)
    frozen._loaded.cache_clear()
    with pytest.raises(UserError, match="holds other weights"):
        pipeline.load(tmp_path / "model", device="cpu").embed_texts("a red scene")


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [
        ("univl/tiny", {"stages.all.objectives.tower_nce": 1}, "needs a text tower"),
        ("clipbert/tiny", {"model.text_tower": "auto"}, "has no features"),
        ("univl/tiny", {"model.text_tower": "auto"}, "toy has no text tower"),
    ],
)
def test_a_recipe_that_cannot_have_its_tower_says_why(recipe, keys, message, features, tmp_path):
    with pytest.raises(UserError, match=message):
        pipeline.train(recipe, features, tmp_path, QUIET | keys)


@pytest.mark.slow
def test_towers_that_train_agree_under_every_strategy_and_resume_exactly(wide, clip, tmp_path):
    keys = NO_DROPOUT | WITH_TOWERS | {"model.train_text_tower": True, "checkpoint.every": 2, "trainer.steps": 4}
    keys |= {"video.backbone": clip, "video.size": SIDE, "video.window": 1, "video.train_backbone": True}
    keys |= {"stages.all.objectives.hard_align": 1, "stages.all.objectives.state_nce": 1}
    keys |= {"stages.all.global_negatives": ["tower_nce"]}
    one = ShortRun("cbt", wide, tmp_path / "one", keys)
    one()
    shutil.copytree(one.out, tmp_path / "again")
    forget_steps_after(tmp_path / "again", 2)
    ShortRun("cbt", wide, tmp_path / "again", keys)()
    assert_identical_runs(tmp_path / "again", one.out)

    cases = [ShortRun("cbt", wide, tmp_path / n, keys | STRATEGIES[n] | ACCUMULATE) for n in ("ddp", "fsdp", "zero3")]
    launch(2, *cases)
    for case in cases:
        torch.testing.assert_close(curve(case.out), curve(one.out), rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(saved_tensors(case.out), saved_tensors(one.out), rtol=1e-2, atol=1e-3)


@pytest.mark.acceptance
@torch.no_grad()
def test_zero_shot_siglip_equals_transformers_on_real_key_frames(shared, tmp_path):
    name, texts = "google/siglip-base-patch16-224", ["A man is singing on a stage.", "someone's cooking", "a cartoon"]
    with tarfile.open(shared / "data/videos/msrvtt_keyframes/test.tar.gz") as archive:
        archive.extractall(tmp_path / "videos", [one for one in archive if one.isfile()][:3], filter="data")
    prepare("videos", None, tmp_path / "videos", tmp_path / "shards", encoding=None, workers=0)
    pipeline.extract(tmp_path / "shards", name, tmp_path / "features", workers=0)
    pipeline.initialise("dual_encoder/modern", tmp_path / "features", tmp_path / "model")
    ours = pipeline.load(tmp_path / "model", device="cpu", workers=0).score(texts, ShardSet(tmp_path / "features"))

    model, processor = transformers.AutoModel.from_pretrained(name), transformers.AutoProcessor.from_pretrained(name)
    for column, stored in zip(ours.T, ShardSet(tmp_path / "shards"), strict=True):
        with open_video(stored.video_file()) as video:
            frames = list(video.letterboxed_at(np.arange(0.5, stored.record.duration), 96)[:, :72])
        output = model(**processor(text=texts, images=frames, padding="max_length", return_tensors="pt"))
        theirs = output.text_embeds @ F.normalize(output.image_embeds.mean(0), dim=0)
        print("largest gap", (column - theirs).abs().max().item())
        torch.testing.assert_close(column, theirs, rtol=0, atol=1e-3)
