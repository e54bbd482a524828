import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pipeline
from datamodules import Caption, Record
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from pipeline.models.victor.architecture import VICTORArchitecture
from pipeline.models.victor.network import VICTOR
from pipeline.objectives.queues import Queue
from tests.every_model import Bench, ShortRun, learned, outputs_of
from tests.support import curve, saved_tensors

OBJECTIVES = VICTORArchitecture.objectives
JOINT = {"model.vsa_attention": "joint", "video.rate": 1}
MORE = {"frame_mask_rate": 0.4, "word_mask_rate": 0.4}


@pytest.fixture(scope="module")
def bench(features):
    return Bench.new("victor", features, JOINT)


def nce(query, positive, negatives, temperature=0.1):
    scores = torch.stack([query @ key for key in (positive, *negatives)]) / temperature
    return scores.logsumexp(0) - scores[0]


@pytest.mark.parametrize("intra_head", [False, True])
def test_each_loss_is_its_formula(features, intra_head):
    bench = Bench.new("victor", features, JOINT | {"model.intra_head": intra_head})
    network, collator = bench.saved.build(), bench.collator(**MORE)
    samples = bench.groups(collator, 6)[0]
    batch, memory, encoder = collator.collate([samples]), network.memory, network.encoder
    for parameter in memory.encoder.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    owners = torch.cat([batch.video_numbers[:3], torch.tensor([5, 6])])
    for queue in (memory.texts, memory.videos, memory.frames):
        queue.push(F.normalize(torch.randn(5, queue.keys.shape[1])), owners)
    losses, expected = network(batch, OBJECTIVES).by_group, {name: [] for name in OBJECTIVES}

    for sample in samples:
        one, clean = collator.collate([[sample]]), torch.from_numpy(sample.video).float()
        states, keys = encoder(one.corrupted, clean[sample.frame_order]), memory.encoder(one.clean, clean)
        words, frames = states.split([len(sample.ids), len(clean)])
        key_words, key_frames = keys.split([len(sample.ids), len(clean)])

        def others(queue, sample=sample):
            return queue.keys[:5][owners != sample.video_number]

        def pooled(projection, states):
            return F.normalize(projection(states.mean(0)), dim=0)

        text, video = pooled(encoder.text_projection, words), pooled(encoder.video_projection, frames)
        expected["dual_vsa"].append(
            nce(video, pooled(memory.encoder.text_projection, key_words), others(memory.texts))
            + nce(text, pooled(memory.encoder.video_projection, key_frames), others(memory.videos))
        )
        inputs, queries = F.normalize(encoder.frame_input(clean)), F.normalize(frames)
        for i in np.flatnonzero(sample.masked_frames):
            query = F.normalize(network.intra_head(frames[i]), dim=0) if intra_head else queries[i]
            expected["intra_mfm"].append(nce(query, inputs[i], [x for j, x in enumerate(inputs) if j != i]))
            expected["inter_mfm"].append(nce(queries[i], F.normalize(key_frames)[i], others(memory.frames)))
        for i in np.flatnonzero(sample.shuffled_frames):
            expected["fom"].append(-network.frame_order_head(frames[i]).log_softmax(0)[sample.frame_order[i]])
        for i in np.flatnonzero(sample.selected_words):
            expected["mlm"].append(-network.word_head(words[i]).log_softmax(0)[sample.word_labels[i]])
        if sample.segment_order is not None:
            expected["som"].append(-network.sentence_order_head(words[0]).log_softmax(0)[sample.segment_order])
        decoded = network.text_decoder(one.decoder_ids, one.decoder_mask, states, one.decoder_to_memory)
        expected["lr"] += [
            -row.log_softmax(0)[word]
            for row, word in zip(network.text_decoder.head(decoded), sample.ids[1:], strict=True)
        ]
    torch.testing.assert_close(losses, {name: torch.stack(terms).mean()[None] for name, terms in expected.items()})


def test_labels_move_with_shuffled_words_and_no_frame_is_both_masked_and_shuffled(bench):
    samples = bench.groups(bench.collator(**MORE, sentence_shuffle_rate=1), 60)[0]
    assert any(not np.array_equal(s.ids, s.word_labels) for s in samples)
    for s in samples:
        assert np.array_equal(s.corrupted_ids[~s.selected_words], s.word_labels[~s.selected_words])
        assert Counter(s.ids) == Counter(s.word_labels) and not (s.masked_frames & s.shuffled_frames).any()


def test_masked_shuffled_and_future_tokens_cannot_leak(bench):
    network, collator = bench.saved.build(), bench.collator(**MORE)
    batch = collator.collate(bench.groups(collator, 6)[:1])

    def encoded(batch):
        return outputs_of(network.encoder, lambda: network(batch, OBJECTIVES))[0]

    noise = torch.randn(batch.video.shape)
    assert torch.equal(encoded(batch), encoded(replace(batch, video=batch.video + noise * batch.corrupted.hidden)))
    assert not torch.equal(encoded(batch), encoded(replace(batch, video=batch.video + noise)))
    # Shuffled frames look exactly like a video that was shot in that order.
    in_order = torch.arange(len(batch.video))
    assert not torch.equal(batch.frame_order, in_order)
    assert torch.equal(
        encoded(batch), encoded(replace(batch, video=batch.video[batch.frame_order], frame_order=in_order))
    )

    early = batch.decoder_mask.queries.position < 2
    changed = replace(batch, decoder_ids=torch.where(early, batch.decoder_ids, 1))
    first, second = (outputs_of(network.text_decoder, lambda b=b: network(b, ["lr"]))[0] for b in (batch, changed))
    assert torch.equal(first[early], second[early]) and not torch.equal(first, second)


def test_a_queue_keeps_the_newest_keys():
    queue, numbers = Queue(5, 1), itertools.count()
    for count in (2, 2, 3, 9, 1):
        pushed = torch.tensor(list(itertools.islice(numbers, count)))
        queue.push(pushed[:, None].float(), pushed)
        filled = queue.videos[queue.videos >= 0]
        assert sorted(filled.tolist()) == list(range(pushed[-1] + 1))[-5:]
        assert torch.equal(queue.keys[queue.videos >= 0, 0], filled.float())


def test_the_key_network_follows_by_momentum_and_every_micro_batch_feeds_the_queues(features, tmp_path):
    ShortRun(
        "victor",
        features,
        tmp_path,
        {"trainer.steps": 2, "checkpoint.every": 1, "stages.all.groups_per_micro_batch": 1},
    )()
    first, second = saved_tensors(tmp_path, 1), saved_tensors(tmp_path, 2)
    keys = [key for key in second if key.startswith("weights/memory.encoder.")]
    assert len(keys) > 20 and (second["weights/memory.texts.videos"] >= 0).sum() == 12
    for key in keys:
        query = second[key.replace("memory.", "")]
        torch.testing.assert_close(second[key], 0.9 * first[key] + 0.1 * query, rtol=0, atol=5e-7)
    assert curve(tmp_path)[0]["loss/dual_vsa"] == 0 < curve(tmp_path)[1]["loss/dual_vsa"]


def test_the_paper_recipe_has_the_derived_size():
    with torch.device("meta"):
        network = VICTOR(pipeline.load_recipe("victor/paper").model, 30522, 1536)
    assert sum(parameter.numel() for parameter in network.encoder.parameters()) == pytest.approx(110e6, rel=0.03)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_real_step_on_chinese_text(tmp_path):
    rng, texts = np.random.default_rng(0), ["这款红色连衣裙非常适合夏天穿", "不锈钢保温杯可以保温十二个小时"]
    records = [
        (
            Record(f"v{n}", (Caption(text),), duration=8),
            {"inception_v4.npy": encode_features(rng.normal(size=(8, 1536)))},
        )
        for n, text in enumerate(texts)
    ]
    shard = write_shard(tmp_path / "shard-000000.tar", records)
    Manifest([shard], streams={"inception_v4": Extractor("inception_v4", "synthetic", 1536, size=299)}).write(tmp_path)
    small = {"stages.all.global_batch_size": 2, "stages.all.group_size": 2, "trainer.steps": 1, "trainer.workers": 0}
    pipeline.train("victor/paper", tmp_path, tmp_path / "run", small)
    assert 0 < curve(tmp_path / "run")[0]["gradient_norm"] < math.inf
    tokenizer = pipeline.load(tmp_path / "run").tokenizer
    assert tokenizer.decode(tokenizer.sentence(texts[0], 64)).replace(" ", "") == texts[0]


@pytest.mark.acceptance
@torch.no_grad()
def test_the_tiny_recipe_learns_both_orders(demo_folder):
    with torch.enable_grad():
        _, held_out, _ = learned("victor", demo_folder)
    network, collator = held_out.saved.build(), held_out.collator(sentence_shuffle_rate=1)
    batch = collator.collate([held_out.groups(collator, 100, seed)[0] for seed in range(3)])

    def right(head, targets):
        return outputs_of(head, lambda: network(batch, ["som", "fom"]))[0].argmax(1) == targets.labels

    frames = batch.shuffled_frames
    moved = frames.select(batch.clean.frames.queries.position) != frames.labels
    sentences = right(network.sentence_order_head, batch.segment_orders).float().mean()
    clips = right(network.frame_order_head, frames)[moved].float().mean()
    print(f"sentence order {sentences:.2f}, moved frames {clips:.2f}")
    assert sentences > 2 / 6 and clips > 2 / 5  # Twice a blind guess.
