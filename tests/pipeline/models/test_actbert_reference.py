"""ActBERT against PaddleVideo's implementation, which uses the cues of a tangled block in another way.

So the network is compared without its appended keys. A block written out here then stands between the two: with the
cues added it must equal theirs, and with the cues appended ours must equal it.
"""

import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import pipeline
from pipeline.layers.pretrained import encoder_keys, module_keys, text_encoder_keys, translate
from pipeline.models.actbert.batch import ActBERTCollator, Sample
from pipeline.models.actbert.config import ActBERTConfig
from pipeline.models.actbert.layout import Tangle
from pipeline.models.actbert.network import ActBERT
from pipeline.objectives.targets import Targets
from pipeline.streams.regions import Regions
from tests.every_model import watch

OBJECTIVES = ("mlm", "mam", "mom", "match")
STREAMS = ("text", "action", "region")


def block_keys(ours, theirs):
    attention = f"{theirs}.ent_attention"
    keys = module_keys(f"{ours}.word_cues", f"{attention}.key_at", f"{attention}.value_at")
    # They use one value map for both cues.
    keys |= module_keys(f"{ours}.region_cues", f"{attention}.key_av", f"{attention}.value_at")
    for stream, n, letter in ("regions", 1, "v"), ("text", 2, "t"), ("actions", 3, "a"):
        keys |= module_keys(f"{ours}.{stream}.key_value", f"{attention}.key{n}", f"{attention}.value{n}")
        for mine, other in {
            "query": f"ent_attention.query{n}",
            "output": f"ent_output.dense{n}",
            "norm": f"ent_output.LayerNorm{n}",
            "feedforward.expand": f"{letter}_intermediate.dense",
            "feedforward.contract": f"{letter}_output.dense",
            "feedforward.norm": f"{letter}_output.LayerNorm",
        }.items():
            keys |= module_keys(f"{ours}.{stream}.{mine}", f"{theirs}.{other}")
    return keys


def network_from(folder):
    sizes = json.loads((folder / "config.json").read_text())
    config = ActBERTConfig(
        width=sizes["hidden_size"],
        heads=sizes["num_attention_heads"],
        feedforward_width=sizes["intermediate_size"],
        text_layers=sizes["num_hidden_layers"],
        text_positions=sizes["max_position_embeddings"],
        region_width=sizes["v_hidden_size"],
        region_heads=sizes["v_num_attention_heads"],
        region_feedforward_width=sizes["v_intermediate_size"],
        tangled_width=sizes["bi_hidden_size"],
        tangled_heads=sizes["bi_num_attention_heads"],
        action_classes=sizes["a_target_size"],
        region_feature_width=sizes["v_feature_size"],
        region_classes=sizes["v_target_size"],
    )
    keys = text_encoder_keys("text_encoder.", "bert.", config.text_layers)
    keys |= {f"word_head.{kind}": (f"cls.predictions.decoder_{kind}",) for kind in ("weight", "bias")}
    for stream, letter, layers in ("action", "a", config.action_layers), ("region", "v", config.region_layers):
        for ours, theirs in encoder_keys(f"{stream}_encoder.encoder", "bert.encoder", layers).items():
            keys[ours] = tuple(name.replace(".layer.", f".{letter}_layer.") for name in theirs)
        keys |= module_keys(f"{stream}_encoder.norm", f"bert.{letter}_embeddings.LayerNorm")
    for number in range(config.tangled_blocks):
        keys |= block_keys(f"tangled_blocks.{number}", f"bert.encoder.c_layer.{number}")
    for ours, theirs in ("word", "predictions"), ("action", "actionPredictions"), ("object", "imagePredictions"):
        keys |= module_keys(f"{ours}_head.dense", f"cls.{theirs}.transform.dense")
        keys |= module_keys(f"{ours}_head.norm", f"cls.{theirs}.transform.LayerNorm")
    for ours, theirs in {
        "action_encoder.projection": "bert.a_embeddings.action_embeddings",
        "region_encoder.projection": "bert.v_embeddings.image_embeddings",
        "region_encoder.box": "bert.v_embeddings.image_location_embeddings",
        "action_head.output": "cls.actionPredictions.decoder",
        "object_head.output": "cls.imagePredictions.decoder",
        "match_head.classifier": "cls.seq_relationship",
        **{f"match_head.poolers.{n}": f"bert.{letter}_pooler.dense" for n, letter in enumerate("tav")},
    }.items():
        keys |= module_keys(ours, theirs)
    network = ActBERT(config, sizes["vocab_size"], sizes["a_feature_size"])
    network.load_state_dict(translate(load_file(folder / "weights.safetensors"), keys))
    return network.eval()


class Case:
    """The reference's weights in our network, and its inputs as a batch of the paper recipe."""

    def __init__(self, folder):
        self.tensors, self.network = load_file(folder / "case.safetensors"), network_from(folder)
        self.real = {stream: self[f"in.{stream}_mask"].bool() for stream in STREAMS}
        collator = ActBERTCollator(pipeline.load_recipe("actbert/paper").data, None, None, OBJECTIVES)
        # Their mismatched pairs have their texts already.
        batch = collator.collate([[self.sample(n) for n in range(6)]])
        self.batch = replace(batch, matches=Targets.for_samples(self["in.match_labels"].numpy(), 1))

    def __getitem__(self, name):
        return self.tensors[name]

    def sample(self, n):
        def of(stream, name):
            """Without the padding, and without the global region, which the collator adds."""
            real = self.real[stream][n, 1:] if stream == "region" else self.real[stream][n]
            return self[f"in.{name}"][n, -len(real) :][real].numpy()

        return Sample(
            key=f"v{n}",
            ids=of("text", "ids"),
            masked_ids=of("text", "ids_masked"),
            selected_words=of("text", "mlm_labels") >= 0,
            video=of("action", "actions"),
            action_labels=of("action", "action_labels"),
            selected_actions=of("action", "action_labels") >= 0,
            hidden_actions=~of("action", "actions_masked").any(1),
            regions=Regions(of("region", "regions"), of("region", "boxes"), of("region", "region_classes")),
            selected_regions=of("region", "region_selected") > 0,
            hidden_regions=~of("region", "regions_masked").any(1),
            mismatch=None,
        )

    def matches(self, ours, name, stream=None):
        torch.testing.assert_close(ours, self[name][self.real[stream]] if stream else self[name], rtol=0, atol=1e-4)

    def all_matches(self, batch, variant):
        network = self.network
        heads = network.word_head, network.action_head, network.object_head, network.match_head
        logits, blocks = list(map(watch, heads)), list(map(watch, network.tangled_blocks))
        losses = network(batch, OBJECTIVES).by_group
        for number, outputs in enumerate(blocks):
            for states, stream, name in zip(outputs[0], STREAMS, ("text", "actions", "regions"), strict=True):
                self.matches(states, f"out.{variant}.tangled{number}.{name}", stream)
        for states, stream in zip(network.encode(batch), STREAMS, strict=True):
            self.matches(states, f"out.{variant}.{stream}_states", stream)
        for objective, outputs in zip(OBJECTIVES, logits, strict=True):
            self.matches(outputs[0], f"out.{variant}.{objective}_logits")
        for ours, theirs in {"mlm": "mlm_selected", "mam": "mam_selected", "mom": "mom", "match": "match"}.items():
            self.matches(losses[ours][0], f"loss.{variant}.{theirs}")


@pytest.fixture
def case(shared):
    return Case(shared / "reference" / "actbert")


def attention(query, key_value, heads):
    query, key, value = (side.unflatten(1, (heads, -1)).transpose(0, 1) for side in (query, *key_value.chunk(2, 1)))
    return ((query @ key.mT / math.sqrt(query.shape[2])).softmax(2) @ value).transpose(0, 1).flatten(1)


def stretched_and_added(text, actions, regions, from_words, from_regions):
    """PaddleVideo's keys and values for each stream."""

    def plus(own, cues):
        return own + cues[torch.arange(len(own)) * len(cues) // len(own)]

    return plus(text, from_regions), actions, plus(regions, from_words)


def appended(text, actions, regions, from_words, from_regions):
    return torch.cat([text, from_regions]), torch.cat([actions, from_words]), torch.cat([regions, from_words])


def written_out(block, with_cues, text, actions, regions, tangle):
    """A tangled block, one pair at a time."""
    parts, heads, pairs = (block.text, block.actions, block.regions), block.config.tangled_heads, []
    lengths = [stream.own.queries.lengths.tolist() for stream in tangle.streams]
    for states in zip(*map(torch.split, (text, actions, regions), lengths), strict=True):
        queries = [part.query(own) for part, own in zip(parts, states, strict=True)]
        keys = [part.key_value(own) for part, own in zip(parts, states, strict=True)]
        from_words = block.word_cues(attention(queries[1], keys[0], heads))
        from_regions = block.region_cues(attention(queries[1], keys[2], heads))
        sides = zip(parts, states, queries, with_cues(*keys, from_words, from_regions), strict=True)
        pairs.append([p.feedforward(p.norm(x + p.output(attention(q, k, heads)))) for p, x, q, k in sides])
    return tuple(map(torch.cat, zip(*pairs, strict=True)))


def write_out_blocks(network, with_cues):
    for block in network.tangled_blocks:
        block.forward = partial(written_out, block, with_cues)


def test_the_inputs_and_the_first_cues_match_the_authors_code(case):
    network, block, cues = case.network, case.network.tangled_blocks[0], []
    case.matches(case.batch.regions.features, "in.regions_masked", "region")
    case.matches(case.batch.regions.boxes, "in.boxes", "region")
    embeddings = network.text_encoder.placement, network.action_encoder.norm, network.region_encoder.norm
    embedded = list(map(watch, embeddings))
    for cue_map in (block.word_cues, block.region_cues):
        cue_map.register_forward_pre_hook(lambda _, inputs: cues.append(inputs[0]))
    network.encode(case.batch)
    for (tokens,), stream in zip(embedded, STREAMS, strict=True):
        case.matches(tokens, f"out.{stream}_tokens", stream)
    case.matches(network.read_text(case.batch.ids, case.batch.text), "out.text_before", "text")
    case.matches(cues[0], "out.tangled0.c_w", "action")
    case.matches(cues[1], "out.tangled0.c_r", "action")


def test_without_the_cues_states_and_losses_match_the_authors_code(case):
    streams = [replace(s, key_rows=torch.arange(len(s.rows)), tangled=s.own) for s in case.batch.tangle.streams]
    case.all_matches(replace(case.batch, tangle=Tangle(*streams)), "no_cues")


def test_with_the_cues_added_states_and_losses_match_the_authors_code(case):
    write_out_blocks(case.network, stretched_and_added)
    case.all_matches(case.batch, "alone")


def test_our_blocks_are_the_same_formula_with_the_cues_appended(case):
    def results():
        return case.network.encode(case.batch), case.network(case.batch, OBJECTIVES).by_group

    ours = results()
    write_out_blocks(case.network, appended)
    torch.testing.assert_close(ours, results(), rtol=0, atol=1e-4)
    assert (ours[0].text - case["out.no_cues.text_states"][case.real["text"]]).abs().max() > 0.1
