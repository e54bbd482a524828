"""The fork server behind `attempt`. It imports what is slow to import, and never starts CUDA itself."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from datamodules.workers.parallel import die_with_parent
from tests.cuda_lane.running import Request

PRELOADED = (
    *("av", "numpy.ma", "pytest", "tests.downstream", "tests.ranks"),
    *("torch._dynamo.backends.common", "torch.nn.attention.varlen"),
    *("pipeline.jobs.job", "pipeline.models.univl.architecture"),
)


def serve(client: Connection) -> None:
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with suppress(EOFError):
        while True:
            client.send(_launch(client.recv(), client))


def _launch(request: Request, client: Connection) -> list[tuple[list[bytes], str | None]]:
    """Each case's pickled values and its error, up to the first case that fails."""
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(request.ranks)]
    processes = [
        multiprocessing.get_context("fork").Process(target=_rank, args=(request, rank, writer))
        for rank, (_, writer) in enumerate(pipes)
    ]
    for process in processes:
        process.start()
    replies: list[tuple[list[bytes], str | None]] = []
    try:
        for _ in request.cases:
            values: dict[int, bytes] = {}
            while awaited := [rank for rank in range(request.ranks) if rank not in values]:
                if wait([client, *(pipes[rank][0] for rank in awaited)], timeout=0.2) == [client]:
                    raise EOFError
                for rank in awaited:
                    status, reader = processes[rank].exitcode, pipes[rank][0]
                    if reader.poll():
                        values[rank], error = reader.recv()
                        if error:
                            return [*replies, ([], f"rank {rank} raised:\n{error}")]
                    elif status is not None:
                        return [*replies, ([], f"rank {rank} ended with status {status}")]
            replies.append(([values[rank] for rank in range(request.ranks)], None))
        return replies
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(request: Request, rank: int, results: Connection) -> None:
    die_with_parent()
    faulthandler.enable()  # The host touching device memory is a segmentation fault, as on a GPU.
    os.environ.clear()
    os.environ.update(request.variables)
    if request.ranks > 1:
        size = str(request.ranks)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.chdir(request.folder)
    sys.path[:] = request.import_path
    for case in request.cases:
        try:
            value, error = pickle.dumps(pickle.loads(case)()), ""
        except BaseException:
            value, error = b"", traceback.format_exc()
        sys.stdout.flush()
        results.send((value, error))
        if error:
            break
    # Leaving before the other ranks have finished would take the store, or a gloo socket, from under them.
    signal.pause()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
