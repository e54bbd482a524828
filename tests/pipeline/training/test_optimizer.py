import copy

import pytest
import torch

from pipeline.config.sections import OptimizerConfig, Stage
from pipeline.training.optimizer import Adam, learning_rate_at, parameter_groups

STAGE = Stage(10, 1, 1, 0.1, {"any": 1}, warmup=0.2)


def take_steps(network, update):
    torch.manual_seed(1)
    for step in range(5):
        network.zero_grad()
        network(torch.randn(4, 3)).square().sum().backward()
        update(step)


def ours(network, config):
    adam = Adam(parameter_groups(network, config, STAGE), config)

    def update(step):
        adam.begin_step(step, 0.1)
        adam.clip(torch.nn.utils.get_total_norm([parameter.grad for parameter in network.parameters()]))
        adam.step()

    take_steps(network, update)
    return network.state_dict()


def test_adamw_with_clipping_equals_torchs_and_spares_biases_from_decay():
    network = torch.nn.Linear(3, 2)
    other = copy.deepcopy(network)
    adam = torch.optim.AdamW(
        [{"params": [other.weight]}, {"params": [other.bias], "weight_decay": 0}], 0.1, eps=1e-6, weight_decay=0.3
    )
    take_steps(other, lambda step: (torch.nn.utils.clip_grad_norm_(other.parameters(), 0.5), adam.step()))
    torch.testing.assert_close(
        ours(network, OptimizerConfig(weight_decay=0.3, max_gradient_norm=0.5)), other.state_dict()
    )


def test_bertadam_equals_its_formula():
    network = torch.nn.Linear(3, 2, bias=False)
    other, moments = copy.deepcopy(network), torch.zeros(2, 2, 3)

    @torch.no_grad()
    def update(step):
        moments[0] = 0.9 * moments[0] + 0.1 * other.weight.grad
        moments[1] = 0.999 * moments[1] + 0.001 * other.weight.grad**2
        other.weight -= 0.1 * (moments[0] / (moments[1].sqrt() + 1e-6) + 0.01 * other.weight)

    take_steps(other, update)
    torch.testing.assert_close(ours(network, OptimizerConfig("bertadam", max_gradient_norm=0)), other.state_dict())


def test_a_parameter_without_a_gradient_moves_as_with_a_zero_one():
    networks = [torch.nn.Linear(3, 2, bias=False)]
    networks.append(copy.deepcopy(networks[0]))
    for network, idle in zip(networks, (None, torch.zeros(2, 3)), strict=True):
        adam = Adam(parameter_groups(network, OptimizerConfig(), STAGE), OptimizerConfig())
        for step, gradient in enumerate((torch.ones(2, 3), idle)):
            adam.begin_step(step, 0.1)
            network.weight.grad = gradient
            adam.step()
    assert torch.equal(networks[0].weight, networks[1].weight)


def test_the_rate_warms_up_and_decays_linearly():
    rates = [learning_rate_at(STAGE, step, 10) for step in range(10)]
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.0875, 0.075, 0.0625, 0.05, 0.0375, 0.025, 0.0125])
