"""Python imports this as a lane process starts. It replaces the one function of torch that needs a kernel's result.

Lightning sends its log folder with `broadcast_object_list`, whose receivers add up the lengths on the device.
"""

import pickle
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _replace_object_broadcast(dist: Any) -> None:
    original = dist.broadcast_object_list

    def broadcast_object_list(
        object_list: list[Any], src: int | None = None, group: Any = None, **options: Any
    ) -> None:
        import torch

        if dist.get_backend(group) != "nccl" or options:
            return original(object_list, src, group, **options)
        content = torch.frombuffer(bytearray(pickle.dumps(object_list)), dtype=torch.uint8)
        size = torch.tensor([len(content)]).cuda()
        dist.broadcast(size, src or 0, group)
        content = (content if dist.get_rank() == (src or 0) else content.new_zeros(size.tolist())).cuda()
        dist.broadcast(content, src or 0, group)
        object_list[:] = pickle.loads(bytes(content.tolist()))
        return None

    dist.broadcast_object_list = broadcast_object_list


class _AfterImport:
    @classmethod
    def find_spec(cls, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch.distributed":
            return None
        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _replace_object_broadcast(module))
        return spec


sys.meta_path.insert(0, _AfterImport)
