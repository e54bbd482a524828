"""Action labels: the verbs of a caption, found with a lexicon and a look at the words on either side."""

from __future__ import annotations

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Caption
from datamodules.formats.common.files import open_text
from datamodules.shards.format.manifest import Extractor
from pipeline.streams import english

_WORD = r"[^\W\d_]+(?:['-][^\W\d_]+)*"
_TOKEN = re.compile(rf"{_WORD}|\d+|[.,;:!?]")


class Lexicon:
    """`verbs` gives each base form its irregular forms, if any. Regular ones follow the rules of English."""

    def __init__(self, verbs: Mapping[str, Sequence[str]]) -> None:
        # A form that is a verb itself, such as "lay", stands for that verb.
        self._base_of = {form: base for base, given in verbs.items() for form in (*_regular_forms(base), *given)}
        self._base_of |= {base: base for base in verbs}
        digest = hashlib.sha256(repr(sorted(self._base_of.items())).encode()).hexdigest()[:16]
        self.extractor = Extractor("verbs", f"sha256:{digest}", 0, size=0, window=0, kind="actions", classes=len(verbs))

    @staticmethod
    @cache
    def english() -> Lexicon:
        irregular = {base: forms for base, *forms in map(str.split, english.IRREGULAR_VERBS.split(","))}
        return Lexicon({**dict.fromkeys([*english.VERBS.split(), *english.NOUN_LIKE_VERBS.split()], ()), **irregular})

    @staticmethod
    def read(path: Path) -> Lexicon:
        """A file with a verb on each line, followed by any irregular forms. `#` starts a comment."""
        verbs: dict[str, list[str]] = {}
        with open_text(path) as file:
            for number, line in enumerate(file, 1):
                words = _normal(line.partition("#")[0]).replace(",", " ").split()
                if odd := [word for word in words if not re.fullmatch(_WORD, word)]:
                    raise UserError(f"{path}, line {number}: {odd[0]!r} is not a word; write one verb on each line")
                if particles := [word for word in words[1:] if word in english.AFTER_VERBS | english.PREPOSITIONS]:
                    raise UserError(
                        f"{path}, line {number}: {particles[0]!r} is no form of {words[0]!r}; write the verb alone"
                    )
                if words:
                    verbs.setdefault(words[0], []).extend(words[1:])
        if not verbs:
            raise UserError(f"{path} lists no verbs; write one on each line")
        return Lexicon(verbs)

    def actions(self, captions: Iterable[Caption]) -> list[Caption]:
        """The distinct verbs of each span, timed as it is. Those that its captions use most come first."""
        spans: defaultdict[tuple[float | None, float | None], Counter[str]] = defaultdict(Counter)
        for caption in captions:
            spans[caption.start, caption.end].update(self.verbs_in(caption.text))
        return [Caption(verb, *span) for span, counts in spans.items() for verb, _ in counts.most_common()]

    def verbs_in(self, text: str) -> list[str]:
        """Base forms, in the order of the text."""
        words = [".", *_TOKEN.findall(_normal(text)), "."]
        verbs = []
        follows_verb = False
        for before, word, after in zip(words, words[1:], words[2:], strict=False):
            base = self._base_of.get(word)
            follows_verb = base is not None and _is_verb(before, word, after, base, follows_verb)
            if base is not None and follows_verb:
                verbs.append(base)
        return verbs


def _is_verb(before: str, word: str, after: str, base: str, follows_verb: bool) -> bool:
    ongoing = word != base and word.endswith("ing")
    if before in english.DETERMINERS or before.isdigit() or f"{word} {after}" in english.NOT_ACTIONS:
        return False  # "a cut", "the chopped onion", "baking soda"
    if before in english.PREPOSITIONS:
        return ongoing  # "by stirring", but "into slices"
    if before in english.BEFORE_VERBS:
        return True  # "we water", "to slice"
    if follows_verb and not ongoing:
        return after in english.OBJECTS  # "add chopped onions", but "help cut it"
    if after == "of" and not ongoing:
        return False  # "thin slices of"
    if word in english.AMBIGUOUS_FORMS or (base in _NOUN_LIKE and word in (base, f"{base}s", f"{base}es")):
        commands = before in english.CLAUSE_OPENERS and (after in english.AFTER_VERBS or after.endswith("ly"))
        return commands or after in english.OBJECTS  # "season generously", "oil the pan"
    return True


_NOUN_LIKE = frozenset(english.NOUN_LIKE_VERBS.split())


def _normal(text: str) -> str:
    return text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _regular_forms(base: str) -> list[str]:
    if re.search(r"[^aeiou]y$", base):
        return [f"{base[:-1]}ies", f"{base[:-1]}ied", f"{base}ing"]
    if base.endswith("ie"):
        return [f"{base}s", f"{base}d", f"{base[:-2]}ying"]
    if base.endswith("e"):
        return [f"{base}s", f"{base}d", f"{base}ing" if base.endswith(("ee", "oe", "ye")) else f"{base[:-1]}ing"]
    stems = [base]
    if re.search(r"(qu|[^aeiou])[aeiou][^aeiouwxy]$", base):
        # One syllable always doubles ("tapped"; "taped" is another verb). With more, stress and dialect decide.
        doubled = base + base[-1]
        stems = [doubled] if len(re.findall(r"[aeiouy]+", base)) == 1 else [base, doubled]
    third = f"{base}es" if base.endswith(("s", "x", "z", "ch", "sh", "o")) else f"{base}s"
    return [third, *(stem + ending for stem in stems for ending in ("ed", "ing"))]
