"""Fine-tuning counts its FLOPs as it runs, for MFU."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.layers.runtime.execution import Execution
from pipeline.training.performance.bare_loop import mean_losses
from tests.downstream import FineTune, export_new
from tests.every_model import MODELS
from tests.pipeline.tasks.test_every_pair import set_up
from tests.support import lines

WIDE = {"model.width": 256, "model.feedforward_width": 1024}


@pytest.mark.parametrize("model", MODELS)
def test_the_count_is_close_to_that_of_all_matrix_products(model, stories, tmp_path):
    init = export_new(model, stories, tmp_path, WIDE)
    for task in ("captioning", "classification"):
        network, cases = set_up(model, task, stories, lambda *_: init)
        with FlopCounterMode(display=False) as counter, (execution := Execution(flops=0)).active():
            output = network(network.task.collate(cases[:4], 1), network.task.trained)
            torch.stack(list(mean_losses(network, output).values())).sum().backward()
        assert execution.flops == pytest.approx(counter.get_total_flops(), rel=0.2), task


def test_fine_tuning_logs_mfu_and_leaves_out_the_round_that_caches_negatives(stories, untrained, tmp_path):
    rows = []
    for groups in (3, 1):
        settings = {"stages.all.groups_per_micro_batch": groups}
        run = FineTune("retrieval", untrained("univl", stories), stories, tmp_path / str(groups), settings)()
        rows.append(lines(run / "metrics.jsonl")[0])
    assert all(0 < row["mfu"] < 1 for row in rows) and rows[0]["flops_per_record"] == rows[1]["flops_per_record"]
