"""Which part of a whole tensor a DTensor holds on this rank."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Indices = Sequence[int]


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _share(indices: Indices, placement: Any, parts: int, part: int) -> Indices:
    if not hasattr(placement, "split_factor"):
        size = -(-len(indices) // parts)
        return indices[part * size : (part + 1) * size]
    # A strided shard's rule has changed between releases, so ask it.
    line = torch.tensor(indices, device="cpu").view(*[1] * placement.dim, -1)
    shards, _ = placement._split_tensor(line, parts, with_padding=False)
    return list(shards[part].flatten().tolist())


def _runs_of(indices: Indices) -> list[int]:
    if isinstance(indices, range):
        return [indices.start, len(indices)] if indices else []
    runs: list[int] = []
    for index in indices:
        if runs and runs[-2] + runs[-1] == index:
            runs[-1] += 1
        else:
            runs += [index, 1]
    return runs


class Shard:
    """The indices along each dimension that are here, and the smallest box round them."""

    def __init__(self, tensor: Any, name: str) -> None:
        mesh = tensor.device_mesh
        coordinate = mesh.get_coordinate()
        self.is_here = coordinate is not None
        self._indices: list[Indices] = [range(size) for size in tensor.shape]
        for axis, placement in enumerate(tensor.placements):
            if placement.is_partial():
                raise NotImplementedError(f"{name} has the placement {placement}")
            if self.is_here and not placement.is_replicate():
                whole = self._indices[placement.dim]
                part = _share(whole, placement, mesh.size(axis), coordinate[axis])
                self._indices[placement.dim] = part
        self.start = [indices[0] if indices else 0 for indices in self._indices]
        self.extent = [indices[-1] + 1 - indices[0] if indices else 0 for indices in self._indices]
        self.is_box = self.extent == list(map(len, self._indices))

    def runs(self) -> list[list[int]]:
        """For each dimension: a start and a length, another start and length, and so on."""
        return [_runs_of(indices) for indices in self._indices]

    def of_box(self, box: Tensor) -> Tensor:
        for dim, indices in enumerate(self._indices):
            if len(indices) != self.extent[dim]:
                box = box.index_select(dim, torch.tensor(indices, device=box.device) - indices[0])
        return box

    def box_of(self, whole: Tensor) -> Tensor:
        ends = map(sum, zip(self.start, self.extent, strict=True))
        return whole[tuple(map(slice, self.start, ends))]
