"""What `transcribe` and `curate` are asked for. It imports no torch, so the command line can check it at once."""

import math
from dataclasses import dataclass

from datamodules.core.errors import UserError

DEFAULT_WHISPER = "openai/whisper-large-v3-turbo"
DEFAULT_SCORER = "google/siglip2-base-patch16-224"
NO_SCORER = "none"
MOST_SHIFT_SECONDS = 120


@dataclass(frozen=True)
class Criteria:
    """What decides which videos and captions a curated view keeps."""

    scorer: str = DEFAULT_SCORER
    min_score: float | None = None
    max_shift: int = 10
    keep_duplicates: bool = False
    categories: tuple[str, ...] = ()
    queries: tuple[str, ...] = ()
    keep_share: float | None = None

    def __post_init__(self) -> None:
        if self.min_score is not None and math.isnan(self.min_score):
            raise UserError("--min_score is not a number; give one, or leave it out")
        if not 0 <= self.max_shift <= MOST_SHIFT_SECONDS:
            raise UserError(f"--max_shift is {self.max_shift}; give 0 to {MOST_SHIFT_SECONDS} seconds")
        if not all(text.strip() for text in (*self.categories, *self.queries)):
            raise UserError("--category or --query is empty; give it a word")
        if self.scorer == NO_SCORER and (self.queries or self.min_score is not None):
            raise UserError(f"--query and --min_score need scores; leave out --scorer {NO_SCORER}")
        if bool(self.queries) != (self.keep_share is not None):
            raise UserError("--query and --keep_share go together, as in --query cooking --keep_share 0.25")
        if self.keep_share is not None and not 0 < self.keep_share <= 1:
            raise UserError(f"--keep_share is {self.keep_share}; give a share above 0 and at most 1, such as 0.25")
