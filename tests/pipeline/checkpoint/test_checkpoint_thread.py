"""On the CUDA lane: the checkpoint thread leaves the GPUs alone."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from pipeline.checkpoint.retention import Keeper
from pipeline.checkpoint.store import CheckpointStore, Claim
from pipeline.checkpoint.writer import CheckpointWriter
from pipeline.config.sections import CheckpointConfig
from pipeline.distributed.cluster import Cluster
from tests import cuda_lane

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))]

FIELDS = {
    "loop": {"stage_steps": {}, "step": 1, "bad_steps": 0},
    "validation": {},
    "run": {"id": "run", "recipe": {"checkpoint": {"keep_every": None}}},
}


def save(location, capturing):
    cluster, store = Cluster.join("cuda", 60, always_group=True), CheckpointStore(location)
    whole = torch.ones(6, 4, device=cluster.device)
    sharded = distribute_tensor(whole, init_device_mesh("cuda", (cluster.world_size,)), [Shard(0)], src_data_rank=None)
    snapshot = {f"weights/whole{cluster.rank}": whole.cpu(), "weights/sharded": sharded.to("cpu", copy=True)}
    writer = CheckpointWriter(store, Keeper(store, CheckpointConfig(), Claim("run", "folder")), cluster, Mock())
    with torch.cuda.graph(torch.cuda.CUDAGraph()) if capturing else nullcontext():
        whole.add_(1)
        before = cuda_lane.counts()
        writer.save(1, snapshot.copy, FIELDS, "{}")
        writer.wait()
        used = cuda_lane.counts() - before
    work = used.launches + used.captured + used.waits + used.event_waits
    return {"contexts": used.contexts, "work": work, "saved": store.steps()}


@pytest.mark.parametrize(
    ("scheme", "capturing"), [("", False), ("local://", False), ("", True)], ids=["disk", "url", "during a capture"]
)
def test_a_save_touches_no_other_gpu_and_waits_for_none(tmp_path, scheme, capturing):
    (outcome,) = cuda_lane.attempt(partial(save, f"{scheme}{tmp_path}", capturing), ranks=2)
    assert outcome.values == [{"contexts": {rank}, "work": 0, "saved": [1]} for rank in range(2)]
