"""What `load_into` reads from: a checkpoint, or tensors in memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _arrays, _core
from .._checkpoint import Source, handle_of
from .._options import LoadOptions, integers, prepare, text
from .._report import log_notes
from ._engine import Copies, reach
from ._shards import Shard, is_dtensor

_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64", "C128": "complex128",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip


class Entry(NamedTuple):
    dtype: torch.dtype | None  # None if PyTorch has no such dtype, or the value is no tensor.
    shape: tuple[int, ...]


class Read(NamedTuple):
    """Fill `target` from the tensor `name`, or from the box round `shard`."""

    name: str
    target: Tensor
    shard: Shard | None


def _entry_of(tensor: _core.Tensor) -> Entry:
    shape = tensor.shape
    if tensor.dtype == "F4" and shape:  # PyTorch counts pairs.
        shape = (*shape[:-1], shape[-1] // 2)
    return Entry(getattr(torch, _DTYPES.get(tensor.dtype, "none"), None), shape)


class FileSource:
    def __init__(self, src: Source, options: Mapping[str, Any], **place: Any) -> None:
        self._options, self._place = options, place
        self._handle = handle_of(src, self._prepared())
        tensors, _ = _core.load(self._handle, True, self._prepared())
        self.entries = {name: _entry_of(tensor) for name, tensor in tensors.items()}

    def _prepared(self) -> dict[str, Any]:
        return prepare(self._options, LoadOptions, **self._place)

    def in_memory(self, name: str) -> Any:
        return None

    def can_fill(self, targets: list[Tensor]) -> bool:
        return reach(targets) is not None

    def read(self, reads: list[Read], to_new_memory: bool) -> None:
        if not reads:
            return
        targets = reach([read.target for read in reads])
        if targets is None:
            raise NotImplementedError("a checkpoint cannot be read while PyTorch is tracing")
        if to_new_memory:
            targets.ask_for_huge_pages()
        places = [
            (text("name", name), integers("start", shard.start) if shard else None)
            for name, _, shard in reads
        ]
        log_notes(_core.load_into(self._handle, targets, places, self._prepared())["notes"])


def _named_values(tree: Mapping[Any, Any], prefix: str, out: dict[str, Any]) -> None:
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and not name.endswith("_extra_state"):
            _named_values(value, f"{name}.", out)
        elif name in out:
            raise ValueError(f"the source has two values named {name}")
        elif not isinstance(value, Tensor | bytes) and _arrays.is_array(value):
            out[name] = _arrays.to_torch(_arrays.to_tensor(value, name))
        else:
            out[name] = value


class MemorySource:
    def __init__(self, src: Mapping[Any, Any], options: Mapping[str, Any], **place: Any) -> None:
        given = {key for key, value in {**options, **place}.items() if value is not None}
        for name in given - {"allow_overflow"}:
            raise TypeError(f"{name} is for checkpoints, and src is a dict")
        self._allow_overflow = bool(options.get("allow_overflow"))
        self._values: dict[str, Any] = {}
        _named_values(src, "", self._values)
        self.entries = {
            name: Entry(value.dtype, tuple(value.shape))
            if isinstance(value, Tensor)
            else Entry(None, ())
            for name, value in self._values.items()
        }

    def in_memory(self, name: str) -> Any:
        return self._values[name]

    def can_fill(self, targets: list[Tensor]) -> bool:
        return True

    def read(self, reads: list[Read], to_new_memory: bool) -> None:
        copies = Copies(to_new_memory=to_new_memory, allow_overflow=self._allow_overflow)
        for name, target, shard in reads:
            source = self._values[name].detach()
            if shard and is_dtensor(source):
                source = source.to_local()
            elif shard:
                source = shard.box_of(source)
            copies.add(source if source.dim() == target.dim() else source[0], target, name)
        copies.run()
