"""The CUDA lane: torch's real CUDA host code with no GPU, on a preloaded double of NVIDIA's libraries.

The double reports H100s whose kernels do nothing. It shows that code runs, on which devices, with how many launches
and waits. It never shows that the code is right or fast.

    def step():                             # Any picklable callable.
        before = cuda_lane.counts()
        torch.ones(4, device="cuda").sum().item()
        return cuda_lane.counts() - before

    assert cuda_lane.run(step).waits == 1
    first, second = cuda_lane.attempt(case, other_case, ranks=2)    # first.values has each rank's result.
    subprocess.run(command, env=os.environ | cuda_lane.environment(devices=8))

By hand, `python -m tests.cuda_lane --devices 2 COMMAND...`. `with trace() as calls` names each kernel, and gives
the Python stack of each wait. Tests skip with the reason that `unavailable()` gives.

- Device memory reads as zeros, except that copies of up to 1 MiB read back until the next kernel. So every
  comparison on the device is False, `isfinite` too, and `nonzero` finds nothing.
- NCCL's collectives act as if every rank held this rank's data, except that broadcasts from rank 0 really arrive.
  Compare `collective_digest()` between ranks to find those that would hang. After `pose_as_first_rank(8)`, one
  process runs as rank 0 of 8.
- A capture refuses what CUDA refuses. It also refuses pageable copies and work on the default stream, which CUDA may
  accept and then replay wrongly.
- cuBLAS and cuDNN accept every shape. A call that the double lacks, such as cuFFT's, fails and prints its name.
- A launch takes the host no time, where a real driver takes some microseconds. Events measure 1 ms a launch.
"""

from tests.cuda_lane.building import environment, unavailable
from tests.cuda_lane.observing import Call, Counts, collective_digest, counts, trace
from tests.cuda_lane.posing import pose_as_first_rank
from tests.cuda_lane.running import LaneError, Outcome, attempt, run

__all__ = [
    "Call",
    "Counts",
    "LaneError",
    "Outcome",
    "attempt",
    "collective_digest",
    "counts",
    "environment",
    "pose_as_first_rank",
    "run",
    "trace",
    "unavailable",
]
