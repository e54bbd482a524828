"""VATT equals its description written out plainly, and its batch-normed head does not depend on the cluster."""

import gzip
import logging
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

import pipeline
from datamodules import Caption, Record, ShardSet, UserError
from datamodules.media import write_video
from datamodules.shards.format.manifest import Manifest, VideoSummary
from datamodules.shards.format.writer import write_shard
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack
from pipeline.layers.pre_norm import RelativeBias
from pipeline.layers.transformer import TransformerConfig
from pipeline.models.vatt import word_vectors
from pipeline.models.vatt.architecture import VATTArchitecture
from pipeline.models.vatt.batch import draw_clip
from pipeline.models.vatt.colour import draw_colour_map, recolour
from pipeline.models.vatt.config import VATTConfig
from pipeline.models.vatt.network import VATT
from pipeline.models.vatt.positions import GridPositions
from tests.every_model import SHORT, Bench, ShortRun, learned, our_losses
from tests.ranks import ACCUMULATE, STRATEGIES, launch
from tests.support import curve, saved_tensors

BOTH = ("audio_nce", "mil_nce")
AGNOSTIC = {"model.variant": "agnostic"}
AUTHORS = {
    f"model.{key}": value
    for key, value in vars(pipeline.load_recipe("vatt/paper").model).items()
    if isinstance(value, str | bool) and value != getattr(VATTConfig, key)
}
"""The overrides that give another recipe the form of the paper's network."""
LATE = (Caption("late", 2, 3),)
# After one unclipped step with beta1 = 0, the first moment is the gradient itself.
ONE_STEP = {"trainer.steps": 1, "optimizer.beta1": 0, "optimizer.max_gradient_norm": 0}


@pytest.fixture(scope="module")
def bench(narrated):
    return Bench.new("vatt", narrated)


def write_ramps(folder, sound=True, captions=LATE):
    """Two videos of 4 seconds, whose brightness and loudness both tell the time."""
    folder.mkdir()
    frames = np.broadcast_to(np.arange(0, 256, 8, dtype=np.uint8)[:, None, None, None], (32, 32, 32, 3)).copy()
    time = np.arange(64000) / 16000
    write_video(folder / "clip.mp4", frames, 8, time / 5 * np.sin(2 * np.pi * 400 * time) if sound else None)
    records = [(Record(f"v{n}", captions, duration=4), {"mp4": (folder / "clip.mp4").read_bytes()}) for n in (0, 1)]
    Manifest([write_shard(folder / "shard-000000.tar", records)], VideoSummary(32, 8, 2 * sound, True)).write(folder)
    return folder


def plain_state(network, encoder, inputs, places=None):
    """One sequence through torch's own pre-norm layers. `places` has each token's place on every axis."""
    embedding, transformer = encoder.embedding, encoder.transformer or network.shared_transformer
    states, config, agnostic = embedding.projection(inputs), transformer.config, network.config.agnostic
    if agnostic:
        states = F.gelu(embedding.adapter[0](states))
    if (positions := embedding.positions) is not None:
        tables = positions.tables.split(positions.sizes)
        states = states + positions.norm(sum(table[axis] for table, axis in zip(tables, places, strict=True)))
    states = torch.cat([embedding.aggregation[None], states])
    bias = None if transformer.relative_bias is None else transformer.relative_bias(len(states))[0]
    for ours in transformer.layers:
        sizes = config.width, config.heads, config.feedforward_width
        layer = nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", 1e-6, norm_first=True)
        attention, feedforward = ours.attention, ours.feedforward
        layer.self_attn.in_proj_weight.data = torch.cat([attention.query.weight, attention.key_value.weight])
        layer.self_attn.in_proj_bias.data = torch.cat([attention.query.bias, attention.key_value.bias])
        layer.self_attn.out_proj, layer.norm1, layer.norm2 = attention.output, attention.norm, feedforward.norm
        layer.linear1, layer.linear2 = feedforward.expand, feedforward.contract
        states = layer(states, bias)
    state = transformer.norm(states[0])
    return F.gelu(encoder.adapter[0](state)) if agnostic else state


def plain_head(network):
    """The video head from torch's own modules. Its first five lead to the video-audio space."""
    modules = []
    for ours in network.video_head:
        linear, norm = nn.Linear(*reversed(ours.weight.shape), bias=False), nn.BatchNorm1d(len(ours.weight))
        linear.weight, norm.weight, norm.bias = ours.weight, ours.scale, ours.shift
        modules += [linear, norm, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


def plain_mil_nce(videos, candidates):
    """`candidates[i]` lists the vectors of record i, and may be empty."""

    def mass(video, others):
        return sum((F.cosine_similarity(video, other, 0) / 0.07).exp() for other in others)

    everything = [other for own in candidates for other in own]
    terms = [
        -(mass(video, own) / (mass(video, everything) + sum(mass(other, own) for other in videos))).log()
        for video, own in zip(videos, candidates, strict=True)
        if own
    ]
    return sum(terms) / len(terms)


@pytest.mark.parametrize("variant", ["specific", "agnostic"])
@torch.no_grad()
def test_states_and_losses_equal_the_model_written_out(narrated, variant):
    bench = Bench.new("vatt", narrated, {"model.variant": variant})
    network, collator = bench.saved.build().train(), bench.collator()
    torch.manual_seed(0)
    for parameter in network.parameters():  # So that no bias is zero and no scale is one.
        parameter.add_(torch.randn_like(parameter) * 0.1)
    samples = bench.groups(collator, 6)[0]
    videos, sounds, texts = [], [], []
    for sample in samples:
        pixels = torch.from_numpy(sample.video.values).flatten(1) / 127.5 - 1
        videos.append(
            plain_state(network, network.video_encoder, pixels, np.unravel_index(sample.video.places, (2, 4, 4)))
        )
        waveform, places = torch.from_numpy(sample.audio.values), [sample.audio.places]
        state = plain_state(network, network.audio_encoder, waveform, places)
        sounds.append([network.audio_head(state)] if len(waveform) else [])
        words = [network.words(torch.from_numpy(ids)) for ids in sample.sentences if len(ids)]
        states = [plain_state(network, network.text_encoder, some, [np.arange(len(some))]) for some in words]
        texts.append([network.text_head(state) for state in states])
    assert [len(own) for own in sounds] == [0, 1, 1, 1, 1, 1] and {len(own) for own in texts} == {0, 1, 2}

    batch, videos, head = collator.collate([samples]), torch.stack(videos), plain_head(network)
    torch.testing.assert_close(network(batch, BOTH).remembered["videos"], videos, rtol=1e-4, atol=1e-4)
    expected = {"audio_nce": plain_mil_nce(head[:5](videos), sounds), "mil_nce": plain_mil_nce(head(videos), texts)}
    torch.testing.assert_close(our_losses(network, BOTH, batch), expected, rtol=1e-4, atol=1e-4)


def test_the_relative_bias_has_the_buckets_of_t5():
    from transformers.models.t5.modeling_t5 import T5Attention

    bias, places = RelativeBias(2, 32, 64), torch.arange(100)
    buckets = T5Attention._relative_position_bucket(places[None] - places[:, None], True, 32, 64)
    assert torch.equal(bias(100)[0], bias.table[buckets].permute(2, 0, 1))


@pytest.mark.parametrize("grid", [(3, 4), (7, 2), (1, 9)])
def test_position_tables_are_interpolated_for_other_sizes(grid):
    positions = GridPositions(TransformerConfig(8, 1), (3, 4))
    first, second = (
        F.interpolate(table.T[None], size, mode="linear")[0].T
        for table, size in zip(positions.tables.split([3, 4]), grid, strict=True)
    )
    expected = positions.norm(first[:, None] + second).flatten(0, 1)
    torch.testing.assert_close(positions(torch.arange(math.prod(grid)), grid), expected, rtol=1e-4, atol=1e-4)


def test_a_clip_is_cut_at_its_captions_time_and_kept_tokens_keep_their_places(tmp_path):
    bench = Bench.new("vatt", write_ramps(tmp_path / "ramps"))
    first, second = bench.groups(bench.collator(audio_noise=0), 2)[0]
    for patches in (first.video, first.audio):
        assert len(patches.values) == len(set(patches.places)) == 16 and math.prod(patches.grid) == 32
    assert not np.array_equal(first.video.places, second.video.places)
    # Frames 17 and 19 make the first patches, and 21 and 23 the second.
    np.testing.assert_allclose(first.video.values.mean((1, 2)), 144 + 32 * (first.video.places // 16), atol=3)
    times = 2 + (first.audio.places + 0.5) / 32
    # The codec dents a few patches. A shift of one patch would put all of them 0.006 out.
    assert np.median(abs(first.audio.values.std(1) * 2**0.5 - times / 5)) < 0.002
    noisy = bench.groups(bench.collator(audio_noise=0.01), 2)[0][0]
    assert (noisy.audio.values - first.audio.values).std() == pytest.approx(0.01, rel=0.1)


def test_dropped_patches_are_never_projected(bench):
    network, collator, rows = bench.saved.build(), bench.collator(drop_token_rate=0.75), []
    for encoder in (network.video_encoder, network.audio_encoder):
        encoder.embedding.projection.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    network(collator.collate(bench.groups(collator, 4)[:1]), BOTH)
    assert rows == [4 * 8, 3 * 8]  # The first video is silent.


def test_crops_vary_only_if_the_recipe_asks(narrated):
    def distinct_views(random_crop):
        bench = Bench.new("vatt", narrated, {"video.random_crop": random_crop})
        collator, still = bench.collator(drop_token_rate=0, smallest_crop=0.5), bench.shards[1]
        return len({collator.sample(still, np.random.default_rng(seed)).video.values.tobytes() for seed in range(4)})

    assert (distinct_views(False), distinct_views(True)) == (1, 4)


def test_the_candidates_are_the_nearest_captions():
    record = Record("v", tuple(Caption(str(n), 10 * n, 10 * n + 1 + 4 * (n % 2)) for n in range(9)), duration=90)
    drawn = set()
    for seed in range(60):
        start, texts = draw_clip(record, 3.2, 3, np.random.default_rng(seed))
        caption, middle = record.captions[int(texts[0])], min(max(int(texts[0]), 1), 7)
        assert sorted(map(int, texts)) == [middle - 1, middle, middle + 1]
        overlap = min(caption.end, start + 3.2) - max(caption.start, start)
        assert start >= 0 and overlap == pytest.approx(min(3.2, caption.end - caption.start))
        drawn.add(texts[0])
    assert len(drawn) == 9
    assert draw_clip(Record("v", duration=1), 3.2, 2, np.random.default_rng(0)) == (0, ["", ""])


def test_each_clip_gets_its_own_colours_and_grey_stays_grey():
    rng = np.random.default_rng(0)
    maps = torch.from_numpy(np.stack([draw_colour_map(strength, rng) for strength in (0, 1, 1)]))
    pixels = torch.tensor([[0.2, 0.2, 0.2], [1.0, -1.0, 0.3]]).expand(3, 2, 3)
    same, changed, otherwise = recolour(pixels, maps)
    torch.testing.assert_close(same, pixels[0])
    assert changed[0].std() < 1e-6 and changed.abs().max() <= 1
    assert not torch.allclose(changed, same, atol=0.05) and not torch.allclose(changed, otherwise, atol=0.05)


def test_a_batch_with_neither_sound_nor_words_calls_every_encoder_and_gives_zero(tmp_path):
    bench = Bench.new("vatt", write_ramps(tmp_path / "bare", sound=False, captions=()))
    network, collator = bench.saved.build().train(), bench.collator()
    losses = our_losses(network, BOTH, collator.collate(bench.groups(collator, 2)))
    sum(losses.values()).backward()
    assert list(losses.values()) == [0, 0]
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in network.parameters())


@torch.no_grad()
def test_retrieval_embeds_as_training_does_and_averages_a_spans_clips(tmp_path):
    bench = Bench.new("vatt", write_ramps(tmp_path / "ramps"), {"video.random_crop": False})
    network, collator = bench.saved.build(), bench.collator(drop_token_rate=0)
    videos, texts, _ = network(collator.collate(bench.groups(collator, 2)), BOTH).embeddings["mil_nce"]
    rows = torch.from_numpy(bench.reader.read(bench.shards[0], [(0, 4)], None)[0])
    each = network.embed_video(rows, AttentionMask.full(Packing.of([1] * 4)))
    torch.testing.assert_close(each[2], F.normalize(plain_head(network).eval()(videos))[0])
    spans = network.embed_video(rows, AttentionMask.full(Packing.of([1, 3])))
    torch.testing.assert_close(spans, F.normalize(torch.stack([each[0], each[1:].mean(0)])))
    ids, tokens = pack([bench.saved.tokenizer.sentence(text, 18) for text in ("late", "")])
    torch.testing.assert_close(network.embed_text(ids, AttentionMask.full(tokens)), texts[0])


def gradients(run):
    return {key: tensor for key, tensor in saved_tensors(run).items() if key.startswith("exp_avg/")}


def assert_same_gradients(run, other):
    ours, theirs = gradients(run), gradients(other)
    assert sum("video_head" in key and bool(gradient.any()) for key, gradient in theirs.items()) == 9
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def as_one_group(shards, out, overrides=None):
    one_group = {"stages.all.group_size": 6, "stages.all.global_negatives": []}
    ShortRun("vatt", shards, out, ONE_STEP | one_group | (overrides or {}))()
    return out


def test_the_heads_gradients_with_accumulation_equal_the_full_batchs(narrated, tmp_path):
    ShortRun("vatt", narrated, tmp_path / "accumulated", ONE_STEP | ACCUMULATE)()
    assert_same_gradients(tmp_path / "accumulated", as_one_group(narrated, tmp_path / "whole"))


@pytest.mark.acceptance
@pytest.mark.parametrize("form", [AGNOSTIC, AUTHORS | {"video.size": 48}], ids=["agnostic", "authors"])
def test_the_other_forms_and_frozen_words_give_the_full_batchs_gradients_on_ranks(narrated, tmp_path, form):
    settings = form | {"model.word_vectors": str(write_word2vec(tmp_path / "words.bin", 32)[0])}
    cases = [
        ShortRun("vatt", narrated, tmp_path / name, ONE_STEP | settings | STRATEGIES[name])
        for name in ("ddp", "fsdp", "zero2", "zero3")
    ]
    launch(2, *cases)
    whole = as_one_group(narrated, tmp_path / "whole", settings)
    for case in cases:
        assert_same_gradients(case.out, whole)


def test_running_statistics_take_in_the_whole_step_once(narrated, tmp_path):
    states = []

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            module.network.register_forward_hook(lambda _, __, output: states.append(output.remembered["videos"]))

    ShortRun("vatt", narrated, tmp_path, ONE_STEP | ACCUMULATE, [Watch()])()
    network = pipeline.load(tmp_path).build()
    head = plain_head(network)
    head(torch.cat(states[-3:]))
    for ours, theirs in zip(network.memory, head[1::3], strict=True):
        torch.testing.assert_close(ours.mean, theirs.running_mean)
        # Torch averages the unbiased variance, and TensorFlow's synchronised batch norm the plain one.
        torch.testing.assert_close(ours.variance, 0.9 + (theirs.running_var - 0.9) * 5 / 6)


def write_word2vec(path, width):
    words = ["Red", "Blue", "naïve_phrase", "red", "BLUE", "moves"]
    vectors = np.random.default_rng(0).normal(size=(len(words), width)).astype("<f4")
    vectors[0, 0] = np.frombuffer(b"1 \n?", "<f4")[0]  # Bytes that separate entries may lie inside a vector.
    stored = [v.tobytes() if ".bin" in path.name else " ".join(map(str, v.tolist())).encode() for v in vectors]
    entries = [word.encode() + b" " + vector for word, vector in zip(words, stored, strict=True)]
    content = f"{len(words)} {width}\n".encode() + (b"" if "joined" in path.name else b"\n").join(entries)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path, dict(zip(words, vectors, strict=True))


@pytest.mark.parametrize("name", ["words.txt", "words.bin", "joined.bin", "words.bin.gz"])
def test_word2vec_files_are_read_in_blocks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(word_vectors, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(word_vectors, "_LONGEST_WORD_BYTES", 16)
    path, stored = write_word2vec(tmp_path / name, 2)
    found = word_vectors.read_word_vectors(path, {"red", "blue", "moves", "green"}, 2)
    np.testing.assert_equal(found, {"red": stored["red"], "blue": stored["Blue"], "moves": stored["moves"]})


def test_word_vectors_from_a_file_stay_frozen_and_the_run_outlives_the_file(narrated, tmp_path):
    path, stored = write_word2vec(tmp_path / "words.txt", 32)
    ShortRun("vatt", narrated, tmp_path / "run", ONE_STEP | {"model.word_vectors": str(path)})()
    path.unlink()
    saved = pipeline.load(tmp_path / "run")
    moves, slides = saved.build().words(torch.from_numpy(saved.tokenizer.sentence("moves slides", 4)[1:3]))
    assert moves.tolist() == stored["moves"].tolist() and 0.5 < slides.std() < 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read model.word_vectors"),
        (pickle.dumps({"red": [1.0, 2.0]}), "never loaded"),
        (b"red 1 2\n", "GloVe"),
        (b"1 3\nred 1 2 3\n", "--model.word_width 3"),
        (b"2 2\nred 1 2\n", "ends after 1 of 2 words"),
        (b"1 2\nred \x00\x00\x00", "ends after 0 of 1 words"),
        (b"2 2\na 1 2\nred 1 nan\n", "not 2 finite numbers"),
        (gzip.compress(b"1 2\nred 1 2\n", mtime=0)[:-12], "damaged"),
        (b"1 2\nrot 1 2\n", "none of the captions' words"),
    ],
    ids=range(9),
)
def test_a_bad_word2vec_file_is_refused(bench, tmp_path, content, message):
    if content is not None:
        (tmp_path / "words").write_bytes(content)
    with pytest.raises(UserError, match=message):
        word_vectors.fill_word_table(
            torch.randn(bench.saved.tokenizer.size, 2), bench.saved.tokenizer, tmp_path / "words"
        )


def test_silent_shards_warn_and_are_refused_only_if_nothing_can_learn(tmp_path, caplog, narrated):
    silent = write_ramps(tmp_path / "silent", sound=False)
    with caplog.at_level(logging.WARNING):
        VATTArchitecture.check_shards(pipeline.load_recipe("vatt/tiny"), ShardSet(narrated))
        assert not caplog.text
        ShortRun("vatt", silent, tmp_path / "warned", ONE_STEP)()
    (row,) = curve(tmp_path / "warned")
    assert "has no sound, so audio_nce" in caplog.text and row["loss/audio_nce"] == 0 < row["loss/mil_nce"]
    with pytest.raises(UserError, match=r"has no sound.*--stages\.contrast\.objectives\.mil_nce 1"):
        ShortRun("vatt", silent, tmp_path / "refused", {"stages.all.objectives.mil_nce": 0})()
    bare = ShardSet(write_ramps(tmp_path / "bare", sound=False, captions=()))
    with pytest.raises(UserError, match="has no sound or captions"):
        VATTArchitecture.check_shards(pipeline.load_recipe("vatt/tiny"), bare)


def test_shards_of_features_alone_are_refused(features, tmp_path):
    with pytest.raises(UserError, match="learns from pixels"):
        ShortRun("vatt", features, tmp_path)()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"video.size": 30}, "--video.size 32"),
        ({"video.window": 3}, "--video.window 4"),
        ({"data.sample_rate": 100}, "fewer than model.patch_samples"),
        ({"data.drop_token_rate": 1.5}, "between 0 and 1"),
        ({"data.smallest_crop": 0}, "between 0.1 and 1"),
        ({"model.audio_heads": 5}, "multiple of model.audio_heads"),
        ({"model.text_layers": 0}, "model.text_layers is 0"),
        ({"model.relative_distance": 8}, "at least 9"),
        ({"model.word_vectors": "file", "model.text_weights": "bert"}, "set one to null"),
        (AGNOSTIC | {"data.max_tokens": 19}, "--data.max_tokens 18"),
    ],
)
def test_impossible_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        pipeline.load_recipe("vatt/tiny", overrides)


def millions(module):
    return sum(parameter.numel() for parameter in module.parameters()) / 1e6


def test_the_published_sizes():
    paper = pipeline.load_recipe("vatt/paper").model
    assert paper == VATTConfig(**{key.removeprefix("model."): value for key, value in AUTHORS.items()})
    sizes = {20.9: (6, 512), 87.9: (12, 768), 155: (12, 1024), 306: (24, 1024)}
    with torch.device("meta"):
        specific, agnostic = (VATT(replace(paper, variant=variant), 65536, 3) for variant in ("specific", "agnostic"))
        for published, (layers, width) in sizes.items():
            config = replace(paper, video_layers=layers, width=width, heads=width // 64, feedforward_width=4 * width)
            assert millions(VATT(config, 1, 3).video_encoder) == pytest.approx(published, rel=0.03)
    assert millions(specific) - millions(specific.words) == pytest.approx(155 + 87.9 + 20.9, rel=0.03)
    assert millions(agnostic.shared_transformer) == pytest.approx(155, rel=0.03)
    assert millions(agnostic.audio_encoder) < 4


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_the_paper_recipe_takes_a_step(narrated, tmp_path):
    two_records = {"trainer.steps": 1, "stages.all.global_batch_size": 2, "stages.all.group_size": 2}
    pipeline.train("vatt/paper", narrated, tmp_path, SHORT | two_records)
    (row,) = curve(tmp_path)
    assert 0 < row["gradient_norm"] < math.inf and row["loss/audio_nce"] > 0 and row["loss/mil_nce"] > 0


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
@torch.no_grad()
def test_held_out_videos_find_their_sound(demo_folder):
    """A tone's pitch tells the shape's colour, of which there are 8, so many clips sound alike."""
    with torch.enable_grad():
        _, held_out, _ = learned("vatt", demo_folder)
    network, collator = held_out.saved.build(), held_out.collator(drop_token_rate=0)
    videos, sounds, _ = network(collator.collate(held_out.groups(collator, 100)), BOTH).embeddings["audio_nce"]
    chosen = (network._in_space_of("audio_nce", videos) @ sounds[:, 0].T).argmax(1)
    colours = np.array([stored.record.captions[0].text.split()[1] for stored in held_out.shards])
    accuracy, commonest = (colours[chosen] == colours).mean(), np.unique(colours, return_counts=True)[1].max() / 100
    print(f"right colour: {accuracy:.2f}; always the commonest: {commonest:.2f}")
    assert accuracy > 3 * commonest
