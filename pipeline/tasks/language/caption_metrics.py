"""BLEU, METEOR, ROUGE-L and CIDEr from pycocoevalcap, as fractions. Its tokeniser and METEOR need Java."""

import math
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import regex

from datamodules.core.errors import UserError

_CIDER_SIGMA = 6.0
_ORDERS = range(1, 5)
# Unlike `re`, this module counts a vowel sign as part of its word.
_WORD = regex.compile(r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\w+(?:[-./]\w+)*")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*")
_THEIR_PUNCTUATION = regex.compile(r"(?=\p{P})[\u3000-\u30ff\uff00-\uffef]")


def has_java() -> bool:
    return shutil.which("java") is not None


def is_unspaced(texts: Sequence[str]) -> bool:
    """Whether most are in a script without spaces, which the PTB tokeniser and METEOR know nothing of."""
    return 2 * sum(bool(_UNSPACED.search(text)) for text in texts) > len(texts)


def tokenised(texts: Sequence[str], java: bool) -> list[str]:
    """Lower case and without punctuation: by the PTB tokeniser, or else by a pattern that differs on rare forms.

    In a script without spaces, each character is a word.
    """
    texts = [_UNSPACED.sub(r" \g<0> ", _THEIR_PUNCTUATION.sub(" ", text)) for text in texts]
    if not java:
        return [" ".join(_WORD.findall(text.lower())) for text in texts]
    from pycocoevalcap.tokenizer import ptbtokenizer

    # Its own wrapper writes into the package's folder, which is often read-only.
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    lines = "".join(" ".join(text.split()) + "\n" for text in texts)
    done = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", check=False)
    if done.returncode or len(split := done.stdout.split("\n")[:-1]) != len(texts):
        raise UserError(f"Java could not tokenise the captions ({done.stderr.strip()[:200]}); install a Java runtime")
    return [
        " ".join(word for word in line.split(" ") if word and word not in ptbtokenizer.PUNCTUATIONS) for line in split
    ]


def caption_scores(captions: Sequence[str], references: Sequence[Sequence[str]], meteor: bool) -> dict[str, float]:
    """From tokenised texts."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.meteor.meteor import Meteor
    from pycocoevalcap.rouge.rouge import Rouge

    both = dict(enumerate(map(list, references))), {number: [caption] for number, caption in enumerate(captions)}
    scores = dict(zip((f"BLEU-{n}" for n in _ORDERS), Bleu(4).compute_score(*both, verbose=0)[0], strict=True))
    if meteor:
        # It separates its fields by bars.
        barless = ({n: [text.replace("|", " ") for text in texts] for n, texts in side.items()} for side in both)
        scores["METEOR"] = Meteor().compute_score(*barless)[0]
    scores |= {"ROUGE-L": Rouge().compute_score(*both)[0], "CIDEr": Cider().compute_score(*both)[0]}
    return {name: float(value) for name, value in scores.items()}


def best_constant(references: Sequence[Sequence[str]]) -> str:
    """The reference that scores the highest CIDEr if it is given for every clip.

    CIDEr-D is a sum over a caption's n-grams, given the lengths. So one table of what each n-gram earns, from
    references of each length, scores every candidate without comparing it with each clip.
    """
    grams = {text: _grams(text) for texts in references for text in texts}
    clips_with = Counter(gram for texts in references for gram in {gram for text in texts for gram in grams[text]})
    rarity = {gram: math.log(len(references) / count) for gram, count in clips_with.items()}

    def unit(text: str) -> dict[tuple[str, ...], float]:
        """Each n-gram's rarity over the norm of the text's n-grams of that order."""
        squares = [0.0] * 5
        for gram, count in grams[text].items():
            squares[len(gram)] += (count * rarity[gram]) ** 2
        return {gram: rarity[gram] / math.sqrt(squares[len(gram)] or 1) for gram in grams[text]}

    def length(text: str) -> int:
        return max(0, len(text.split()) - 1)  # pycocoevalcap counts bigrams.

    units = {text: unit(text) for text in grams}
    earnings: dict[tuple[tuple[str, ...], int], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for texts in references:
        for text in texts:
            size = length(text)
            for gram, count in grams[text].items():
                for repeat in range(count):  # A caption earns for an n-gram as often as the reference has it.
                    earnings[gram, repeat][size] += units[text][gram] * count / len(texts)
    likeness = np.exp(-(np.arange(1 + max(map(length, grams))) ** 2) / (2 * _CIDER_SIGMA**2)).tolist()
    earned: dict[tuple[tuple[str, ...], int, int], float] = {}

    def score(text: str) -> float:
        size, total = length(text), 0.0
        for gram, count in grams[text].items():
            for repeat in range(count):
                if (key := (gram, repeat, size)) not in earned:
                    earned[key] = sum(
                        value * likeness[abs(size - other)] for other, value in earnings[gram, repeat].items()
                    )
                total += units[text][gram] * earned[key]
        return total

    return max(grams, key=score)


def _grams(text: str) -> Counter[tuple[str, ...]]:
    words = text.split()
    return Counter(tuple(words[first : first + n]) for n in _ORDERS for first in range(len(words) - n + 1))
