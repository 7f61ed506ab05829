"""Keeps a flat gradient true, whatever `zero_grad` and `backward` do to the views on it.

Two hooks on each parameter do that. Before the first accumulation of a backward pass, the buffer
is made to agree with every `.grad`. After each accumulation, a gradient that autograd put
elsewhere is moved into the buffer.
"""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook


class Member:
    """A parameter, and its view of the flat gradient.

    A second object on one weight hands its gradient to the owner, which alone has the sum.
    """

    def __init__(self, param: Tensor, owner: Tensor, view: Tensor) -> None:
        self.param, self.owner, self.view = param, owner, view
        self._distance = view.storage_offset() * view.element_size()

    def has_left(self, flat: Tensor) -> bool:
        """Addresses are relative, since `share_memory_()` moves the whole buffer."""
        distance = self.param.data_ptr() - flat.data_ptr()
        return bool(distance != self._distance and self.param.numel())

    def adopt_grad(self) -> None:
        grad = self.param.grad
        if grad is self.view:
            return
        values = grad.detach()
        self.view.copy_(values.to_dense() if values.is_sparse else values)
        if not grad.requires_grad and not grad.is_sparse:  # Others need those as they are.
            self.param.grad = self.view


class Gradients:
    def __init__(self, flat: Tensor, buffer: Tensor, members: list[Member]) -> None:
        self._flat, self._buffer = flat, buffer
        self._owners = {id(m.param): m for m in members if m.owner is m.param}
        self._sharers = {id(m.param): m for m in members if m.owner is not m.param}
        self._backward_pass = -1
        self._handles: list[Any] = []
        flat.grad = buffer
        for member in self._sharers.values():
            grad, owner_grad = member.param.grad, member.owner.grad
            if (
                grad is not None
                and owner_grad is not None
                and grad.data_ptr() == owner_grad.data_ptr()
            ):
                member.param.grad = None
        self.settle(attach_all=True)
        for member in members:
            self._add_hooks(member.param)

    def _add_hooks(self, param: Tensor) -> None:
        was_trainable = param.requires_grad
        param.requires_grad_(True)  # A frozen parameter takes no hooks, but may thaw.
        self._handles.append(param.register_hook(unserializable_hook(lambda _: self._before())))
        self._handles.append(param.register_post_accumulate_grad_hook(_AfterHook(self)))
        param.requires_grad_(was_trainable)

    def release(self, reason: str | None) -> None:
        """Stops following the parameters, with a warning if there is a `reason`."""
        if self._handles and reason:
            warnings.warn(f"{reason}, so its flat buffer no longer follows the model", stacklevel=2)
        while self._handles:
            self._handles.pop().remove()

    def is_attached(self) -> bool:
        return bool(self._handles) and all(
            member.param.grad is None or member.param.grad is member.view
            for member in self._owners.values()
        )

    def zero(self) -> None:
        self._flat.grad = None
        for member in (*self._owners.values(), *self._sharers.values()):
            member.param.grad = None if member.param.grad is not member.view else member.view
        self._restore_flat_grad()
        self._attach_missing()

    def settle(self, attach_all: bool) -> None:
        """Makes the buffer agree with every `.grad`, with zeros for None."""
        with torch.no_grad():
            self._restore_flat_grad()
            missing = [m.view for m in self._owners.values() if m.param.grad is None]
            if len(missing) == len(self._owners):
                self._buffer.zero_()
            elif missing:
                torch._foreach_zero_(missing)
            for member in self._owners.values():
                if member.param.grad is not None:
                    member.adopt_grad()
            for member in self._sharers.values():
                self._hand_over(member)
        if attach_all:
            self._attach_missing()

    def _restore_flat_grad(self) -> None:
        """An optimizer over the flat parameter drops its gradient in order to zero it."""
        if self._flat.grad is None:
            self._buffer.zero_()
        self._flat.grad = self._buffer

    def _attach_missing(self) -> None:
        for member in self._owners.values():
            if member.param.grad is None and member.param.requires_grad:
                member.param.grad = member.view

    def _hand_over(self, sharer: Member) -> None:
        if sharer.param.grad is not None:
            sharer.view.add_(sharer.param.grad.detach())
            sharer.param.grad = None
            sharer.owner.grad = self._owners[id(sharer.owner)].view

    def _before(self) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass == self._backward_pass:
            return
        self._backward_pass = backward_pass
        if any(member.has_left(self._flat) for member in self._owners.values()):
            self.release("a flattened parameter has been converted or rebound")
            return
        # An unused parameter keeps None, so that optimizers skip it as usual. But among several
        # ranks another may have used it, and then its gradient arrives through the buffer.
        self.settle(attach_all=_has_peers())

    def after(self, param: Tensor) -> None:
        if id(param) in self._sharers:
            self._hand_over(self._sharers[id(param)])
        elif param.grad is not None:
            self._owners[id(param)].adopt_grad()


class _AfterHook:
    """Holds its Gradients weakly, since the collector cannot see a cycle through such a hook."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = weakref.ref(gradients)

    def __call__(self, param: Tensor) -> None:
        if gradients := self.gradients():
            gradients.after(param)


def _has_peers() -> bool:
    group = torch.distributed
    return bool(group.is_available() and group.is_initialized() and group.get_world_size() > 1)


def release_from_flat(tensors: Iterable[Tensor], reason: str | None = None) -> None:
    """Lets go of the flat gradients that follow any of `tensors`."""
    for tensor in tensors:
        if not (hooks := tensor._post_accumulate_grad_hooks):
            continue
        for hook in list(hooks.values()):
            if isinstance(hook, _AfterHook) and (gradients := hook.gradients()):
                gradients.release(reason)
