"""Gives a module's tensors new memory under one of the three policies, and keeps their ties."""

import contextlib
import copyreg
import weakref
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ._engine import PLAIN_TYPES
from ._gradients import release_from_flat

Policy: TypeAlias = Literal["set_data", "overwrite", "swap"]


def choose_policy(policy: Policy | None) -> Policy:
    if policy is None:
        if torch.__future__.get_swap_module_params_on_conversion():
            return "swap"
        overwrite = torch.__future__.get_overwrite_module_params_on_conversion()
        return "overwrite" if overwrite else "set_data"
    if policy not in get_args(Policy):
        raise ValueError(f"policy must be 'set_data', 'overwrite', 'swap' or None, not {policy!r}")
    return policy


class Held(NamedTuple):
    """A tensor object, and every slot of the module that holds it."""

    tensor: Tensor
    name: str
    is_parameter: bool
    slots: list[tuple[dict[str, Tensor | None], str]]


def census(module: Module) -> dict[int, Held]:
    """The module's parameters and buffers, by the id of each."""
    if not isinstance(module, Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    held: dict[int, Held] = {}
    for prefix, child in module.named_modules():
        for table in (child._parameters, child._buffers):
            for key, tensor in table.items():
                if tensor is None:
                    continue
                if id(tensor) not in held:
                    name = f"{prefix}.{key}" if prefix else key
                    is_parameter = table is child._parameters or isinstance(tensor, Parameter)
                    held[id(tensor)] = Held(tensor, name, is_parameter, [])
                held[id(tensor)].slots.append((table, key))
    return held


def _is_wrapper(tensor: Tensor) -> bool:
    if type(tensor) in PLAIN_TYPES:
        return False
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    return bool(is_fake or is_traceable_wrapper_subclass(tensor))


def policy_for(old: Tensor, new: Tensor, policy: Policy) -> Policy:
    """What PyTorch allows: `.data` can neither cross to or from meta, nor reach into a wrapper."""
    if _is_wrapper(old) and policy == "set_data":
        return "swap"
    if policy == "set_data" and not torch._has_compatible_shallow_copy_type(old, new):
        return "overwrite"
    return policy


def _successor(old: Tensor, data: Tensor) -> Tensor:
    """A new object on `data`, with the class, attributes and requires_grad of `old`."""
    if type(data) not in PLAIN_TYPES or _is_wrapper(old):
        if isinstance(old, Parameter):
            return Parameter(data, old.requires_grad)
        return data.detach().requires_grad_(old.requires_grad)
    new = Tensor._make_subclass(type(old), data, old.requires_grad)
    vars(new).update(vars(old))
    return new


def _why_unswappable(tensor: Tensor, holders: int) -> str | None:
    if weakref.getweakrefs(tensor):
        return "it has a weak reference"
    if tensor._use_count() == holders + 1 and tensor.is_leaf and tensor.requires_grad:
        # Its accumulator is tolerated. If that is the extra holder, asking for it adds no other.
        accumulator = torch.autograd.graph.get_gradient_edge(tensor)
        holders += accumulator.node is not None
    return "a view or a graph holds it" if tensor._use_count() > holders else None


class Replacement(NamedTuple):
    held: Held
    data: Tensor
    grad: Tensor | None
    policy: Policy


def _check_swap(change: Replacement) -> None:
    old, name = change.held.tensor, change.held.name
    if reason := _why_unswappable(old, 1):
        raise RuntimeError(f"Couldn't swap {name}: {reason}")
    if change.grad is not None and (reason := _why_unswappable(old.grad, 2)):
        raise RuntimeError(f"Couldn't swap {name}.grad: {reason}")
    slots_of = copyreg._slotnames  # type: ignore[attr-defined]
    if set(slots_of(type(old))) != set(slots_of(type(_successor(old, change.data)))):
        raise RuntimeError(f"Couldn't swap {name}: its replacement has other slots")


def _swap(old: Tensor, change: Replacement, swapped_grads: set[int]) -> None:
    grad, old.grad = old.grad, None
    torch.utils.swap_tensors(old, _successor(old, change.data))
    if change.grad is None:
        return
    if id(grad) not in swapped_grads and grad._use_count() == 1:
        swapped_grads.add(id(grad))
        torch.utils.swap_tensors(grad, _successor(grad, change.grad))
    old.grad = grad


def _commit(change: Replacement, swapped_grads: set[int]) -> Tensor:
    old = change.held.tensor
    if change.policy == "swap":
        _swap(old, change, swapped_grads)
        return old
    if change.policy == "set_data":
        old.data = change.data
        if change.grad is not None:
            old.grad.data = change.grad
        return old
    new = _successor(old, change.data)
    if change.grad is not None:
        new.grad = change.grad.detach().requires_grad_(old.grad.requires_grad)
    for table, key in change.held.slots:
        table[key] = new
    return new


@contextlib.contextmanager
def _recurrent_weights_unlisted(module: Module) -> Iterator[None]:
    """Recurrent layers list their weights, with weak references that would forbid a swap."""
    layers = [child for child in module.modules() if isinstance(child, torch.nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._init_flat_weights()


def replace_all(module: Module, changes: list[Replacement]) -> list[Tensor]:
    """Makes every change or none, and returns the objects that the module then holds."""
    with _recurrent_weights_unlisted(module):
        for change in changes:
            if change.policy == "swap":
                _check_swap(change)
        release_from_flat(
            (change.held.tensor for change in changes), "a flattened parameter is being replaced"
        )
        swapped_grads: set[int] = set()
        return [_commit(change, swapped_grads) for change in changes]
