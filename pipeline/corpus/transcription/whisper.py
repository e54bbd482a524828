"""Whisper, as `transformers` runs it: windows of speech to timed sentences."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.core.record import Caption
from pipeline.backbones.hub import load_whole, loading
from pipeline.core.devices import DTYPES, Precision
from pipeline.corpus.transcription.speech import SAMPLE_RATE, Window

_REMEDY = "give --model a Whisper model such as openai/whisper-small, or a folder that `save_pretrained` wrote"
_ATTENTION = "vidlang_decoding"
_MOST_TOKENS = 440
_MOST_COMPRESSION = 2.4
"""Whisper's own test for a text that repeats itself without end."""
_REMARK = re.compile(r"\[[^\]]*\]|\([^)]*\)|（[^）]*）|\*[^*]*\*")  # noqa: RUF001


class Whisper:
    def __init__(self, name: str, device: torch.device, precision: Precision, beams: int) -> None:
        with loading(name, "a Whisper model", _REMEDY) as transformers:
            if (kind := transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type) != "whisper":
                raise UserError(f"{name} is a {kind} model; {_REMEDY}")
            self._model = load_whole(transformers.WhisperForConditionalGeneration, name).to(device, DTYPES[precision])
            self._spectrogram = transformers.WhisperFeatureExtractor.from_pretrained(name)
            self._tokenizer = transformers.WhisperTokenizer.from_pretrained(name)
            if device.type == "cpu":
                transformers.AttentionInterface.register(_ATTENTION, _attend)
                transformers.AttentionMaskInterface.register(_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
                self._model.set_attn_implementation(_ATTENTION)
        self._name, self._beams, config = name, beams, self._model.generation_config
        if getattr(config, "no_timestamps_token_id", None) is None:
            raise UserError(f"the generation_config.json of {name} does not describe timestamps; {_REMEDY}")
        self._is_multilingual = getattr(config, "is_multilingual", False)
        tokens = config.lang_to_id if self._is_multilingual else {}
        self._languages = {number: token.strip("<|>") for token, number in tokens.items()}

    def code_of(self, language: str) -> str:
        """From a code or an English name, such as `zh`, `zh-CN` or `Chinese`."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        spelt, known = language.strip().lower(), sorted(self._languages.values()) or ["en"]
        if (code := TO_LANGUAGE_CODE.get(spelt, re.split("[-_]", spelt)[0])) not in known:
            raise UserError(f"{self._name} does not know the language {language!r}; use one of {', '.join(known)}")
        return code

    @torch.inference_mode()
    def language_of(self, window: Window) -> str:
        if not self._is_multilingual:
            return "en"
        return self._languages[int(self._model.detect_language(self._features([window])[0]))]

    @torch.inference_mode()
    def transcribe(self, windows: Sequence[Window], languages: Sequence[str]) -> list[tuple[list[Caption], list[str]]]:
        """For each window its sentences, and a reason for each that was dropped."""
        features, mask = self._features(windows)
        prompt = {"language": list(languages), "task": "transcribe"} if self._is_multilingual else {}
        written = self._model.generate(
            features,
            attention_mask=mask,
            return_timestamps=True,
            return_segments=True,
            num_beams=self._beams,
            do_sample=False,
            max_new_tokens=_MOST_TOKENS,
            **prompt,
        )
        return [self._sentences(*both) for both in zip(windows, written["segments"], strict=True)]

    def _features(self, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
        inputs = self._spectrogram(
            [window.samples for window in windows],
            sampling_rate=SAMPLE_RATE,
            return_attention_mask=True,
            return_tensors="pt",
        )
        device = self._model.device
        return inputs.input_features.to(device, self._model.dtype), inputs.attention_mask.to(device)

    def _sentences(self, window: Window, segments: list[dict[str, Any]]) -> tuple[list[Caption], list[str]]:
        decode = self._tokenizer.decode
        timed = [
            (decode(one["tokens"], skip_special_tokens=True), float(one["start"]), float(one["end"]))
            for one in segments
        ]
        return sentences_in(window, timed)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """For the one query of a decoding step, a CPU's fused bf16 kernel takes six times as long as two products."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if query.shape[2] > 1 or mask is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    scale = options.get("scaling") or query.shape[3] ** -0.5
    return (((query * scale) @ key.mT).softmax(3) @ value).transpose(1, 2), None


def sentences_in(window: Window, timed: Sequence[tuple[str, float, float]]) -> tuple[list[Caption], list[str]]:
    """Of what Whisper wrote for a window, the part that someone said, and a reason for each of the rest."""
    kept, dropped = list[Caption](), []
    for written, start, end in timed:
        text = " ".join(written.split())
        if not any(character.isalnum() for character in _REMARK.sub("", text)):
            continue  # Such as "[Music]".
        span, encoded = window.spoken_within(start, end), text.encode()
        if span is None or span[1] - span[0] < 0.01:
            fault = "is where nobody speaks"
        elif (
            len(encoded) > _MOST_COMPRESSION * len(zlib.compress(encoded)) or [c.text for c in kept[-2:]] == [text] * 2
        ):
            fault = "repeats itself"
        else:
            kept.append(Caption(text, round(span[0], 2), round(span[1], 2)))
            continue
        dropped.append(f"what Whisper wrote at {window.start + start:.1f} s {fault}: {text[:60]!r}")
    return kept, dropped
