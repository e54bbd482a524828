"""The demo from a fresh clone, from a wheel and from a git URL. Each installs what is committed, in a new venv."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(2400)]

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("OMP_NUM_THREADS", "PYTHONPATH")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout[-300:])
    return done.stdout


def assert_ten_times_chance(output):
    model, chance = (float(line.split()[1]) for line in output.splitlines() if line.startswith(("model ", "chance ")))
    assert model >= 10 * chance


def test_make_demo_in_a_fresh_clone(tmp_path):
    run("git", "clone", CHECKOUT, "clone", cwd=tmp_path)
    assert_ten_times_chance(run("make", "demo", cwd=tmp_path / "clone"))


def test_the_demo_from_a_wheel_and_from_a_git_url(tmp_path):
    run("git", "clone", CHECKOUT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone", cwd=tmp_path)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    for number, source in enumerate([next((tmp_path / "dist").glob("*.whl")), f"git+file://{CHECKOUT}"]):
        run(programs / "pip", "install", "--quiet", source, cwd=tmp_path)
        assert_ten_times_chance(run(programs / "vidlang", "demo", "--out", f"demo{number}", cwd=tmp_path))
        run(programs / "pip", "uninstall", "--yes", "vidlang", cwd=tmp_path)
