"""VICTOR downstream: the query network and its decoder. The key network and the queues stay as they were."""

from typing import Any

from torch import nn

from pipeline.models.common.downstream import Downstream, Use


class VICTORDownstream(Downstream):
    text_part = "encoder.bert"

    def parts(self, network: Any, use: Use) -> list[nn.Module]:
        return network.encoder_parts()
