"""The double detects what the lane's tests rely on it to detect. Each test's body runs in a lane process."""

import json
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, wraps

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.varlen import varlen_attn

from tests import cuda_lane
from tests.cuda_lane import counts, trace

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=cuda_lane.unavailable() or ""),
]


def on_lane(**options):
    def decorate(test):
        @wraps(test)
        def launching(**arguments):
            [outcome] = cuda_lane.attempt(partial(_body_of, test.__name__, arguments), **options)
            if outcome.error:
                pytest.fail(outcome.error, pytrace=False)

        return launching

    return decorate


def _body_of(name, arguments):
    globals()[name].__wrapped__(**arguments)


@contextmanager
def counting(**expected):
    before = counts()
    yield
    found = counts() - before
    assert {name: getattr(found, name) for name in expected} == expected, found


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def launched(calls, word):
    return sum(word in call.name for call in calls)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@on_lane(devices=2, memory_gb=40)
def test_it_reports_the_h100s_asked_for_and_refuses_mixed_devices():
    assert (torch.cuda.device_count(), torch.cuda.get_device_capability()) == (2, (9, 0))
    assert torch.cuda.mem_get_info() == (40 * 2**30, 40 * 2**30)
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones(3) + torch.ones(3, device=other)


@on_lane()
def test_launches_and_each_kind_of_wait_are_counted_once():
    x, pinned = ones(4, 4), torch.ones(4).pin_memory()
    with counting(launches=4, waits=0, pageable_uploads=0):
        (x @ x).relu(), pinned.cuda(non_blocking=True), x.to("cpu", non_blocking=True)
    for wait in (x[0, 0].item, x.cpu, x.nonzero, pinned.cuda, torch.cuda.synchronize):
        with counting(waits=1, event_waits=0):
            wait()
    with counting(waits=1):
        torch.empty(4, 4).copy_(x, non_blocking=True)
    with counting(waits=0, pageable_uploads=1):
        torch.ones(4).cuda(non_blocking=True)
    with counting(launches=0, waits=0, event_waits=1):
        torch.cuda.current_stream().record_event().synchronize()
    with trace() as calls:
        x[0, 0].item()
    assert [call.kind for call in calls] == ["launch", "wait"] and "x[0, 0].item()" in calls[1].stack


@on_lane()
def test_small_copies_read_back_until_a_kernel_runs():
    x = torch.arange(1, 7).cuda()
    x[2:4].copy_(torch.tensor([8, 9]))
    assert x.clone()[1:].tolist() == [2, 8, 9, 5, 6]
    assert not torch.ones(2**19).cuda().cpu().any()
    assert (x + 1).tolist() == x.tolist() == [0] * 6


@on_lane(memory_gb=80)
def test_memory_costs_no_ram_and_runs_out():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = ones(70 * 2**30, dtype=torch.uint8)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**20
    with pytest.raises(torch.OutOfMemoryError):
        ones(11 * 2**30, dtype=torch.uint8)
    del held
    ones(79 * 2**30, dtype=torch.uint8)


@on_lane(devices=4)
def test_a_new_thread_starts_on_the_first_device():
    assert counts().contexts == set()
    torch.cuda.set_device(2)
    ones(3, requires_grad=True).sum().backward()
    assert counts().contexts == {2}
    assert in_a_thread(lambda: ones(1).device.index) == 0
    assert counts().contexts == {0, 2}


@on_lane(devices=4)
def test_visible_devices_are_honoured():
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    ones(1)
    assert (torch.cuda.device_count(), counts().contexts) == (2, {3})


@on_lane()
def test_torch_chooses_and_checks_kernels_as_on_an_h100():
    query, offsets = ones(32, 4, 64, dtype=torch.bfloat16, requires_grad=True), ones(3, dtype=torch.int32)
    with trace() as calls:
        varlen_attn(query, query, query, offsets, offsets, 20, 20).sum().backward()
    assert launched(calls, "flash_fwd") and launched(calls, "flash_bwd")
    with pytest.raises(RuntimeError, match="multiple of 8"):
        varlen_attn(*[query[..., :12].contiguous()] * 3, offsets, offsets, 20, 20)
    for length, plans in ((16, 1), (16, 0), (24, 1)):
        with counting(cudnn_plans=plans), torch.no_grad():
            F.scaled_dot_product_attention(*[ones(2, 4, length, 64, dtype=torch.bfloat16)] * 3)
    with trace() as calls:
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).cuda()(ones(2, 3, 8, 8)).sum().backward()
    assert (launched(calls, "cudnnBackendExecute"), launched(calls, "cudnnBatchNormalization")) == (2, 2)


@on_lane()
def test_a_replay_of_both_passes_is_one_launch():
    layers, x, graph = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda(), ones(4, 8), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        with trace() as eager:
            layers(x).sum().backward()
        layers.zero_grad()
        with counting(captures=1, captured=len(eager), waits=0):
            graph.capture_begin(torch.cuda.graph_pool_handle())
            with counting(launches=0):
                layers(x).sum().backward()
            graph.capture_end()
    with counting(launches=1, replays=1):
        graph.replay()


def _on_the_default_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        x.add_(1)


def _on_a_branch(x, joined=False):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
    if joined:
        torch.cuda.current_stream().wait_stream(side)


MISTAKES = {
    "item": (lambda x: x.sum().item(), "when stream is capturing"),
    "synchronize": (lambda x: torch.cuda.synchronize(), "when stream is capturing"),
    "pageable copy": (lambda x: torch.ones(2).cuda(non_blocking=True), "pinned|when stream is capturing"),
    "first product": (lambda x: x @ x, "cublasCreate"),
    "default stream": (_on_the_default_stream, "legacy stream"),
    "unjoined branch": (_on_a_branch, "unjoined work"),
    "earlier work": (lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()), "uncaptured work"),
    "another thread pins": (lambda x: in_a_thread(torch.ones(2).pin_memory), "when stream is capturing"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@on_lane()
def test_a_capture_refuses(mistake):
    (make, message), x, graph = MISTAKES[mistake], ones(2, 2), torch.cuda.CUDAGraph()
    torch.cuda.set_stream(torch.cuda.Stream())
    graph.capture_begin()
    with pytest.raises(RuntimeError, match=message):
        make(x)
        graph.capture_end()


@on_lane()
def test_a_thread_local_capture_allows_a_joined_branch_and_other_threads():
    x = ones(2)
    with counting(captures=1, captured=1), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        _on_a_branch(x, joined=True)
        in_a_thread(torch.ones(2).pin_memory)


@pytest.mark.acceptance
@on_lane()
def test_inductor_loads_and_launches_tritons_kernels():
    compiled, x = torch.compile(lambda x: (x.sin() * 2).cos()), ones(1024)
    compiled(x)
    assert counts().modules_loaded
    with counting(launches=1, modules_loaded=0), trace() as calls:
        compiled(x)
    assert launched(calls, "triton_poi") == 1


@on_lane(ranks=2)
def test_real_ranks_get_rank_zeros_broadcasts_and_a_digest_of_their_collectives():
    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    objects = ["the first" if rank == 0 else None]
    dist.broadcast_object_list(objects, 0)
    assert objects == ["the first"]
    nn.parallel.DistributedDataParallel(nn.Linear(4, 4).cuda())(ones(2, 4)).sum().backward()
    side, digests = dist.new_group(backend="gloo"), [None, None]
    for size, distinct in ((3, 1), (3 + rank, 2)):
        dist.all_reduce(ones(size))
        dist.all_gather_object(digests, cuda_lane.collective_digest(), side)
        assert len(set(digests)) == distinct
    assert counts().contexts == {rank}


@on_lane(devices=8)
def test_one_process_poses_as_the_first_of_eight():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=8)
    mine, everyones = torch.tensor([3]).cuda(), torch.zeros(8, dtype=torch.int64).cuda()
    with counting(collectives=2):
        dist.all_reduce(mine)
        dist.all_gather_into_tensor(everyones, mine)
    assert everyones.tolist() == [24] * 8


def test_a_failure_comes_back_and_later_cases_get_a_new_process():
    cases = os.getpid, os.getpid, partial(int, "x"), partial(os._exit, 3), os.getpid
    first, second, raised, died, last = cuda_lane.attempt(*cases)
    assert first.value == second.value != last.value
    assert "ValueError" in raised.error
    with pytest.raises(cuda_lane.LaneError, match="status 3"):
        _ = died.value


def test_any_command_runs_on_it():
    code = "from ctypes import *; n = c_int(); CDLL('libcuda.so.1').cuDeviceGetCount(byref(n)); print(n.value)"
    command = [sys.executable, "-m", "tests.cuda_lane", "--devices", "3", sys.executable, "-c", code]
    assert json.loads(subprocess.check_output(command)) == 3
