"""A batch's way to the device. The lane reads small copies back, so their values are real."""

import gc

import pytest
import torch

from datamodules.workers.loading import map_tensors, pinned, tensors_of, to_device
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from tests import cuda_lane

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))]


def uploads():
    numbers = torch.arange(1, 601).view(2, 300)
    kinds = [(numbers % 7).to(dtype) for dtype in (torch.uint8, torch.bool, torch.half, torch.bfloat16, torch.double)]
    plain = {
        "mask": AttentionMask.causal(Packing.of([3, 1, 5])),
        "kinds": kinds,
        "rest": (numbers[1], torch.tensor(2.5)),
    }
    apart = {"empty": numbers[:0], "transposed": numbers.T}
    host = pinned(plain | apart)
    assert all(tensor.is_pinned() for tensor in tensors_of(host) if tensor.numel())
    host["later"] = host["kinds"][2][1, 5:]
    before = cuda_lane.counts()
    sent = to_device(host, torch.device("cuda", 0))
    spent = cuda_lane.counts() - before
    del host
    found, expected = tensors_of(map_tensors(sent, torch.Tensor.cpu)), [*tensors_of(plain | apart), kinds[2][1, 5:]]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert sent["mask"].queries is sent["mask"].keys
    assert all(one.is_cuda and one._base is None and not one.storage_offset() for one in tensors_of(sent))
    assert not any(one.data_ptr() % 256 for one in tensors_of([sent[name] for name in plain]))
    assert not tensors_of(pinned({"keys": ["a"]}))
    return spent


def test_a_pinned_batch_arrives_whole_in_one_copy_and_a_transposed_tensor_in_another():
    spent = cuda_lane.run(uploads)
    assert (spent.launches, spent.waits, spent.pageable_uploads) == (2, 0, 0)


def memory_left_behind():
    gc.disable()
    to_device(pinned([torch.ones(1000)]), torch.device("cuda", 0))
    return torch.cuda.memory_allocated()


def test_a_batch_leaves_the_device_without_waiting_for_the_garbage_collector():
    assert cuda_lane.run(memory_left_behind) == 0
