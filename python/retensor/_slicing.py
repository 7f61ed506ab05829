"""Slicing and merging in memory, by MindSpore's rules. Results are of the kind that was given."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from . import _arrays, _core
from ._layout import Layout, LayoutLike
from ._options import RunOptions, integer, integers, prepare


@dataclasses.dataclass(eq=False)
class Parameter:
    """An array of any kind, with what MindSpore's parameters carry."""

    data: Any
    name: str = "Parameter"
    requires_grad: bool = True
    layerwise_parallel: bool = False


def _data_of(value: Any) -> Any:
    return value.data if isinstance(value, Parameter) else value


def _is_meta(data: Any) -> bool:
    return _arrays.is_torch(data) and data.is_meta


def _import(value: Any, name: str) -> _core.Tensor:
    data = _data_of(value)
    if _is_meta(data):
        return _core.meta_tensor(str(data.dtype), integers(name, data.shape))
    # A new view, since a Tensor of the caller's must not take the name that merging gives it.
    tensor = _arrays.to_tensor(data, name)
    return tensor.view(tensor.dtype) if tensor is data else tensor


def _export(tensor: _core.Tensor, model: Any) -> Any:
    data = _data_of(model)
    result = data.new_empty(tensor.shape) if _is_meta(data) else _arrays.exporter_like(data)(tensor)
    return dataclasses.replace(model, data=result) if isinstance(model, Parameter) else result


def load_tensor(tensor: Any, dev_mat: Sequence[int], tensor_map: Sequence[int], rank: int) -> Any:
    """A copy of the slice of `tensor` that `rank` holds.

    Ranks count through `dev_mat` in row-major order. For each dimension, `tensor_map` has the axis
    that cuts it into equal parts, counted from the right, or -1.
    """
    cut = integers("dev_mat", dev_mat), integers("tensor_map", tensor_map), integer("rank", rank)
    return _export(_core.slice(_import(tensor, "tensor"), *cut), tensor)


def load_tensor_for_layerwise(new: Any, old: Any, rank: int, world: int) -> Any:
    """Cuts `new` down to the block of rows that `rank` loads into `old`, and returns it.

    A Parameter's data is replaced in place. Nothing happens if the two have one shape.
    """
    place = integer("rank", rank), integer("world", world, 1)
    loaded, current = _import(new, "new"), _import(old, "old")
    if loaded.shape == current.shape:
        return new
    block = _export(_core.slice_layerwise(loaded, current, *place), _data_of(new))
    if not isinstance(new, Parameter):
        return block
    new.data = block
    return new


def _item_fields(item: Any, role: str) -> list[Any]:
    """One parameter's layout, as [dev_mat, tensor_map, param_split_shape, field, shard size]."""
    if isinstance(item, list | tuple) and len(item) >= 2:
        # MindSpore's predicting strategies have the slice's shape and other things after the map.
        given = [*item[:4], *item[5:6]] if role != "predict" else list(item[:2])
        return [*given, *[(), 0, 0][len(given) - 2 :]]
    if isinstance(item, Mapping):
        dev_mat = item.get("dev_mat", item.get("dev_matrix"))
        rest = {"tensor_map": None, "param_split_shape": (), "field": 0, "opt_weight_shard_size": 0}
        return [dev_mat, *(item.get(key, default) for key, default in rest.items())]
    if hasattr(item, "dev_matrix"):  # The message that build_searched_strategy() gives.
        maps = [list(wrapper.dim) for wrapper in item.tensor_map]
        return [
            list(item.dev_matrix[0].dim),
            maps[0] if len(maps) == 1 else [axes for axes in maps if axes],
            [rows for wrapper in item.param_split_shape[:1] for rows in wrapper.dim],
            item.field,
            item.opt_weight_shard_size,
        ]
    raise TypeError(f"{role} must give [dev_mat, tensor_map, ...] for a name, not {item!r}")


def _layout_for(name: str, strategy: Any, role: str) -> _core.LayoutHandle | None:
    if not isinstance(strategy, Mapping | Layout | str | os.PathLike | None):
        raise TypeError(f"{role} must be a dict, a Layout or a path, not {type(strategy).__name__}")
    if strategy is None or strategy == {}:
        return None
    if not isinstance(strategy, Mapping) or strategy.keys() & {"mesh", "parallel_layout_item"}:
        return Layout(strategy)._handle
    if name not in strategy:
        raise KeyError(f"{role} has no parameter {name!r}")
    dev_mat, tensor_map, split_shape, field, shard_size = _item_fields(strategy[name], role)
    tuple_sizes = []
    if isinstance(tensor_map, list | tuple) and any(
        isinstance(v, list | tuple) for v in tensor_map
    ):
        groups = [axes if isinstance(axes, list | tuple) else [axes] for axes in tensor_map]
        tensor_map, tuple_sizes = [v for axes in groups for v in axes], list(map(len, groups))
    return _core.strategy(
        name,
        integers(f"{role}: dev_mat", dev_mat),
        integers(f"{role}: tensor_map", tensor_map),
        integers(f"{role}: tensor_map", tuple_sizes),
        integers(f"{role}: param_split_shape", split_shape),
        integer(f"{role}: field", field),
        integer(f"{role}: opt_weight_shard_size", shard_size, -1),
    )


def _merge(slices: Any, strategies: dict[str, Any], rank: int, replicas: str) -> Any:
    if not isinstance(slices, list | tuple):
        raise TypeError(f"slices must be a list or a tuple, not {type(slices).__name__}")
    if not slices:
        raise ValueError("slices must not be empty")
    tensors = _core.Batch([_import(part, f"slices[{i}]") for i, part in enumerate(slices)])
    names = [part.name if isinstance(part, Parameter) else Parameter.name for part in slices]
    tensors.set_names(names)
    train, predict = (_layout_for(names[0], given, role) for role, given in strategies.items())
    options = prepare({"replicas": replicas}, RunOptions)
    merged = _core.merge_and_split(tensors, train, predict, rank, options)
    return None if merged is None else _export(merged, slices[0])


def merge_sliced_parameter(
    slices: Sequence[Any],
    strategy: LayoutLike | None = None,
    *,
    replicas: Literal["compare", "first"] = "compare",
) -> Any:
    """The whole of a Parameter from every rank's slice, with the first one's name and flags.

    With no `strategy`, slices are joined along their first dimension. A strategy is a Layout, a
    file, or a dict from names to `[dev_mat, tensor_map, param_split_shape, field]`.
    """
    return _merge(slices, {"strategy": strategy, "predict": None}, 0, replicas)


def merge_and_split(
    slices: Sequence[Any],
    train: LayoutLike | None,
    predict: LayoutLike | None,
    rank: int,
    *,
    replicas: Literal["compare", "first"] = "compare",
) -> Any:
    """What `rank` holds under `predict` of the Parameter that `train` cut into `slices`.

    The whole is never made. The result is None if the rank's pipeline stage lacks the parameter.
    """
    return _merge(slices, {"train": train, "predict": predict}, integer("rank", rank), replicas)
