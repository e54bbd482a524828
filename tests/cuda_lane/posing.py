"""One process as rank 0 of many, to count or time a rank's work without starting the others."""

import os
from typing import Any


def pose_as_first_rank(world_size: int) -> None:
    """For the rest of this process, which should see a GPU for each rank of its host (8 at most).

    The default group is the real ProcessGroupNCCL. Gloo would wait for the other ranks, so a group that asks for it
    gets torch's fake backend, where every rank seems to hold this one's data. Checkpoints lack the other ranks'
    shares and cannot be read back, so train a single stage.
    """
    import torch
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # Registers that backend.

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(min(world_size, 8)))
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=world_size)
    new_group = dist.new_group

    def without_gloo(*arguments: Any, backend: str | None = None, **options: Any) -> Any:
        return new_group(*arguments, backend="fake" if backend == "gloo" else backend, **options)

    dist.new_group = without_gloo
