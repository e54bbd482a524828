"""One process of `tests.ranks.launch`. Its argument is a file of the caller's import path and then the cases."""

import atexit
import os
import pickle
import sys
import traceback
from pathlib import Path


def main(path):
    try:
        with Path(path).open("rb") as file:
            sys.path[:] = pickle.load(file)
            cases = pickle.load(file)
        for case in cases:
            case()
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1])
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)  # Taking the imported modules apart would take most of a second.
