"""A warm process must be what `subprocess` would have made, or the tests that use it would check something else."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest

from datamodules.workers.parallel import die_with_parent
from tests.processes import is_running
from tests.support import wait_for
from tests.warm_start import cold

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every start is cold")]

DESCRIBE = """
import atexit, json, os, signal, sys
from pathlib import Path
os.write(int(sys.argv[2]), b"passed")
atexit.register(print, "at exit", file=sys.stderr)
status = dict(line.split(":\\t") for line in Path("/proc/self/status").read_text().splitlines())
print(json.dumps({
    "has_torch": "torch" in sys.modules, "pid": os.getpid(), "parent": os.getppid(), "input": input(),
    "leads": os.getsid(0) == os.getpgid(0) == os.getpid(), "files": sorted(os.listdir("/proc/self/fd")),
    "argv": sys.argv, "path": sys.path[0], "folder": os.getcwd(), "own": os.environ["OWN"],
    "blocked": status["SigBlk"], "ignored": status["SigIgn"],
}))
sys.exit(7)
"""
LAUNCH = """
import os, signal, subprocess, sys
from datamodules.workers.parallel import die_with_parent
if len(sys.argv) > 2:
    rank = subprocess.Popen([sys.executable, sys.argv[0], "train"], preexec_fn=die_with_parent)
else:
    print(os.getpid(), os.getppid(), os.getpgid(0), "torch" in sys.modules, flush=True)
signal.pause()
"""


def test_it_differs_from_a_cold_one_only_in_its_imports(tmp_path):
    (tmp_path / "vidlang").write_text(DESCRIBE)
    reader, writer = os.pipe()
    command = [sys.executable, str(tmp_path / "vidlang"), "train", str(writer)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pass_fds": [writer]}
    options |= {"cwd": tmp_path, "env": os.environ | {"OWN": "a=b"}, "start_new_session": True}
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    seen = []
    for starting in (nullcontext, cold):
        with starting(), subprocess.Popen(command, **options) as process:
            output, errors = process.communicate(b"typed\n")
        assert (process.returncode, errors, os.read(reader, 6)) == (7, b"at exit\n", b"passed")
        seen.append(json.loads(output))
        assert seen[-1].pop("pid") == process.pid
    assert [one.pop("has_torch") for one in seen] == [True, False] and seen[0] == seen[1]


def test_a_launchers_rank_is_its_child_in_its_group_and_dies_with_it(tmp_path):
    (tmp_path / "vidlang").write_text(LAUNCH)
    command = [sys.executable, str(tmp_path / "vidlang"), "train", "--devices=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=die_with_parent) as job:
        rank, *described = job.stdout.readline().decode().split()
        job.kill()
    assert described == [str(job.pid), str(job.pid), "True"] and job.returncode == -signal.SIGKILL
    wait_for(lambda: not is_running(int(rank)), 60)
