import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and numerical references."""
    if not os.environ.get("VIDLANG_TEST_DATA"):
        pytest.skip("VIDLANG_TEST_DATA does not name the folder of real data and references")
    return Path(os.environ["VIDLANG_TEST_DATA"]).resolve()
