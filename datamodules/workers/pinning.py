"""A batch's tensors in one block of pinned memory, which goes to the device in one copy."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 256
"""As of CUDA's own allocations."""
_MARK = "is_batch_block"


def in_one_block(tensors: Sequence[Tensor], pinned: bool = True) -> list[Tensor]:
    """Copies of contiguous tensors."""
    starts = [0, *itertools.accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]
    block = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=pinned)
    setattr(block.untyped_storage(), _MARK, True)
    typed = {dtype: block.view(dtype) for dtype in {tensor.dtype for tensor in tensors}}
    return [
        typed[tensor.dtype].as_strided(tensor.shape, tensor.stride(), start // tensor.itemsize).copy_(tensor)
        for tensor, start in zip(tensors, starts, strict=False)
    ]


class Upload:
    """Sends tensors to a device without waiting. The first one of a block takes the whole block along."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        block = tensor.untyped_storage() if tensor.layout is torch.strided else None
        if block is None or not (hasattr(block, _MARK) and tensor.is_contiguous()):
            return tensor.to(self._device, non_blocking=True)
        if (sent := self._blocks.get(block)) is None:
            whole = torch.empty(0, dtype=torch.uint8).set_(block)
            sent = self._blocks[block] = whole.to(self._device, non_blocking=True, copy=True).untyped_storage()
        # A storage of its own. Views would share a version counter, and compiled layers be specialised to their base.
        start = tensor.data_ptr() - block.data_ptr()
        own = sent[start : start + tensor.nbytes]
        return torch.empty(0, dtype=tensor.dtype, device=self._device).set_(own, 0, tensor.shape, tensor.stride())
