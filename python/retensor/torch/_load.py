"""Loads a checkpoint into a module. Everything is checked before anything is changed."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from .._checkpoint import Checkpoint, Source
from .._errors import MismatchError
from .._jobs import check_rank
from .._layout import LayoutLike
from .._options import LoadOptions
from ._engine import PLAIN_TYPES, Copies, in_parts, mark_written
from ._replace import Held, Policy, Replacement, census, choose_policy, replace_all
from ._shards import Shard, is_dtensor
from ._sources import FileSource, MemorySource, Read
from ._ties import find_owners

if TYPE_CHECKING:
    from typing_extensions import Unpack


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Load(NamedTuple):
    """The source's tensor `name` goes to `tied`: the objects on one weight, its own first."""

    name: str
    tied: list[Held]
    shard: Shard | None

    @property
    def tensor(self) -> Tensor:
        return self.tied[0].tensor

    @property
    def local(self) -> Tensor:
        return self.tensor._local_tensor if self.shard else self.tensor


class _Loader:
    def __init__(self, module: Module, source: FileSource | MemorySource, assign: bool) -> None:
        self._module, self._source, self._assign = module, source, assign
        # Only the module knows its names, since wrappers hide themselves in hooks.
        self._state = module.state_dict(keep_vars=True) if isinstance(module, Module) else {}
        self._held = census(module)
        self._loads: list[_Load] = []
        self._extra_states: list[str] = []

    def match(self, strict: bool) -> IncompatibleKeys:
        """Pairs names with weights, and raises one error for all that does not fit."""
        entries = self._source.entries
        own = {name: t for name, t in self._state.items() if id(t) in self._held}
        names_by_weight: dict[int, list[str]] = {}
        for name, owner in zip(own, find_owners(list(own.values()), False), strict=True):
            names_by_weight.setdefault(id(owner), []).append(name)

        missing, faults = [], []
        for names in names_by_weight.values():
            found = [name for name in names if name in entries]
            faults += [fault for name in found if (fault := self._fault(name, own[name]))]
            if found:  # Of tied names, the last wins.
                tied = {id(own[name]): self._held[id(own[name])] for name in [found[-1], *names]}
                self._add_load(found[-1], list(tied.values()))
            else:
                missing += names
        for name in (name for name in self._state if name not in own):
            if name not in entries:
                missing.append(name)
            elif name.rpartition(".")[2] == "_extra_state":
                self._extra_states.append(name)
            else:
                faults.append(f"{name} is made by a state_dict hook, and is held nowhere")

        keys = IncompatibleKeys(missing, [name for name in entries if name not in self._state])
        for kind, names in zip(("Unexpected", "Missing"), reversed(keys), strict=True):
            if strict and names:
                listed = ", ".join(f'"{name}"' for name in names)
                faults.insert(0, f"{kind} key(s) in state_dict: {listed}.")
        if faults:
            title = f"Error(s) in loading state_dict for {type(self._module).__name__}:"
            raise MismatchError("\n\t".join([title, *faults]))
        return keys

    def _add_load(self, name: str, tied: list[Held]) -> None:
        tensor = tied[0].tensor
        shard = Shard(tensor, name) if is_dtensor(tensor) else None
        if tensor.is_meta and not self._assign:
            warnings.warn(
                f"{name} is on meta, so loading it does nothing; pass assign=True", stacklevel=4
            )
        elif shard is None or shard.is_here:
            self._loads.append(_Load(name, tied, shard))

    def _fault(self, name: str, tensor: Tensor) -> str | None:
        dtype, shape = self._source.entries[name]
        value = self._source.in_memory(name)
        if dtype is None:
            return f"{name} is no tensor that PyTorch can hold"
        if not is_lazy(tensor) and shape != tensor.shape and (shape, tensor.dim()) != ((1,), 0):
            return (
                f"size mismatch for {name}: copying a param with shape {torch.Size(shape)} from "
                f"checkpoint, the shape in current model is {tensor.shape}."
            )
        if (
            self._assign
            and tensor.requires_grad
            and not (dtype.is_floating_point or dtype.is_complex)
        ):
            return f"{name} requires a gradient, so it cannot be assigned {dtype}"
        if value is not None and value.is_meta and not (self._assign or tensor.is_meta):
            return f"{name} is on meta in the source, and has no values"
        if is_dtensor(value) and (not is_dtensor(tensor) or value.placements != tensor.placements):
            return f"{name} is a DTensor with other placements than the module's"
        return None

    def _stage(self, loads: Sequence[_Load], keep_dtype: bool) -> list[Tensor]:
        """The local part of each tensor, on new host memory or where the source has it."""
        values, reads = [], []
        for name, tied, shard in loads:
            dtype, shape = self._source.entries[name]
            tensor, value = tied[0].tensor, self._source.in_memory(name)
            shape = shape if is_lazy(tensor) else tensor.shape
            if value is not None and keep_dtype and shard is None:
                values.append(value.detach() if value.shape == shape else value.detach()[0])
            elif is_dtensor(value):
                values.append(value.detach().to_local())
            else:
                dtype = dtype if keep_dtype else tensor.dtype
                values.append(
                    torch.empty(shard.extent if shard else shape, dtype=dtype, device="cpu")
                )
                reads.append(Read(name, values[-1], shard))
        self._source.read(reads, to_new_memory=True)
        boxes = {id(read.target): read.shard for read in reads if read.shard}
        return [boxes[id(value)].of_box(value) if id(value) in boxes else value for value in values]

    def _stream(self, loads: list[_Load]) -> None:
        direct = [load for load in loads if self._is_direct(load)]
        if not self._source.can_fill([load.local for load in direct]):
            direct = [load for load in direct if self._source.can_fill([load.local])]
        mark_written(
            [load.tensor for load in direct] + [load.local for load in direct if load.shard]
        )
        self._source.read([Read(load.name, load.local, load.shard) for load in direct], False)

        done = {load.name for load in direct}
        rest = [load for load in loads if load.name not in done]
        sizes = [0 if is_lazy(load.tensor) else load.local.nbytes for load in rest]
        for part in in_parts(rest, sizes):
            _copy_staged(part, self._stage(part, keep_dtype=False))

    def _is_direct(self, load: _Load) -> bool:
        is_box = load.shard is None or load.shard.is_box
        return is_box and not is_lazy(load.tensor) and load.local.is_cpu

    def _has_own_way(self, load: _Load) -> bool:
        """Whether a subclass on either side may have something to say in `module_load`."""
        value = self._source.in_memory(load.name)
        kinds = {type(load.tensor), Tensor if value is None else type(value)}
        return not kinds <= PLAIN_TYPES and not load.shard and not is_lazy(load.tensor)

    def _replacement_for(self, load: _Load, value: Tensor, policy: Policy) -> Tensor:
        old = load.tensor
        if load.shard:
            mesh = old.device_mesh
            return type(old).from_local(
                value.to(mesh.device_type),
                mesh,
                old.placements,
                shape=old.shape,
                stride=old.stride(),
            )
        if policy != "swap" or not self._has_own_way(load):
            return value
        # module_load may write into the tensor that it is called on, and a later one may fail.
        receiver = old if self._assign else _stand_in(old)
        new = receiver.module_load(value, assign=self._assign)
        if new is receiver or new is value:
            raise RuntimeError(f"module_load of {load.name} must detach an input that it returns")
        return new

    def run(self, policy: Policy, atomic: bool) -> None:
        def is_replaced(load: _Load) -> bool:
            if is_lazy(load.tensor):
                return False
            return self._assign or (policy == "swap" and self._has_own_way(load))

        replaced = [load for load in self._loads if is_replaced(load)]
        extra_states = list(map(self._extra_state, self._extra_states))
        changes = []
        for load, value in zip(replaced, self._stage(replaced, keep_dtype=True), strict=True):
            new = self._replacement_for(load, value, policy)
            own_policy: Policy = "swap" if policy == "swap" else "overwrite"
            changes += [Replacement(held, new, None, own_policy) for held in load.tied]
        copied = [load for load in self._loads if not is_replaced(load)]
        staged = self._stage(copied, keep_dtype=False) if atomic else []
        if changes:
            replace_all(self._module, changes)
        if atomic:
            _copy_staged(copied, staged)
        else:
            self._stream(copied)
        for name, value in zip(self._extra_states, extra_states, strict=True):
            self._module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)

    def _extra_state(self, name: str) -> Any:
        if isinstance(self._source, MemorySource):
            return self._source.in_memory(name)
        dtype, shape = self._source.entries[name]
        value = torch.empty(shape, dtype=dtype, device="cpu")
        self._source.read([Read(name, value, None)], to_new_memory=True)
        return value


def _copy_staged(loads: Sequence[_Load], values: list[Tensor]) -> None:
    copies = Copies(to_new_memory=False)
    for load, value in zip(loads, values, strict=True):
        if is_lazy(load.tensor):
            load.tensor.materialize(value.shape)
        copies.add(value, load.local, load.name)
    mark_written([load.tensor for load in loads if load.shard])
    copies.run()


def _stand_in(tensor: Tensor) -> Tensor:
    """A copy of `tensor` with its class and attributes."""
    copy = tensor.detach().clone()
    if type(copy) is not type(tensor):
        copy = Tensor._make_subclass(type(tensor), copy, tensor.requires_grad)
    for name in vars(tensor).keys() - vars(copy).keys():
        vars(copy)[name] = vars(tensor)[name]
    return copy


def load_into(
    module: Module,
    src: Source | Mapping[str, Any],
    strict: bool = True,
    assign: bool = False,
    policy: Policy | None = None,
    *,
    atomic: bool = False,
    layout: LayoutLike | None = None,
    rank: int | None = None,
    **options: Unpack[LoadOptions],
) -> IncompatibleKeys:
    """Like `module.load_state_dict`, but streams a checkpoint into the module's own memory.

    A DTensor reads only its local shard; with `layout` and `rank`, so does a plain tensor. `src`
    may be a state dict too. `atomic=True` reads everything before writing anything.
    """
    check_rank(layout, rank)
    chosen = choose_policy(policy)
    source = (
        MemorySource(src, options, layout=layout, rank=rank)
        if isinstance(src, Mapping) and not isinstance(src, Checkpoint)
        else FileSource(src, options, layout=layout, rank=rank)
    )
    loader = _Loader(module, source, assign)
    keys = loader.match(strict)
    with torch.no_grad():
        loader.run(chosen, atomic)
    for child in reversed(list(module.modules())):
        for hook in child._load_state_dict_post_hooks.values():
            hook(child, keys)
    return keys
