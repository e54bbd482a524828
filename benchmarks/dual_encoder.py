"""`python -m benchmarks.dual_encoder TRAIN TEST`: the plain retrieval model that a pre-trained one should beat.

A stock BERT and the mean of a clip's stored features each get a linear projection, and learn by a symmetric softmax.
"""

import argparse
import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from datamodules import ShardSet

_WIDTH, _BATCH, _TOKENS = 256, 128, 32


class DualEncoder(nn.Module):
    def __init__(self, text_weights: str, feature_width: int) -> None:
        super().__init__()
        self.tokenizer, self.bert = AutoTokenizer.from_pretrained(text_weights), AutoModel.from_pretrained(text_weights)
        self.text = nn.Linear(self.bert.config.hidden_size, _WIDTH)
        self.video = nn.Sequential(nn.LayerNorm(feature_width), nn.Dropout(0.1), nn.Linear(feature_width, _WIDTH))

    def forward(self, captions: list[str], features: Tensor) -> Tensor:
        """`(captions, clips)` cosines."""
        tokens = self.tokenizer(captions, padding=True, truncation=True, max_length=_TOKENS, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        texts = (self.bert(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
        return F.normalize(self.text(texts), dim=1) @ F.normalize(self.video(features), dim=1).T


def read(location: str) -> tuple[Tensor, list[list[str]]]:
    shards = ShardSet(location)
    stream = next(iter(shards.streams_of("features")))
    rows = [stored.features(stream) for stored in shards]
    means = np.stack([some.read(0, len(some)).astype(np.float32).mean(0) for some in rows])
    return torch.from_numpy(means), [[caption.text for caption in stored.captions] for stored in shards]


def trained(options: argparse.Namespace, seed: int) -> DualEncoder:
    torch.manual_seed(seed)
    (features, captions), rng, steps = read(options.train), np.random.default_rng(seed), options.records // _BATCH
    model = DualEncoder(options.text_weights, features.shape[1]).train()
    adam = torch.optim.AdamW(model.parameters(), options.learning_rate, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda n: min(10 * (n + 1) / steps, (1 - n / steps) / 0.9))
    for _ in range(steps):
        chosen = rng.choice(len(features), _BATCH, replace=False)
        logits = model([captions[n][rng.integers(len(captions[n]))] for n in chosen], features[chosen])
        logits, labels = logits / options.temperature, torch.arange(_BATCH)
        (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()
    return model.eval()


@torch.no_grad()
def recalls(model: DualEncoder, location: str) -> dict[str, float]:
    features, captions = read(location)
    scores = torch.cat([model(own, features) for own in captions])
    own_clip = torch.repeat_interleave(torch.tensor([len(own) for own in captions]))
    ranks = (scores >= scores.gather(1, own_clip[:, None])).sum(1).float()
    return {f"R@{k}": 100 * (ranks <= k).float().mean().item() for k in (1, 5, 10)} | {"MedR": ranks.median().item()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dual_encoder", description=__doc__)
    parser.add_argument("train", help="feature shards")
    parser.add_argument("scored", nargs="+", help="feature shards. Each gets a JSON line for each seed")
    parser.add_argument("--text_weights", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--records", type=int, default=64_000)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    parser.add_argument("--temperature", type=float, default=0.15)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for seed in range(options.seeds):
        model = trained(options, seed)
        for location in options.scored:
            print(json.dumps({"shards": location, "seed": seed, **recalls(model, location)}), flush=True)


if __name__ == "__main__":
    main()
