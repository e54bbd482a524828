"""A pytest plugin that prints each file's largest gap from a reference: `python -m pytest -p tests.gaps FILES`.

A comparison with a reference is an `assert_close` of two tensors with `rtol=0, atol=1e-4`.
"""

from collections import defaultdict

import pytest
import torch

_LARGEST = defaultdict(float)


@pytest.fixture(autouse=True)
def noting_gaps(request, monkeypatch):
    assert_close, name = torch.testing.assert_close, request.path.name

    def noting(ours, theirs, **options):
        assert_close(ours, theirs, **options)
        if (options.get("rtol"), options.get("atol")) == (0, 1e-4) and torch.is_tensor(ours) and ours.numel():
            _LARGEST[name] = max(_LARGEST[name], (ours - theirs).detach().nan_to_num().abs().max().item())

    monkeypatch.setattr(torch.testing, "assert_close", noting)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("largest gaps")
    for name, gap in _LARGEST.items():
        terminalreporter.line(f"{name}: {gap:.1e}")
