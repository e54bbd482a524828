"""VATT downstream: a head reads one encoder's state for each short clip, of video or of sound."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from pipeline.models.common.downstream import DualDownstream, Inputs, Members, Seen, Use
from pipeline.models.vatt.tokens import Tokens


class VATTDownstream(DualDownstream):
    @property
    def embedding_temperature(self) -> float:
        return self.model.temperature

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        return network.encode_clips(inputs.video)

    def width(self, network: Any, use: Use) -> int:
        return self.model.width if use == "frames" else super().width(network, use)

    def parts(self, network: Any, use: Use) -> list[nn.Module]:
        if use == "frames":
            return network.encoder_parts()
        return network.parts_trained_by(["mil_nce"])


class VATTSoundDownstream(DualDownstream):
    """Each row is the waveform of one short clip."""

    def lay_out(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members) -> Inputs:
        plain, length = super().lay_out(texts, seen, members), self.model.patch_samples
        count = plain.video.shape[1] // length
        patches = plain.video[:, : count * length].reshape(-1, length)
        tokens = Tokens.of(patches, [np.arange(count)] * len(plain.video), (count,))
        return Inputs(plain.video[:, :0], plain.frames, plain.pairs, tokens)

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        return network.audio_encoder.encode(inputs.side.values, inputs.side, network.shared_transformer)

    def width(self, network: Any, use: Use) -> int:
        return network.audio_encoder.width

    def parts(self, network: Any, use: Use) -> list[nn.Module]:
        return [part for part in (network.audio_encoder, network.shared_transformer) if part is not None]
