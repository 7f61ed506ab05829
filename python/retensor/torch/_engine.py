"""Copies between PyTorch's tensors: by the engine where it can reach them, or else by PyTorch."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .. import _core

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
HAS_EXCHANGE_TABLE = hasattr(Tensor, "__dlpack_c_exchange_api__")
TRANSFER_BYTES = 64 << 20
MAX_THREADS = 8

PlanKind = Literal["copy", "gather", "scatter"]
_Copy = tuple[Tensor, Tensor, str]  # The source, the target, and a name for errors.


def tensor_list(tensors: Iterable[Tensor], name: str) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{name} must be an iterable of tensors, not one tensor")
    items = list(tensors)
    for kind in set(map(type, items)) - PLAIN_TYPES:
        if not issubclass(kind, Tensor):
            raise TypeError(f"{name} must hold tensors, not {kind.__name__}")
    return items


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is nothing but strided values, on whatever device."""
    plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    return plain and not tensor.is_quantized and not tensor.is_nested


def is_watched() -> bool:
    """Whether PyTorch is tracing or transforming operations, and so must see every one."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def reach(tensors: Sequence[Tensor]) -> _core.Batch | None:
    """The tensors as the engine sees them; None if it cannot use even one."""
    if is_watched() or not PLAIN_TYPES.issuperset(map(type, tensors)):
        return None
    try:
        if HAS_EXCHANGE_TABLE:
            return _core.Batch(tensors)
        if all(t.is_cpu and is_ordinary(t) and not (t.is_neg() or t.is_conj()) for t in tensors):
            return _core.Batch([_core.Tensor(tensor.detach()) for tensor in tensors])
    except (BufferError, RuntimeError, ValueError):
        pass
    return None


def make_plan(
    kind: PlanKind,
    sources: _core.Batch | None,
    targets: _core.Batch | None,
    allow_overflow: bool = False,
) -> _core.Plan | None:
    """None if this is for PyTorch: out of reach, overlapping, or a cast that the engine lacks."""
    if sources is None or targets is None:
        return None
    threads = min(torch.get_num_threads(), MAX_THREADS)
    options = {"threads": threads, "allow_overflow": allow_overflow}
    try:
        return _core.Plan(kind, sources, targets, options)
    except (ValueError, NotImplementedError):
        return None


def mark_written(tensors: Iterable[Tensor]) -> None:
    """Lets autograd notice a write that it did not see."""
    torch.autograd.graph.increment_version(tensors)


def _finite_count(tensor: Tensor) -> int:
    values = tensor if tensor.layout is torch.strided else tensor.to_sparse().coalesce().values()
    return int((values.float() if values.element_size() == 1 else values).isfinite().sum())


class Copies:
    """Copies of whole tensors, with casts, to make together and outside autograd."""

    def __init__(self, *, to_new_memory: bool, allow_overflow: bool = False) -> None:
        self._to_new_memory = to_new_memory
        self._allow_overflow = allow_overflow
        self._sources: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._names: list[str] = []

    def add(self, source: Tensor, target: Tensor, name: str = "(unnamed)") -> None:
        self._sources.append(source)
        self._targets.append(target)
        self._names.append(name)

    def run(self) -> None:
        columns = self._sources, self._targets, self._names
        self._sources, self._targets, self._names = [], [], []
        if self._copy_by_engine(*columns, self._to_new_memory):
            return
        on_host: list[_Copy] = []
        uploads: list[_Copy] = []
        others: list[_Copy] = []
        for copy in zip(*columns, strict=True):
            source, target, _ = copy
            if not source.is_cpu or target.is_meta:
                others.append(copy)
            elif target.is_cpu:
                on_host.append(copy)
            else:
                (uploads if is_ordinary(source) and is_ordinary(target) else others).append(copy)
        with torch.no_grad():
            self._copy_on_host(on_host, self._to_new_memory)
            self.upload(uploads)
            self._copy_by_torch(others)

    def check(self, source: Tensor, result: Tensor, name: str) -> None:
        """The engine's check for overflow, for a cast that PyTorch has made."""
        if self._allow_overflow or source.dtype == result.dtype or is_watched():
            return
        # Each rank checks its own part. Other wrappers may have no values to look at.
        source, result = (getattr(t, "_local_tensor", t) for t in (source, result))
        if result.is_meta or not result.is_floating_point() or is_lazy(source):
            return
        has_values = all(
            type(t).__torch_dispatch__ is Tensor.__torch_dispatch__ for t in (source, result)
        )
        if has_values and not source.is_quantized and _finite_count(result) < _finite_count(source):
            raise OverflowError(
                f"tensor '{name}': a finite value overflows {result.dtype}; "
                "`allow_overflow=True` permits that"
            )

    def _copy_by_torch(self, copies: list[_Copy]) -> None:
        for source, target, name in copies:
            target.copy_(source)
            self.check(source, target, name)

    def _copy_by_engine(
        self,
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        names: Sequence[str],
        is_new: bool,
    ) -> bool:
        """False, with nothing copied, unless the engine can make them all."""
        if not sources:
            return True
        read = reach(sources)
        written = read and reach(targets)
        plan = make_plan("copy", read, written, self._allow_overflow)
        if not (read and written and plan):
            return False
        if is_new:
            written.ask_for_huge_pages()
        else:
            mark_written(targets)
        with contextlib.suppress(OverflowError):
            plan.run()
            return True
        # Naming thousands of tensors is worth its time only now, for the same failure's message.
        written.set_names(list(names))
        _core.Plan("copy", read, written, {}).run()
        return True

    def _copy_on_host(self, copies: list[_Copy], is_new: bool) -> None:
        sources, targets, names = ([copy[i] for copy in copies] for i in range(3))
        if not self._copy_by_engine(sources, targets, names, is_new):
            # A source may be another copy's target, so read all before writing any.
            safe = copies if is_new else [(source.clone(), to, name) for source, to, name in copies]
            self._copy_by_torch(safe)

    def upload(self, copies: list[_Copy]) -> None:
        """Packs and casts on the host, since each transfer has a high fixed cost."""
        by_kind: dict[Any, list[_Copy]] = {}
        for copy in copies:
            by_kind.setdefault((copy[1].device, copy[1].dtype), []).append(copy)
        for (device, dtype), alike in by_kind.items():
            for part in in_parts(alike, [target.nbytes for _, target, _ in alike]):
                sources, targets, names = zip(*part, strict=True)
                if len(part) == 1 and sources[0].dtype == dtype:
                    targets[0].copy_(sources[0])
                    continue
                packed = torch.empty(sum(map(Tensor.numel, targets)), dtype=dtype, device="cpu")
                places = cut(packed, targets)
                self._copy_on_host(list(zip(sources, places, names, strict=True)), True)
                torch._foreach_copy_(targets, cut(packed.to(device), targets))


def in_parts(items: Sequence[Any], sizes: Sequence[int]) -> Iterator[Sequence[Any]]:
    """Consecutive runs of at most TRANSFER_BYTES; a larger item is alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > TRANSFER_BYTES:
            yield items[start:index]
            start, total = index, 0
        total += size
    if items:
        yield items[start:]


def cut(vector: Tensor, models: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `vector` with the shapes of `models`."""
    counts = list(map(Tensor.numel, models))
    # Like `.data`, the "unsafe" split gives aliases that autograd does not connect.
    parts = vector[: sum(counts)].unsafe_split_with_sizes(counts)
    pairs = zip(parts, models, strict=True)
    return [part if model.ndim == 1 else part.view_as(model) for part, model in pairs]
