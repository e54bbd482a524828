"""Gradients of pooling and resizing for deterministic mode, where torch has none on CUDA.

Values still come from torch's own kernels, so features are the same in either mode. The functions are replaced as they
are called, because many networks of timm call them outside any module that could be swapped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from datamodules.core.errors import UserError

_MAXIMA = {"adaptive_max_pool1d": 1, "adaptive_max_pool2d": 2, "adaptive_max_pool3d": 3, "max_pool3d": 3}
_AVERAGES = {"adaptive_avg_pool1d": 1, "adaptive_avg_pool2d": 2, "adaptive_avg_pool3d": 3, "avg_pool3d": 3}
"""How many trailing axes each pools."""
_BEYOND_MENDING = ("grid_sample", "fractional_max_pool", "max_unpool", "adaptive_max_pool", "max_pool3d")
"""Beginnings of names. The last two are left only when a caller wants their indices as well."""


class DeterministicGradients(TorchFunctionMode):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        self._backbone = backbone

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = getattr(func, "__name__", ""), dict(kwargs or {})
        maps = args[0] if args else options.get("input")
        # The name comes first: this is also called for reading an attribute of a tensor.
        if not _is_watched(name) or not (isinstance(maps, Tensor) and maps.requires_grad and torch.is_grad_enabled()):
            return func(*args, **options)
        rest = args[1:]
        options.pop("input", None)

        def call(tensor: Tensor) -> Tensor:
            return func(tensor, *rest, **options)

        if name in _MAXIMA:
            with torch.no_grad():
                places = getattr(F, f"{name}_with_indices")(maps, *rest, **options)[1]
            axis = -_MAXIMA[name]
            return maps.flatten(axis).gather(-1, places.flatten(axis)).view(places.shape)
        if name in _AVERAGES:
            # Over a whole map torch takes a plain mean, which is deterministic.
            is_whole = name.startswith("adaptive") and rest[:1] in [(1,), ((1,) * _AVERAGES[name],)]
            return call(maps) if is_whole else _Separable.apply(maps, call, _AVERAGES[name])
        if name == "interpolate":
            is_nearest = options.get("mode", "nearest").startswith("nearest")
            return call(maps) if is_nearest else _Separable.apply(maps, call, maps.ndim - 2)
        if name == "pad":
            padding = rest[0] if rest else options["pad"]
            is_reflected = options.get("mode") == "reflect"
            return _Separable.apply(maps, call, len(padding) // 2) if is_reflected else call(maps)
        raise UserError(
            f"the backbone {self._backbone} uses {name}, whose gradient on CUDA is not deterministic; use "
            "--trainer.deterministic false, --video.train_backbone false, or another backbone"
        )


def _is_watched(name: str) -> bool:
    return name in _AVERAGES or name in ("interpolate", "pad") or name.startswith(_BEYOND_MENDING)


class _Separable(torch.autograd.Function):
    """A linear map that acts on each of the last axes by itself, so its gradient is one matrix product an axis."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, call: Callable[[Tensor], Tensor], axes: int) -> Tensor:
        ctx.call, ctx.sizes, ctx.dtype = call, maps.shape[-axes:], maps.dtype
        return call(maps)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        (gradient,), axes = upstream, len(ctx.sizes)
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        with torch.autocast(gradient.device.type, enabled=False):
            for axis, size in enumerate(ctx.sizes):
                # The map itself gives its matrix, from inputs that are one at a single place along the axis.
                shape = [size if other == axis else 1 for other in range(axes)]
                impulses = torch.eye(size, dtype=gradient.dtype, device=gradient.device).view(1, size, *shape)
                responses = ctx.call(impulses.expand(1, size, *ctx.sizes).contiguous())[0]
                matrix = responses.movedim(1 + axis, 1).reshape(size, responses.shape[1 + axis], -1)[..., 0]
                if axis:  # Each matrix carries the other axes' gain, which is not one where zero padding is averaged.
                    matrix = matrix / matrix[:, 0].sum()
                gradient = (gradient.movedim(axis - axes, -1) @ matrix.T).movedim(-1, axis - axes)
        return gradient.to(ctx.dtype), None, None
