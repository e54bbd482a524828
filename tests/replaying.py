"""CUDA graphs' rules on a CPU, where values are real.

A recording holds the operators that ran, with the very tensors and numbers that they were given. A replay runs those
again and nothing else: no Python, no autograd, and no tensor but the recorded ones. As on a GPU, recording itself
leaves no result, and here the outputs are NaN until the first replay.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.distributed import gradients
from pipeline.layers.runtime import graphs


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value"
        kwargs, schema = kwargs or {}, operator._schema
        written = tree_leaves(args[0]) if schema.is_mutable else []
        if any(tensor.data_ptr() not in self.made for tensor in written) and "_foreach" in schema.name:
            results = None  # The sums of gradients, which only a replay may change.
        else:
            results = operator(*args, **kwargs)
        if not operator.is_view:
            fresh = [] if schema.is_mutable else tree_leaves(results)
            self.made.update(tensor.data_ptr() for tensor in fresh if tensor is not None)
            self.calls.append((operator, args, kwargs, fresh))
        return results

    def replay(self):
        Recorder.replays += 1
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.calls:
                for output, result in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=False):
                    if output is not None:
                        output.copy_(result)


class Recorder:
    captures = replays = 0

    def __init__(self, device):
        pass

    @staticmethod
    def serves(device):
        return True

    def preparing(self):
        return torch.random.fork_rng([])

    def record(self, function):
        Recorder.captures += 1
        with _Recording() as recording:
            results = function()
        for tensor in results:
            tensor.data.fill_(torch.nan)
        return recording.replay, results


@contextmanager
def replaying():
    """Inside this, DDP and one process take graphs by default, as they do on a GPU."""
    Recorder.captures = Recorder.replays = 0
    with (
        patch.object(graphs.Recorder, "serves", Recorder.serves),
        patch.object(graphs, "Recorder", Recorder),
        patch.object(gradients, "BUCKET_BYTES", 2**15),  # So that a tiny model has several, some ending within a layer.
    ):
        yield Recorder


class Replayed:
    """A case for `tests.ranks.launch`, run with graphs."""

    def __init__(self, case):
        self.case = case

    def __call__(self):
        with replaying() as recorder:
            self.case()
        assert recorder.replays > 0
