"""Parameters laid end to end in one weight buffer and one gradient buffer."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Parameter

from .._errors import MismatchError
from .._options import integer
from ._engine import Copies, is_ordinary, tensor_list
from ._gradients import Gradients, Member, release_from_flat
from ._ties import dense_strides, find_owners, view_like


def _check_gradient(tensor: Tensor, name: str) -> None:
    if tensor.is_inference() or torch.is_inference_mode_enabled():
        raise ValueError(f"{name} can have no flat gradient in or from inference mode")
    if not tensor.is_leaf:
        raise ValueError(f"{name} is no leaf, so it has no gradient of its own")
    if tensor.grad is not None and not is_ordinary(tensor.grad):
        raise MismatchError(f"{name} has a sparse gradient")
    if getattr(tensor, "grad_dtype", None) not in (None, tensor.dtype):
        raise MismatchError(f"{name} is {tensor.dtype}, but has the grad_dtype {tensor.grad_dtype}")


def _checked(tensors: Iterable[Tensor], name: str, with_grads: bool) -> list[Tensor]:
    """The distinct objects in `tensors`, once all are known to be fit for flattening."""
    distinct = list({id(tensor): tensor for tensor in tensor_list(tensors, name)}.values())
    if not distinct:
        raise _EmptyError(f"{name} is empty")
    for index, tensor in enumerate(distinct):
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_wrapper or not is_ordinary(tensor.detach()):
            raise TypeError(f"{name}[{index}] is no plain strided tensor")
        if with_grads:
            _check_gradient(tensor, f"{name}[{index}]")
    return distinct


class _EmptyError(ValueError, IndexError):
    """The original fails with IndexError."""


def _refuse_overlaps(owners: list[Tensor]) -> None:
    """Tensors with gaps may interleave, as columns do, so only a dense one claims its range."""
    placed = [tensor for tensor in owners if tensor.numel() and not tensor.is_meta]
    claims = [(t.data_ptr(), t.stride() != dense_strides(t), t) for t in placed]
    claims.sort(key=lambda claim: claim[:2])
    for (start, has_gaps, one), (next_start, _, other) in itertools.pairwise(claims):
        if next_start < start + (1 if has_gaps else one.nbytes):
            raise ValueError(
                f"tensors of the shapes {tuple(one.shape)} and {tuple(other.shape)} share only "
                "part of their memory, which flattening would separate"
            )


class _Group:
    """Tensors of one dtype and device, and their filled buffer. Making it changes nothing."""

    def __init__(self, tensors: list[Tensor], chunk: int | None) -> None:
        step = integer("chunk", 0 if chunk is None else chunk) or 1
        self.tensors = tensors
        self.owners = find_owners(tensors)
        distinct = list({id(owner): owner for owner in self.owners}.values())
        _refuse_overlaps(distinct)
        *starts, used = itertools.accumulate(map(Tensor.numel, distinct), initial=0)
        start_of = dict(zip(map(id, distinct), starts, strict=True))
        self.offsets = [start_of[id(owner)] for owner in self.owners]

        self.weights = tensors[0].detach().new_empty(-(-used // step) * step)
        self.weights[used:].view(torch.uint8).zero_()  # Not every dtype can be filled.
        copies = Copies(to_new_memory=True)
        for owner, start in zip(distinct, starts, strict=True):
            copies.add(owner, view_like(self.weights, owner, start))
        copies.run()

    def views(self, buffer: Tensor) -> list[Tensor]:
        return list(map(view_like, itertools.repeat(buffer), self.tensors, self.offsets))

    def rebind(self) -> None:
        release_from_flat(self.tensors)
        for tensor, view in zip(self.tensors, self.views(self.weights), strict=True):
            tensor.data = view

    def gradients(self, flat: Parameter, buffer: Tensor) -> Gradients:
        members = zip(self.tensors, self.owners, self.views(buffer), strict=True)
        return Gradients(flat, buffer, [Member(*member) for member in members])


def _by_kind(tensors: list[Tensor]) -> dict[tuple[torch.dtype, torch.device], list[Tensor]]:
    groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return groups


def _refuse_mixture(tensors: list[Tensor]) -> None:
    kinds = [f"{dtype} on {device}" for dtype, device in _by_kind(tensors)]
    if len(kinds) > 1:
        raise MismatchError(
            f"one buffer cannot hold both {kinds[0]} and {kinds[1]}; "
            "FlatParameters keeps one for each dtype and device"
        )


class FlatParameters:
    """Flattens parameters into one buffer for each dtype and device, in order of first appearance.

    Iterating gives the buffers: each a Parameter whose `.grad` is the flat gradient. Buffers are
    padded with zeros to a multiple of `chunk` elements.
    """

    def __init__(self, params: Iterable[Tensor], chunk: int | None = None) -> None:
        tensors = _checked(params, "params", with_grads=True)
        self._groups = [_Group(alike, chunk) for alike in _by_kind(tensors).values()]
        self.buffers = [Parameter(group.weights, requires_grad=False) for group in self._groups]
        # Allocate all before changing anything. Integers have no gradients.
        pending = [
            (group, flat, torch.zeros_like(group.weights))
            for group, flat in zip(self._groups, self.buffers, strict=True)
            if flat.is_floating_point() or flat.is_complex()
        ]
        for group in self._groups:
            group.rebind()
        self._gradients = [group.gradients(flat, buffer) for group, flat, buffer in pending]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.buffers)

    def __len__(self) -> int:
        return len(self.buffers)

    def __getitem__(self, index: int) -> Parameter:
        return self.buffers[index]

    def locate(self, param: Tensor) -> tuple[Parameter, int]:
        """The buffer that holds `param`, and the offset there."""
        for group, flat in zip(self._groups, self.buffers, strict=True):
            for tensor, offset in zip(group.tensors, group.offsets, strict=True):
                if tensor is param:
                    return flat, offset
        raise KeyError("the tensor is not one of these parameters")

    def is_attached(self) -> bool:
        """Whether every parameter, and every gradient that exists, is still on the buffers."""
        return all(gradients.is_attached() for gradients in self._gradients) and all(
            tensor.is_meta or not tensor.numel() or tensor.is_set_to(view)
            for group in self._groups
            for tensor, view in zip(group.tensors, group.views(group.weights), strict=True)
        )

    def attach_grads(self) -> None:
        """Brings the flat gradients up to date, and gives each trainable parameter its view."""
        for gradients in self._gradients:
            gradients.settle(attach_all=True)

    def zero_grad(self) -> None:
        """Zeroes the flat gradients, with one operation each."""
        for gradients in self._gradients:
            gradients.zero()


def flatten_params(params: Iterable[Tensor], chunk: int | None = None) -> Parameter:
    """Moves the parameters and their gradients into two buffers: the result, and its `.grad`."""
    tensors = _checked(params, "params", with_grads=True)
    _refuse_mixture(tensors)
    return FlatParameters(tensors, chunk)[0]


def flatten_tensors(tensors: Iterable[Tensor], chunk: int | None = None) -> Tensor:
    """Moves the tensors into one buffer, which it returns. Gradients are untouched."""
    distinct = _checked(tensors, "tensors", with_grads=False)
    _refuse_mixture(distinct)
    group = _Group(distinct, chunk)
    group.rebind()
    return group.weights
