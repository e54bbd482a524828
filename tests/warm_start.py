"""Starts the commands that import torch as forks of a server that has imported it, which saves each ten seconds.

After `install()`, `subprocess` does this by itself, here and in a launcher that was started this way. The process is
still its caller's own child, with the arguments, environment, folder, files, session and signals that were asked for,
and it exits as any Python does. Only its imports differ, so a test of start-up is marked `cold` or uses `cold()`.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from datamodules.workers.parallel import die_with_parent

RANK = str(Path(__file__).with_name("rank.py"))
"""It always starts warm."""

_PRELOADED = (
    *("av", "hypothesis", "numpy.ma", "pytest", "wandb", "tests.downstream", "tests.ranks"),
    *("pipeline.jobs.job", "pipeline.models.univl.architecture"),
    "deepspeed.runtime.zero.muon.muon_optimizer",  # Every engine imports this, and it imports all of Inductor.
)
_PR_SET_CHILD_SUBREAPER = 36
_MOST_FILES = 32
_IMPORTS_TORCH = re.compile(
    r"/.*/vidlang (train|extract|doctor|evaluate|compare|bench)\b|-c .*from pipeline\.corpus\.extraction"
)
_READ_ON_IMPORT = re.compile(r"PYTHON|LD_|OMP_|HF_|FSSPEC_|CUDA_VISIBLE_DEVICES")
_fork_exec = subprocess._fork_exec


@dataclass
class _Request:
    arguments: list[str]
    variables: dict[str, str]
    folder: str
    descriptors: list[int]
    """The number that each file sent with the request gets."""
    new_session: bool
    before: Callable[[], object] | None
    blocked: set[int]
    ignored: list[int]
    parent: int


class _Client:
    """Stands in for the call by which `subprocess` makes a process."""

    def __init__(self, variables, server=None):
        self.variables, self.server, self.is_warm = variables, server, True
        self.owner, self.lock = os.getpid(), threading.Lock()

    def __call__(self, *call):
        command, _, closes, kept, folder, listed, stdin, _, _, stdout, _, stderr, _, failures = call[:14]
        _, new_session, *identity, before = call[14:22]
        python, *arguments = map(os.fsdecode, command)
        variables = dict(os.environ if listed is None else (os.fsdecode(line).split("=", 1) for line in listed))
        is_usual = closes and set(map(str, identity)) <= {"None", "-1"} and os.getpid() == self.owner
        if not (is_usual and python == sys.executable and self._suits(" ".join(arguments), variables)):
            return _fork_exec(*call)
        files = {number: max(given, number) for number, given in enumerate((stdin, stdout, stderr))}
        files |= {number: number for number in kept if number != failures}
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        ignored = [number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN]
        folder = str(Path.cwd() / os.fsdecode(folder or ""))
        request = _Request(arguments, variables, folder, list(files), new_session, before, blocked, ignored, self.owner)
        with self.lock:
            return self._start(request, list(files.values()))

    def _suits(self, command, variables):
        changed = [name for name, _ in variables.items() ^ self.variables.items() if _READ_ON_IMPORT.match(name)]
        return command.startswith(RANK) or (self.is_warm and not changed and _IMPORTS_TORCH.match(command))

    def _start(self, request, files):
        self.server = self.server or self._new_server()
        ours, theirs = socket.socketpair()
        with ours, _adopting_orphans():
            with theirs:
                socket.send_fds(self.server, [b"?"], [theirs.fileno(), *files])
            ours.sendall(pickle.dumps(request))
            return int(ours.recv(32))

    def _new_server(self):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", "tests.warm_start", str(theirs.fileno())]
            options = {"cwd": Path(__file__).parents[1], "env": self.variables, "stdin": subprocess.DEVNULL}
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **options)
        ours.recv(1)
        return ours


def install():
    if sys.platform == "linux":
        subprocess._fork_exec = _Client(dict(os.environ))


@contextmanager
def cold():
    """Commands start as a user's do, with all their imports."""
    client = subprocess._fork_exec if isinstance(subprocess._fork_exec, _Client) else _Client({})
    before, client.is_warm = client.is_warm, False
    try:
        yield
    finally:
        client.is_warm = before


@contextmanager
def _adopting_orphans():
    """The server forks twice and the process between them exits, so Linux makes the new one a child of this one."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _preload():
    gc.disable()
    from pipeline.core.devices import pick_device
    from pipeline.training.parallelism.zero import import_deepspeed

    import_deepspeed(pick_device("cpu"))
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _serve(server):
    """Returns only in a new process, with the connection to its caller and the files that it is to have."""
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Those sent to the group are not meant for it.
    while files := socket.recv_fds(server, 1, _MOST_FILES)[1]:
        if not (between := os.fork()):
            if os.fork():
                os._exit(0)
            server.close()
            return socket.socket(fileno=files[0]), files[1:]
        os.waitpid(between, 0)
        for file in files:
            os.close(file)
    os._exit(0)


def _become(caller, files, set_by_imports):
    with caller, caller.makefile("rb") as stream:
        request = pickle.load(stream)
        while os.getppid() != request.parent:
            os.kill(request.parent, 0)  # Raises if it has died meanwhile.
            time.sleep(0.001)
        if request.new_session:
            os.setsid()
        os.chdir(request.folder)
        for number in request.ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked)
        if request.before:
            request.before()
        caller.send(b"%d" % os.getpid())
    _renumber(files, request.descriptors)
    os.environ.clear()
    os.environ.update(set_by_imports | request.variables)
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    return request


def _renumber(files, numbers):
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(aside, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def _starts_others(request):
    launches = re.search(r"--devices|vidlang compare", " ".join(request.arguments))
    return launches and "LOCAL_RANK" not in request.variables


def _run(first, *rest):
    if first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = [first, *rest], str(Path(first).parent)
        runpy.run_path(first, run_name="__main__")


def _main(server):
    variables = dict(os.environ)
    # Gloo's thread spins on a lock whose holder it has just preempted. Under this policy, waking preempts nothing.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _preload()
    set_by_imports = dict(os.environ.items() - variables.items())
    server.send(b"!")
    while _starts_others(request := _become(*_serve(server), set_by_imports)):
        # Only a descendant can be adopted, so a launcher needs a server of its own. It is forked before anything runs.
        ours, server = socket.socketpair()
        if os.fork():
            server.close()
            subprocess._fork_exec = _Client(variables, ours)
            break
        ours.close()
    _run(*request.arguments)


if __name__ == "__main__":
    from tests import warm_start  # Requests are pickled under this name.

    warm_start._main(socket.socket(fileno=int(sys.argv[1])))
