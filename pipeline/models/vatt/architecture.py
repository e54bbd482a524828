"""What VATT is made of, and what it needs of a recipe and its shards."""

import logging
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.config.schema import Recipe
from pipeline.config.sections import VideoConfig
from pipeline.models.common.architecture import Architecture
from pipeline.models.vatt import authors
from pipeline.models.vatt.batch import VATTCollator
from pipeline.models.vatt.config import VATTConfig, VATTData
from pipeline.models.vatt.downstream import VATTDownstream, VATTSoundDownstream
from pipeline.models.vatt.network import VATT
from pipeline.models.vatt.vocabulary import counted_without_punctuation, read_vocabulary
from pipeline.models.vatt.word_vectors import fill_word_table
from pipeline.tokenizer import TextTokenizer

log = logging.getLogger("vidlang")


class VATTArchitecture(Architecture):
    network_class = VATT
    config_class = VATTConfig
    data_class = VATTData
    collator_class = VATTCollator
    downstream_class = VATTDownstream
    sound_downstream_class = VATTSoundDownstream
    objectives = ("audio_nce", "mil_nce")
    contrastive = ("audio_nce", "mil_nce")
    reads_pixels = True
    read_checkpoint = staticmethod(authors.read_checkpoint)
    convert_checkpoint = staticmethod(authors.convert)

    @staticmethod
    def imported_tokenizer(name: str | None, checkpoint: Path, vocabulary_size: int) -> TextTokenizer | None:
        path = Path(name) if name else checkpoint.with_name(authors.VOCABULARY_NAME)
        if path.is_file() or (name and path.suffix == ".txt"):
            return read_vocabulary(path, vocabulary_size)
        return Architecture.imported_tokenizer(name, checkpoint, vocabulary_size)

    @staticmethod
    def counted_tokenizer(model: VATTConfig, texts: list[str]) -> TextTokenizer:
        count = counted_without_punctuation if model.delete_punctuation else TextTokenizer.counted
        return count(texts, model.counted_words)

    @staticmethod
    def initialise_words(network: VATT, tokenizer: TextTokenizer) -> None:
        if path := network.config.word_vectors:
            fill_word_table(network.words.weight, tokenizer, Path(path).expanduser())

    @staticmethod
    def check_shards(recipe: Recipe, shards: ShardSet) -> None:
        lacking = {}
        if not any(folder.video and folder.video.with_audio for folder in shards.folders.values()):
            lacking["audio_nce"] = "sound"
        if not any(entry.captions for _, entry in shards.shards):
            lacking["mil_nce"] = "captions"
        stages = {name: recipe.stages[name].weights for name in recipe.stage_steps()}
        for name, objectives in stages.items():
            if objectives.keys() <= lacking.keys():
                needs = " or ".join(lacking[objective] for objective in objectives)
                others = [objective for objective in VATTArchitecture.objectives if objective not in lacking]
                instead = f", or add --stages.{name}.objectives.{others[0]} 1" if others else ""
                raise UserError(
                    f"stage {name} trains only {' and '.join(objectives)}, and {shards.location} has no {needs}; "
                    f"run `vidlang prepare` on videos with {needs}{instead}"
                )
        for objective, needs in lacking.items():
            if any(objective in objectives for objectives in stages.values()):
                log.warning(f"{shards.location} has no {needs}, so {objective} will be zero and teach nothing")

    @staticmethod
    def check_lengths(model: VATTConfig, data: VATTData, video: VideoConfig) -> None:
        for key, patch_key in (("window", "patch_frames"), ("size", "patch_size")):
            size, patch = getattr(video, key), getattr(model, patch_key)
            if size % patch:
                raise UserError(
                    f"video.{key} {size} is not a multiple of model.{patch_key} {patch}; "
                    f"use --video.{key} {size + -size % patch}"
                )
        if (samples := round(data.sample_rate / video.rate)) < model.patch_samples:
            raise UserError(
                f"a clip has {samples} audio samples, fewer than model.patch_samples {model.patch_samples}; "
                "raise data.sample_rate or lower video.rate"
            )
        if model.agnostic and data.max_tokens - 2 > model.text_positions:
            raise UserError(
                f"data.max_tokens {data.max_tokens} allows more words than model.text_positions; "
                f"raise that, or use --data.max_tokens {model.text_positions + 2}"
            )
