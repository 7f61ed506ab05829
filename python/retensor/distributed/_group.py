"""A process group as the library's transport."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _core

# Apart from the tags that the caller's own messages are likely to have.
_TAG = 0x7274
_UNANSWERED_TAG = _TAG + 1
# What the other ranks raise for one rank's exception. Any other becomes a RuntimeError.
_KINDS = (ValueError, TypeError, NotImplementedError, MemoryError, OSError)


class Group:
    """`None` stands for the default group."""

    def __init__(self, group: Any) -> None:
        self.rank: int = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of `group`")
        backends = str(dist.get_backend_config(group))
        if "cpu:" not in backends:
            raise NotImplementedError(
                f"the group ({backends}) cannot send host memory; "
                "pass `group=torch.distributed.new_group(backend='gloo')`"
            )
        self._group = dist.group.WORLD if group is None else group
        self.size: int = self._group.size()

    def transport(self) -> _core.TransportHandle:
        return _core.transport(self._exchange, self.rank, self.size)

    def _exchange(self, sends: _core.Messages, receives: _core.Messages) -> None:
        with self._talking():
            requests = [
                start([torch.frombuffer(memory, dtype=torch.uint8)], peer, _TAG)
                for start, messages in ((self._group.recv, receives), (self._group.send, sends))
                for peer, memory in messages
            ]
            for request in requests:
                request.wait()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        """Makes the ranks that wait for this one fail too, and drops messages that are under way.

        Gloo has no call for that, but closes all of a group's connections when a wait times out.
        """
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                request = self._group.recv([torch.empty(1, device="cpu")], peer, _UNANSWERED_TAG)
                request.wait(timedelta(milliseconds=1))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises on every rank if the block does on any, so that none goes on to wait in vain."""
        try:
            yield
        except Exception as error:
            self._first_failure(error)
            raise
        if failure := self._first_failure(None):
            raise failure

    def any(self, claim: bool) -> bool:
        return self._first_with(claim) < self.size

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            with self._talking():
                yield
        except RuntimeError as lost:
            message = f"rank {self.rank} lost contact with the others: {lost}"
            raise ConnectionError(message) from None

    def _first_with(self, claim: bool) -> int:
        """The lowest rank whose claim is true, or else the group's size."""
        first = torch.tensor([self.rank if claim else self.size], device="cpu")
        with self._asking():
            dist.all_reduce(first, dist.ReduceOp.MIN, self._group)
        return int(first)

    def _first_failure(self, error: Exception | None) -> Exception | None:
        rank = self._first_with(error is not None)
        if rank == self.size:
            return None
        kind: type[Exception] = next((k for k in _KINDS if isinstance(error, k)), RuntimeError)
        told = [kind(f"rank {rank}: {error}")]
        with self._asking():
            source = dist.get_global_rank(self._group, rank)
            dist.broadcast_object_list(told, source, self._group, torch.device("cpu"))
        return told[0]
