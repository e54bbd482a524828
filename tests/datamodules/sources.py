"""Small inputs for `prepare`, and ways to watch what it writes."""

import multiprocessing

import numpy as np

from datamodules import Features, prepare

FORK = multiprocessing.get_context("fork")


def write_table(path, ids):
    path.write_text("video,caption,start,end\n" + "".join(f"{name},about {name},0,2\n" for name in ids))
    return path


def rows_of(number, width=4):
    return np.random.default_rng(number).normal(size=(3 + number % 5, width)).astype(np.float32)


def write_features(folder, count, missing=()):
    """A table of the videos `v0`, `v1`, ..., with a .npy file for each beside it."""
    folder.mkdir(exist_ok=True)
    for number in set(range(count)) - set(missing):
        np.save(folder / f"v{number}.npy", rows_of(number))
    return write_table(folder / "table.csv", [f"v{number}" for number in range(count)])


def prepare_features(table, out, paths=None, rate=1.0, array=None, **options):
    features = Features(paths or table.parent, "toy", rate, array)
    return prepare("table", table, None, out, features=features, **{"workers": 0} | options)


def contents(folder):
    """Every name in the folder, hidden ones too, with its bytes."""
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def identities(folder):
    """What changes when a tar is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.tar")}


def run_together(*functions):
    """The exit status of each, run in processes that start at the same moment."""
    barrier = FORK.Barrier(len(functions))
    processes = [FORK.Process(target=lambda run=run: (barrier.wait(), run())) for run in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]
