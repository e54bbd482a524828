"""Beam search over a batch of clips. No clip's caption depends on the others."""

from dataclasses import dataclass

import torch

from pipeline.tasks.language.writers import Decoding
from pipeline.tokenizer import TextTokenizer


@dataclass(frozen=True)
class BeamSearch:
    tokenizer: TextTokenizer
    beams: int
    most_words: int
    length_penalty: float
    """The best caption has the highest log-probability over its length to this power."""

    def run(self, decoding: Decoding, clips: int, device: torch.device) -> list[list[int]]:
        """The words of each clip's best caption. A finished caption keeps its beam until better ones push it out."""
        text, beams = self.tokenizer, self.beams
        written = torch.full((clips * beams, 1), text.cls_id, device=device)
        totals = torch.full((clips, beams), -torch.inf, device=device)
        totals[:, 0] = 0
        finished = torch.zeros(clips * beams, dtype=torch.bool, device=device)
        only_the_end = torch.full((text.size,), -torch.inf, device=device)
        only_the_end[text.sep_id] = 0
        unwritable = torch.tensor(sorted(text.special_ids - {text.sep_id}), device=device)
        for position in range(self.most_words):
            # A word table may go on past the tokeniser's words.
            odds = decoding.step(written[:, -1], position).float().log_softmax(1)[:, : text.size]
            odds[:, unwritable] = -torch.inf
            if not position:
                odds[:, text.sep_id] = -torch.inf
            odds = torch.where(finished[:, None], only_the_end, odds)
            totals, places = (totals.view(-1, 1) + odds).view(clips, -1).topk(beams)
            parents = (places // text.size + beams * torch.arange(clips, device=device)[:, None]).flatten()
            written = torch.cat([written[parents], (places % text.size).view(-1, 1)], 1)
            finished = written[:, -1] == text.sep_id
            if finished.all():
                break
            for cache in decoding.caches:
                cache.follow(parents)
        words = written[:, 1:].view(clips, beams, -1)
        lengths = (words != text.sep_id).sum(2) + finished.view(clips, beams)
        best = words[torch.arange(clips), (totals / lengths**self.length_penalty).argmax(1)]
        return [[word for word in caption if word != text.sep_id] for caption in best.tolist()]
