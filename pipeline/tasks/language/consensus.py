"""Consensus decoding (minimum Bayes risk): sample many captions of a clip, and keep the one most like the others.

That one has the phrases that most describers would use, which the likeliest whole caption often lacks.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pipeline.tasks.language.writers import Decoding
from pipeline.tokenizer import TextTokenizer

_LIKELIEST_WORDS = 32
_LONGEST_PHRASE = 4
_LEADERS = 8

Bonus = Callable[[int, list[list[int]]], np.ndarray]
"""From a clip's place in the batch and some of its captions, what to add to the agreement of each."""


@dataclass(frozen=True)
class Consensus:
    tokenizer: TextTokenizer
    samples: int
    most_words: int
    temperature: float

    def run(self, decoding: Decoding, clips: int, device: torch.device, bonus: Bonus | None = None) -> list[list[int]]:
        sampled = self.sample(decoding, clips, device)
        return [most_typical(captions, bonus and partial(bonus, clip)) for clip, captions in enumerate(sampled)]

    def sample(self, decoding: Decoding, clips: int, device: torch.device) -> list[list[list[int]]]:
        """The words of each clip's captions. All clips get the same random numbers, so none depends on its batch."""
        text, draws = self.tokenizer, self._draws().repeat(1, clips).to(device)
        written = torch.full((clips * self.samples, 1), text.cls_id, device=device)
        unwritable = torch.tensor(sorted(text.special_ids - {text.sep_id}), device=device)
        for position in range(self.most_words):
            logits = decoding.step(written[:, -1], position).float()[:, : text.size]
            logits[:, unwritable] = -torch.inf
            if not position:
                logits[:, text.sep_id] = -torch.inf
            logits, words = logits.topk(min(_LIKELIEST_WORDS, text.size))
            shares = (logits / self.temperature).softmax(1).cumsum(1)
            drawn = words.gather(1, (shares < draws[position, :, None] * shares[:, -1:]).sum(1, keepdim=True))
            written = torch.cat([written, drawn.masked_fill(written[:, -1:] == text.sep_id, text.sep_id)], 1)
            if (written[:, -1] == text.sep_id).all():
                break
        by_clip = written[:, 1:].view(clips, self.samples, -1).tolist()
        return [[[word for word in caption if word != text.sep_id] for caption in some] for some in by_clip]

    def _draws(self) -> torch.Tensor:
        """`(positions, samples)`, spread evenly over (0, 1) at each position, which lowers the variance."""
        rng = np.random.default_rng(0)
        strata = rng.permuted(np.tile(np.arange(self.samples), (self.most_words, 1)), axis=1)
        return torch.from_numpy((strata + rng.random(strata.shape)) / self.samples).float()


def most_typical(
    captions: Sequence[list[int]], bonus: Callable[[list[list[int]]], np.ndarray] | None = None
) -> list[int]:
    """The one whose phrases of 1 to 4 tokens have the highest mean cosine with those of the others.

    The few that lead also get their `bonus`, which is costly.
    """
    agreement = np.zeros(len(captions))
    for length in range(1, _LONGEST_PHRASE + 1):
        vectors, total = [_phrases(caption, length) for caption in captions], Counter[tuple[int, ...]]()
        for vector in vectors:
            total.update(vector)
        agreement += [sum(own * (total[phrase] - own) for phrase, own in vector.items()) for vector in vectors]
    if bonus is None:
        return captions[int(agreement.argmax())]
    distinct = {tuple(captions[number]): number for number in np.argsort(-agreement, kind="stable")}
    leaders = list(distinct.values())[:_LEADERS]
    mean = agreement[leaders] / (_LONGEST_PHRASE * max(1, len(captions) - 1))
    return captions[leaders[(mean + bonus([captions[number] for number in leaders])).argmax()]]


def _phrases(caption: list[int], length: int) -> dict[tuple[int, ...], float]:
    """Their counts, as a unit vector."""
    counts = Counter(tuple(caption[first : first + length]) for first in range(len(caption) - length + 1))
    norm = sum(count**2 for count in counts.values()) ** 0.5
    return {phrase: count / norm for phrase, count in counts.items()}
