"""Lightning's strategies, each taught the same few things: clip, save, restore and give whole weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor

from pipeline.checkpoint.format import AVERAGED, WEIGHTS
from pipeline.core import devices
from pipeline.core.weights import named_tensors
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.gradients import FlatGradients, Reducer
from pipeline.distributed.signals import reclaim_sigterm
from pipeline.layers.runtime.graphs import Recorder
from pipeline.layers.runtime.stacks import Layer
from pipeline.models.common.base import Network
from pipeline.training.optimizer import Adam

_TYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class JoinedEnvironment(ClusterEnvironment):
    """Tells Lightning of ranks that have joined already, so that it neither starts processes nor acts on Slurm."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    creates_processes_externally = True
    main_address = "127.0.0.1"
    main_port = 0

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._cluster.world_size

    def global_rank(self) -> int:
        return self._cluster.rank

    def local_rank(self) -> int:
        return self._cluster.local_rank

    def node_rank(self) -> int:
        return self._cluster.rank // self._cluster.local_size

    def set_world_size(self, size: int) -> None: ...

    def set_global_rank(self, rank: int) -> None: ...


class Parallelism:
    """Mixed into a Lightning strategy. As it stands, it suits ranks that each hold the whole model."""

    cluster: Cluster
    precision: devices.Precision
    precision_plugin: Any
    lightning_module: Any
    sharded = False
    waits_for_every_parameter = False
    """Whether the backward pass must reach them all, even those of a head that is idle."""
    gradients: FlatGradients | None = None
    _gradient_norm: Tensor

    def describe(self) -> str:
        return f"parameters float32, compute {_TYPE_NAMES[self.precision]}, reduction float32, optimiser float32"

    def shard(self, network: Network) -> None:
        """Called before the optimiser is made."""

    def barrier(self, *arguments: Any, **options: Any) -> None:
        reclaim_sigterm()  # A barrier is the first thing that follows the Trainer's own handler.
        super().barrier(*arguments, **options)  # type: ignore[misc]

    def validation_step(self, *arguments: Any, **options: Any) -> Any:
        """Not through the wrapper, whose hooks would take it for a forward pass of training."""
        return self.lightning_module.validation_step(*arguments, **options)

    @property
    def keeps_gradients(self) -> bool:
        """Whether gradients are zeroed in place, which graphs need."""
        return not self.sharded and Recorder.serves(self.cluster.device)

    def clip(self, adam: Adam) -> None:
        self._gradient_norm = _whole(adam.gradient_norm())
        adam.clip(self._gradient_norm)

    def gradient_norm(self) -> Tensor:
        """Of the step just taken, before clipping: the same on every rank, and not finite if it was skipped."""
        return self._gradient_norm

    def snapshot(self, network: Network, adam: Adam) -> dict[str, Tensor]:
        """CPU copies of this rank's part of the checkpoint's tensors. Every rank must call it."""
        return {
            key: tensor.detach().to("cpu", copy=True)
            for number, (key, tensor) in enumerate(_checkpoint_tensors(network, adam))
            if hasattr(tensor, "placements") or self.writes(number)
        }

    def writes(self, number: int) -> bool:
        """Whether this rank saves the tensor with this number, of those that every rank holds whole."""
        return number % self.cluster.world_size == self.cluster.rank

    @torch.no_grad()
    def restore(self, network: Network, adam: Adam, moments: dict[str, Tensor], scaler: dict[str, float]) -> None:
        """Load whole moments by checkpoint key, and fp16's loss scale. A parameter without moments starts at zero."""
        for key, tensor in _checkpoint_tensors(network, adam):
            if key in moments and moments[key].shape == tensor.shape:
                tensor.copy_(self._placed_like(tensor, moments[key]))
        if scaler and self.precision == "fp16":
            current = self.precision_plugin.state_dict()
            self.precision_plugin.load_state_dict(
                current | {"scale": scaler["scale"], "_growth_tracker": int(scaler["good_steps"])}
            )

    def loss_scaler(self) -> dict[str, float]:
        state = self.precision_plugin.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else {}

    def whole_weights(self, network: Network) -> dict[str, Tensor]:
        """Every rank must call it."""
        return {name: tensor.cpu() for name, tensor in self.exact_weights(network, named_tensors(network))}

    def averaged_weights(self, network: Network, adam: Adam) -> dict[str, Tensor]:
        """Whole, of the parameters that train. Every rank must call it."""
        trained = {name: tensor for name, tensor in named_tensors(network).items() if tensor.requires_grad}
        return {name: self._average_of(name, tensor, adam).cpu() for name, tensor in trained.items()}

    def _average_of(self, name: str, tensor: Tensor, adam: Adam) -> Tensor:
        return _whole(adam.moments_of(tensor)[AVERAGED])

    def exact_weights(self, network: Network, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Whole fp32 tensors on the device, one at a time. Every rank must ask for the same ones."""
        tensors = named_tensors(network)
        return ((name, _whole(tensors[name].detach())) for name in names)

    def release(self) -> None:
        """Called when the stage is over."""

    def _placed_like(self, tensor: Tensor, whole: Tensor) -> Tensor:
        return whole


class Borrowed(Parallelism):
    """For a strategy of Lightning's own, on one device or under DDP."""

    def __init__(self, strategy: Strategy, cluster: Cluster, precision: devices.Precision) -> None:
        self.strategy, self.cluster, self.precision = strategy, cluster, precision
        self.precision_plugin = strategy.precision_plugin
        self.waits_for_every_parameter = isinstance(strategy, DDPStrategy)

    @property
    def keeps_gradients(self) -> bool:
        return not self.waits_for_every_parameter and super().keeps_gradients


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _checkpoint_tensors(network: Network, adam: Adam) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in named_tensors(network).items():
        yield f"{WEIGHTS}/{name}", tensor
        if tensor.requires_grad:
            yield from ((f"{moment}/{name}", adam.moments_of(tensor)[moment]) for moment in adam.kinds)


def _precision_plugin(precision: devices.Precision, device: torch.device) -> Precision:
    """Made here because the Trainer would quietly turn fp16 into bf16 on a CPU."""
    return MixedPrecision("16-mixed", device.type) if precision == "fp16" else Precision()


class OneDevice(Parallelism, SingleDeviceStrategy):
    def __init__(self, cluster: Cluster, precision: devices.Precision) -> None:
        super().__init__(cluster.device, precision_plugin=_precision_plugin(precision, cluster.device))
        self.cluster, self.precision = cluster, precision


class Replicated(Parallelism, DDPStrategy):
    """Through torch's DDP on a CPU, and a Reducer where gradients stay in place."""

    def __init__(self, cluster: Cluster, precision: devices.Precision) -> None:
        super().__init__(
            precision_plugin=_precision_plugin(precision, cluster.device),
            # Besides allowing idle heads, this stops DDP from regrouping its buckets after the first step. That
            # changes the order of its sums, and a continued run would no longer equal an unbroken one.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
        )
        self.cluster, self.precision = cluster, precision
        self._reducer: Reducer | None = None

    def configure_ddp(self) -> None:
        if not self.keeps_gradients:
            super().configure_ddp()
            return
        assert self.model is not None
        for parameter in self.model.parameters():
            torch.distributed.broadcast(parameter.detach(), 0)
        self._reducer = Reducer(self.model)
        self.gradients = self._reducer.gradients

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        if self.gradients is not None:
            self.gradients.take_back()  # Before a graph learns their addresses.
        return super().training_step(*arguments, **options)

    def block_backward_sync(self) -> Any:
        return self._reducer.accumulating() if self._reducer else super().block_backward_sync()

    def post_backward(self, closure_loss: Tensor) -> None:
        if self._reducer:
            self._reducer.keep_step()

    def teardown(self) -> None:
        if self._reducer:
            self._reducer.close()
        self._reducer = self.gradients = None
        super().teardown()


class FullySharded(Parallelism, ModelParallelStrategy):
    """FSDP2. Each layer is a unit; tied weights all lie in the root, as they cannot span two units."""

    sharded = True

    def __init__(self, cluster: Cluster, precision: devices.Precision, shard_size: int | None) -> None:
        # The defaults would make a host's ranks tensor-parallel, which trains wrongly without an error.
        super().__init__(data_parallel_size=cluster.world_size, tensor_parallel_size=1)
        self.cluster, self.precision = cluster, precision
        self._shard_size = shard_size or cluster.world_size

    def describe(self) -> str:
        return f"parameters {_TYPE_NAMES[self.precision]} from float32 shards, reduction float32, optimiser float32"

    def shard(self, network: Network) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = self.device_mesh["data_parallel"]
        if (replicas := self.cluster.world_size // self._shard_size) > 1:
            shape, names = (replicas, self._shard_size), ("replicate", "shard")
            mesh = init_device_mesh(self.cluster.device.type, shape, mesh_dim_names=names)
        policy = MixedPrecisionPolicy(devices.DTYPES[self.precision], torch.float32, cast_forward_inputs=False)
        for layer in [module for module in network.modules() if isinstance(module, Layer)]:
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        if network.backbone is not None:
            # Left to autocast: batch norm refuses half-precision weights beside fp32 statistics.
            fully_shard(network.backbone, mesh=mesh)
        fully_shard(network, mesh=mesh, mp_policy=policy)

    def snapshot(self, network: Network, adam: Adam) -> dict[str, Tensor]:
        self._reshard(network)
        return super().snapshot(network, adam)

    def exact_weights(self, network: Network, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        self._reshard(network)
        return super().exact_weights(network, names)

    def _reshard(self, network: Network) -> None:
        for module in network.modules():
            if reshard := getattr(module, "reshard", None):
                reshard()

    def _placed_like(self, tensor: Any, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
