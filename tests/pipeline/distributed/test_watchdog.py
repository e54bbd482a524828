import os
import threading

from pipeline.distributed.watchdog import Watchdog


def test_it_starts_while_the_job_changes_its_environment(monkeypatch):
    failures = []
    monkeypatch.setattr(threading, "excepthook", failures.append)
    names = [f"VIDLANG_TEST_{number}" for number in range(200)]
    for _ in range(40):
        with Watchdog(60, lambda status: None).watching(take_signals=False):
            for _ in range(3):
                os.environ.update(dict.fromkeys(names, "1"))
                for name in names:
                    del os.environ[name]
    assert not failures
