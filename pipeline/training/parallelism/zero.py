"""DeepSpeed's ZeRO 1, 2 and 3, converted to and from the one checkpoint layout."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.backbones.towers.text import TextTower
from pipeline.backbones.towers.visual import VisualTower
from pipeline.checkpoint.format import AVERAGED, WEIGHTS
from pipeline.config.sections import OptimizerConfig, TrainerConfig
from pipeline.core import devices
from pipeline.core.weights import MEMORY, named_tensors
from pipeline.distributed.cluster import Cluster
from pipeline.layers.runtime.stacks import Layer
from pipeline.models.common.base import Network
from pipeline.training.optimizer import Adam
from pipeline.training.parallelism.strategies import Parallelism

_LOSS_SCALE_WINDOW = 2000  # That of torch's GradScaler, which the other strategies use.


def require_deepspeed() -> None:
    if find_spec("deepspeed") is None:
        raise UserError("--strategy deepspeed needs DeepSpeed; install it with `pip install deepspeed`")


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    with redirect_stdout(sys.stderr):  # Its logger keeps the stream that it finds here.
        import deepspeed
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # Its shared-memory reductions for CPUs need a compiler and a minute's build; gloo does the same work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device.type == "cpu":  # It asks for fp16 instructions, which torch emulates where they are missing.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


class _Precision(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        """The default would round every float in a batch, times and targets included, to half precision."""
        return data

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning has divided the loss by the micro-batches of a step already, and the engine would do it again."""
        super().backward(tensor, model, optimizer, scale_wrt_gas=False)


class Zero(Parallelism, DeepSpeedStrategy):
    sharded = True

    def __init__(
        self, cluster: Cluster, precision: devices.Precision, trainer: TrainerConfig, optimizer: OptimizerConfig
    ) -> None:
        self._deepspeed = import_deepspeed(cluster.device)
        zero: dict[str, Any] = {"stage": trainer.zero_stage, "reduce_bucket_size": 25_000_000}
        zero["overlap_comm"] = cluster.device.type == "cuda"
        if trainer.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": cluster.device.type == "cuda"}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": optimizer.max_gradient_norm,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "communication_data_type": "fp32",
            "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
            "fp16": {"enabled": precision == "fp16", "hysteresis": 1, "loss_scale_window": _LOSS_SCALE_WINDOW},
        }
        names: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
        super().__init__(config=config, precision_plugin=_Precision(names[precision]), logging_level=logging.ERROR)
        self.cluster, self.precision = cluster, precision
        self._exact: dict[str, Tensor] = {}

    @property
    def _engine(self) -> Any:
        return self.model

    def describe(self) -> str:
        parameters = str(devices.DTYPES[self.precision]).removeprefix("torch.")
        return f"parameters {parameters}, reduction float32, optimiser float32 with float32 master weights"

    def setup_environment(self) -> None:
        if self.cluster.device.type == "cpu":  # Lightning allows only CUDA, and DeepSpeed wants devices with indices.
            self.parallel_devices = [torch.device("cpu", index) for index in range(self.cluster.local_size)]
        DDPStrategy.setup_environment(self)

    def _set_node_environment_variables(self) -> None:
        """The ranks have joined already; DeepSpeed needs only this one."""
        os.environ["LOCAL_RANK"] = str(self.cluster.local_rank)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """The network is built and loaded whole, and the engine partitions it."""
        self._init_config_if_needed()
        yield

    def shard(self, network: Network) -> None:
        # The engine rounds the network to half precision before it takes master copies, and takes none of what is
        # frozen. So the exact values are kept here: to set the masters, and to save the frozen tensors unchanged.
        tensors = named_tensors(network)
        self._exact = {name: tensor.detach().clone() for name, tensor in tensors.items() if not name.startswith(MEMORY)}
        compiled = [layer for layer in network.modules() if isinstance(layer, Layer) and "forward" in vars(layer)]
        self._leaves = [*compiled, *(part for part in network.modules() if isinstance(part, TextTower | VisualTower))]

    def setup(self, trainer: Any) -> None:
        """Under ZeRO 3 a compiled layer is gathered whole, as hooks on its parts would cut its graph to pieces. So is
        a public tower, whose code may read a part's weights without calling it.

        It becomes a leaf only once the engine is made. Otherwise its gradients would be reduced after each call of it,
        before they are complete, instead of by a hook on each parameter.
        """
        super().setup(trainer)
        if not self.zero_stage_3:
            return
        parts = [part for layer in self._leaves for child in layer.children() for part in child.modules()]
        on_parts = {number for part in parts for number in (*part._forward_pre_hooks, *part._forward_hooks)}
        offload = self._engine.optimizer.parameter_offload
        for handle in (*offload.forward_hooks, *offload.backward_hooks):
            if handle.id in on_parts:
                handle.remove()
        for layer in self._leaves:
            self._deepspeed.utils.set_z3_leaf_module(layer, True)

    def clip(self, adam: Adam) -> None:
        """The engine clips, and skips a step whose norm is not finite."""

    def gradient_norm(self) -> Tensor:
        skipped = self._engine.optimizer.overflow
        return torch.tensor(torch.nan) if skipped else torch.as_tensor(self._engine.get_global_grad_norm()).detach()

    def snapshot(self, network: Network, adam: Adam) -> dict[str, Tensor]:
        keys = [
            (kind, name, tensor)
            for name, tensor in named_tensors(network).items()
            for kind in (WEIGHTS, *(adam.kinds if tensor.requires_grad else ()))
        ]
        part = {}
        for number, (kind, name, tensor) in enumerate(keys):
            whole = self._gather(kind, name, tensor)  # A collective, so also on the ranks that do not write it.
            if self.writes(number):
                part[f"{kind}/{name}"] = whole.to("cpu", copy=True)
        return part

    def exact_weights(self, network: Network, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        tensors = named_tensors(network)
        return ((name, self._gather(WEIGHTS, name, tensors[name]).to(self.cluster.device)) for name in names)

    def _average_of(self, name: str, tensor: Tensor, adam: Adam) -> Tensor:
        return self._gather(AVERAGED, name, tensor)

    def _gather(self, kind: str, name: str, tensor: Tensor) -> Tensor:
        utils = self._deepspeed.utils
        if not tensor.requires_grad:
            return self._exact.get(name, tensor.detach())
        whole = (
            utils.safe_get_full_fp32_param(tensor)
            if kind == WEIGHTS
            else utils.safe_get_full_optimizer_state(tensor, kind)
        )
        return whole.detach()

    def _scatter(self, kind: str, tensor: Tensor, whole: Tensor) -> None:
        utils, ranks = self._deepspeed.utils, self.cluster.world_size
        set_weights, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self.zero_stage_3:  # There the setters of whole tensors fail on any size that the ranks do not divide.
            set_weights, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            whole = F.pad(whole.flatten(), (0, -whole.numel() % ranks)).chunk(ranks)[self.cluster.rank]
        if kind == WEIGHTS:
            set_weights(tensor, whole)
        else:
            set_moment(tensor, whole, kind)

    @torch.no_grad()
    def restore(self, network: Network, adam: Adam, moments: dict[str, Tensor], scaler: dict[str, float]) -> None:
        zero = self._engine.optimizer
        # The engine makes moments at its first update, and there must be some to load into or save before that.
        for partition in (
            zero.fp32_partitioned_groups_flat if self.zero_stage_3 else zero.single_partition_of_fp32_groups
        ):
            adam.moments_of(partition)
        if not self.zero_stage_3:
            zero._lazy_init_hp_params_optimizer_state()
        for name, tensor in named_tensors(network).items():
            if tensor.requires_grad:
                exact = self._exact.pop(name)
                self._scatter(WEIGHTS, tensor, exact)
                for moment in adam.kinds:
                    if (saved := moments.get(f"{moment}/{name}")) is not None and saved.shape == exact.shape:
                        self._scatter(moment, tensor, saved)
        if scaler and self.precision == "fp16":
            zero.loss_scaler.cur_scale = scaler["scale"]
            zero.loss_scaler.cur_iter, zero.loss_scaler.last_overflow_iter = int(scaler["good_steps"]), -1

    def loss_scaler(self) -> dict[str, float]:
        if self.precision != "fp16":
            return {}
        scaler = self._engine.optimizer.loss_scaler
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        return {"scale": scaler.cur_scale, "good_steps": good_steps and (good_steps - 1) % _LOSS_SCALE_WINDOW + 1}

    def release(self) -> None:
        if destroy := getattr(self.model, "destroy", None):
            destroy()
