import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pipeline
from datamodules import Caption, Record, ShardSet, UserError
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, encode_texts, write_shard
from pipeline.models.actbert.architecture import ActBERTArchitecture
from pipeline.models.actbert.batch import RegionInputs
from pipeline.models.actbert.network import ActBERT
from pipeline.models.common.pairs import Pairs
from pipeline.training.optimizer import Adam, learning_rate_at, parameter_groups
from tests.every_model import SHORT, Bench, ShortRun, balanced_accuracy, learned, outputs_of, with_streams
from tests.support import curve

OBJECTIVES = ActBERTArchitecture.objectives
MORE = {"word_mask_rate": 0.4, "action_mask_rate": 0.5, "region_mask_rate": 0.5}
DEEP = {"model.text_layers": 3, "model.action_layers": 3, "model.region_layers": 2, "model.tangled_blocks": 2}


@pytest.fixture(scope="module")
def bench(narrated):
    bench = Bench.new("actbert", narrated, DEEP)
    for name, weight in bench.saved.weights.items():  # Fresh weights attend almost evenly, whatever the keys.
        weight *= 6 if name.startswith(("tangled", "match")) and weight.ndim > 1 else 1
    return bench


def attention(query, key_value, heads):
    query, key, value = (side.unflatten(1, (heads, -1)).transpose(0, 1) for side in (query, *key_value.chunk(2, 1)))
    return ((query @ key.mT / math.sqrt(query.shape[2])).softmax(2) @ value).transpose(0, 1).flatten(1)


def tangled(block, text, actions, regions):
    heads, asking = block.config.tangled_heads, block.actions.query(actions)
    from_words = block.word_cues(attention(asking, block.text.key_value(text), heads))
    from_regions = block.region_cues(attention(asking, block.regions.key_value(regions), heads))
    sides = (block.text, text, from_regions), (block.actions, actions, from_words), (block.regions, regions, from_words)
    mixed = [attention(part.query(x), torch.cat([part.key_value(x), cues]), heads) for part, x, cues in sides]
    return [part.feedforward(part.norm(x + part.output(m))) for (part, x, _), m in zip(sides, mixed, strict=True)]


def written_out(network, ids, sample):
    """The three streams of one pair, in the published order of layers."""

    def layer(encoder, number, states):
        one = encoder.encoder.layers[number]
        mixed = attention(one.attention.query(states), one.attention.key_value(states), one.attention.config.heads)
        return one.feedforward(one.attention.norm(states + one.attention.output(mixed)))

    words, act, see = network.text_encoder, network.action_encoder, network.region_encoder
    features = network.backbone(torch.from_numpy(sample.video)) * torch.from_numpy(~sample.hidden_actions)[:, None]
    found, shown = torch.from_numpy(sample.regions.features), torch.from_numpy(~sample.hidden_regions)
    whole = found[shown].mean(0) if shown.any() else torch.zeros(found.shape[1])
    boxes = torch.cat([torch.tensor([[0.0, 0, 1, 1, 1]]), torch.from_numpy(sample.regions.boxes)])
    regions = see.norm(see.projection(torch.cat([whole[None], found * shown[:, None]])) + see.box(boxes))
    text = layer(words, 0, words.placement(words.words(torch.from_numpy(ids)), torch.arange(len(ids))))
    text, actions, regions = tangled(network.tangled_blocks[0], text, act.norm(act.projection(features)), regions)
    states = layer(words, 1, text), layer(act, 0, actions), layer(see, 0, regions)
    text, actions, regions = tangled(network.tangled_blocks[1], *states)
    return layer(words, 2, text), layer(act, 2, layer(act, 1, actions)), layer(see, 1, regions)


def test_each_loss_is_its_formula_on_the_model_written_out(bench):
    network, collator = bench.saved.build(), bench.collator(**MORE)
    # A draw of 0 takes the text of the group's first other video.
    samples = [replace(s, mismatch=0.0 if n % 3 == 1 else None) for n, s in enumerate(bench.groups(collator, 12)[0])]
    expected = {name: [] for name in OBJECTIVES}
    for sample in samples:
        matched = sample.mismatch is None
        text, actions, regions = written_out(network, (sample if matched else samples[0]).masked_ids, sample)
        for i in np.flatnonzero(sample.selected_words & matched):
            expected["mlm"].append(-network.word_head(text[i]).log_softmax(0)[sample.ids[i]])
        for i in np.flatnonzero(sample.selected_actions & (sample.action_labels >= 0)):
            expected["mam"].append(-network.action_head(actions[i]).log_softmax(0)[sample.action_labels[i]])
        for i in np.flatnonzero(sample.selected_regions):
            detected = torch.from_numpy(sample.regions.classes[i])
            predicted = network.object_head(regions[i + 1]).log_softmax(0)
            expected["mom"].append((detected.xlogy(detected) - detected * predicted).sum())
        poolers = zip(network.match_head.poolers, (text, actions, regions), strict=True)
        word, action, region = (F.relu(pooler(states[0])) for pooler, states in poolers)
        expected["match"].append(
            -network.match_head.classifier(word * region + action).log_softmax(0)[int(not matched)]
        )
    losses = network(collator.collate([samples]), OBJECTIVES).by_group
    means = {name: torch.stack(terms).mean()[None] for name, terms in expected.items()}
    torch.testing.assert_close(losses, means, rtol=1e-4, atol=1e-4)


def test_the_papers_mismatched_pairs_predict_the_words_of_the_text_that_they_got(bench):
    collator = bench.collator(**MORE, mlm_on_mismatched=pipeline.load_recipe("actbert/paper").data.mlm_on_mismatched)
    first, second = (replace(sample, mismatch=0.0) for sample in bench.groups(collator, 12)[0][3:5])
    batch = collator.collate([[first, second]])
    ids, selected = np.append(second.ids, first.ids), np.append(second.selected_words, first.selected_words)
    assert batch.matches.labels.all() and selected.any()
    assert np.array_equal(batch.words.rows, np.flatnonzero(selected)) and np.array_equal(
        batch.words.labels, ids[selected]
    )


def test_hidden_actions_and_regions_cannot_leak_even_through_the_global_region(bench):
    network, collator = bench.saved.build(), bench.collator(**MORE)
    (samples,) = bench.groups(collator, 12)

    def states(change):
        return torch.cat([side.flatten() for side in network.encode(collator.collate([list(map(change, samples))]))])

    def other_regions(sample, which):
        return replace(sample, regions=sample.regions._replace(features=sample.regions.features + which[:, None]))

    def other_actions(sample, which):
        return replace(sample, video=np.where(which.reshape(-1, 1, 1, 1, 1), 255 - sample.video, sample.video))

    clean = states(lambda sample: sample)
    assert any(s.hidden_regions.any() for s in samples) and any(s.hidden_actions.any() for s in samples)
    assert torch.equal(clean, states(lambda s: other_actions(other_regions(s, s.hidden_regions), s.hidden_actions)))
    assert not torch.equal(clean, states(lambda s: other_regions(s, ~s.hidden_regions)))
    assert not torch.equal(clean, states(lambda s: other_actions(s, ~s.hidden_actions)))


def test_an_actions_label_is_a_verb_of_the_caption_at_its_time(bench):
    verbs, stored = bench.saved.spec.model.verbs, bench.shards[3]
    assert sorted(verbs) == ["move", "slide"] and len(stored.record.captions) == 2
    assert bench.reader.verbs_by_row(stored, (1, 4.5)) == [["move"], ["move"], ["slide"], ["slide"]]
    sample = bench.collator().sample(stored, np.random.default_rng(0))
    assert [verbs[label] for label in sample.action_labels[[0, -1]]] == ["move", "slide"]


@pytest.mark.parametrize(("choice", "labels"), [("random", {"move", "slide"}), ("commonest", {"slide"})])
def test_a_clip_with_many_captions_can_be_labelled_by_their_commonest_verb(bench, narrated, tmp_path, choice, labels):
    captions = tuple(map(Caption, ["it moves", "it slides", "a ring is sliding"]))
    stored = ShardSet(narrated)[3]
    video = {"mp4": stored.video_file().read()}
    shard = write_shard(tmp_path / "shard-000000.tar", [(replace(stored.record, captions=captions), video)])
    replace(Manifest.read(str(narrated)), shards=[shard]).write(tmp_path)
    many = replace(bench, shards=ShardSet(tmp_path))
    collator, verbs = many.collator(action_label=choice), bench.saved.spec.model.verbs
    samples = [collator.sample(many.shards[0], np.random.default_rng(seed)) for seed in range(4)]
    assert {verbs[label] for sample in samples for label in sample.action_labels} == labels


@torch.no_grad()
def test_retrieval_and_added_objectives_use_the_model_that_training_does(bench):
    network, collator = bench.saved.build(), bench.collator(("match",), mismatch_rate=0, min_clip_seconds=60)
    sample, stored = bench.groups(collator, 12)[0][3], bench.shards[3]
    (logits,) = outputs_of(network.match_head, lambda: network(collator.collate([[sample]]), ["match"]))
    clips = bench.reader.read(stored, [(0, stored.record.duration)], None)
    torch.testing.assert_close(network.score_pairs([sample.ids], clips)[0], logits[:, 0] - logits[:, 1])

    none = sample.regions.first(0)
    assert not RegionInputs.of([none]).features.any()
    text, actions, _ = written_out(network, sample.ids, replace(sample, regions=none, hidden_regions=np.zeros(0, bool)))
    states = network.encode_pairs(
        Pairs.of([sample.ids], [len(sample.video)]), network.backbone(torch.tensor(sample.video))
    )
    torch.testing.assert_close((states.words, states.frames), (text, actions), rtol=1e-4, atol=1e-4)


def test_missing_streams_are_refused_with_the_command_and_stored_ones_train(narrated, tmp_path):
    stored = {"data.regions": "auto", "data.actions": "auto", "trainer.steps": 2}
    with pytest.raises(UserError, match=r"has no regions; add them with `vidlang extract .* --backbone detr"):
        ShortRun("actbert", narrated, tmp_path / "run", stored)()
    shards = with_streams(narrated, tmp_path, "colour_regions")
    with pytest.raises(UserError, match=r"has no actions; add them with `vidlang extract .* --backbone verbs"):
        ShortRun("actbert", shards, tmp_path / "run", stored)()
    ShortRun("actbert", with_streams(shards, tmp_path, "verbs"), tmp_path / "run", stored)()
    assert all(math.isfinite(row["loss"]) for row in curve(tmp_path / "run"))
    # Evaluation needs the regions, but no verbs: they come from the caption that it must find.
    assert pipeline.evaluate_retrieval(tmp_path / "run", shards, workers=0).clips > 12
    with pytest.raises(UserError, match="has no regions"):
        pipeline.evaluate_retrieval(tmp_path / "run", narrated, workers=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.tangled_blocks": 2}, "must be at least model.tangled_blocks"),
        ({"model.region_heads": 5}, "positive multiple of model.region_heads"),
        ({"model.region_feature_width": 2048}, "use --model.region_feature_width 34"),
        ({"model.action_positions": 2}, "use --video.max_frames 2"),
        ({"stages.pretraining.data.regions": "auto"}, "cannot differ from data.regions"),
    ],
)
def test_impossible_settings_are_refused(narrated, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        ShortRun("actbert", narrated, tmp_path, overrides)()


def test_the_paper_recipe_has_the_derived_size():
    with torch.device("meta"):
        network = ActBERT(pipeline.load_recipe("actbert/paper").model, 30522, 2048)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(206e6, rel=0.03)


def test_the_paper_recipe_has_paddlevideos_action_classes_and_plain_adam():
    recipe = pipeline.load_recipe("actbert/paper")
    with torch.device("meta"):
        assert ActBERT(recipe.model, 30522, 2048).action_head.output.out_features == 700
    stage = recipe.stages["pretraining"]
    assert {learning_rate_at(stage, step, stage.steps) for step in (0, 1000, stage.steps - 1)} == {1e-5}

    ours, theirs = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    optimizer = Adam(parameter_groups(ours, recipe.optimizer, stage), recipe.optimizer)
    plain = torch.optim.Adam(theirs.parameters(), lr=0.1)
    theirs.load_state_dict(ours.state_dict())
    for step, gradient in enumerate([1e-7, 50.0, -2.0]):  # The first shows the epsilon, and the others any clipping.
        ours.weight.grad, theirs.weight.grad = torch.full((2, 1, 1), gradient)
        optimizer.begin_step(step, 0.1)
        optimizer.clip(optimizer.gradient_norm())
        optimizer.step()
        plain.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_real_step(tmp_path):
    rng = np.random.default_rng(0)

    def video(number, text):
        parts = rng.normal(size=(5, 8, 2048)), rng.random((5, 8, 5)), rng.dirichlet(np.ones(1601), (5, 8))
        return Record(f"v{number}", (Caption(text),), duration=5), {
            "motion.npy": encode_features(rng.normal(size=(5, 2048))),
            "objects.npy": encode_features(np.concatenate(parts, 2)),
            "verbs.json": encode_texts([Caption(text.split()[0])], 5),
        }

    streams = {
        "motion": Extractor("motion", "synthetic", 2048),
        "objects": Extractor("objects", "synthetic", 2048, kind="regions", classes=1601),
        "verbs": Extractor("verbs", "none", 0, kind="actions"),
    }
    shard = write_shard(tmp_path / "shard-000000.tar", map(video, range(2), ["chop the onion", "stir the pan"]))
    Manifest([shard], streams=streams).write(tmp_path)
    settings = {"trainer.steps": 1, "stages.all.global_batch_size": 2, "data.action_mask_rate": 0.5}
    pipeline.train("actbert/paper", tmp_path, tmp_path / "run", SHORT | settings)
    (row,) = curve(tmp_path / "run")
    assert 0 < row["gradient_norm"] < math.inf and row["loss/mam"] > 0 and row["loss/mom"] > 0


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_matching_beats_chance_on_held_out_clips(demo_folder):
    _, held_out, _ = learned("actbert", demo_folder)
    network, collator = held_out.saved.build(), held_out.collator(("match",))
    batch = collator.collate(held_out.groups(collator, 10))
    (logits,) = outputs_of(network.match_head, lambda: network(batch, ["match"]))
    print("matching accuracy", accuracy := balanced_accuracy(logits, batch.matches.labels))
    assert accuracy > 0.75
