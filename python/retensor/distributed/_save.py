"""The collective save."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import _core
from .._containers import children_of
from .._jobs import tree_to_save
from .._layout import Layout, Path
from .._options import SaveOptions, prepare
from .._report import Report, make_report
from ..torch._shards import is_dtensor
from ..tree import flatten
from ._group import Group
from ._reshard import reshard

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _named_leaves(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    children = children_of(node)
    if children is None:
        yield ".".join(path), node
        return
    for key, child in children.by_key.items():
        yield from _named_leaves(child, (*path, str(key)))


def _by_name(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, leaf in _named_leaves(tree, ()):
        if name in leaves:
            raise ValueError(f"two leaves of the tree are named {name!r}")
        leaves[name] = leaf
    return leaves


def _by_rows(tensors: dict[str, Any], ranks: int) -> dict[str, Any]:
    scalars = [name for name, tensor in tensors.items() if not tensor.shape]
    rules = [{"match": glob.escape(name), "split": []} for name in scalars]
    return {"mesh": {"dp": ranks}, "tensors": [*rules, {"match": "*", "split": ["dp"]}]}


def save(tree: Any, dst: Path, *, group: Any = None, **options: Unpack[SaveOptions]) -> Report:
    """Saves one checkpoint, whole or not at all, of which each rank writes its own files.

    `tree` has this rank's slices under `layout`; or with none, the whole model. A tree with
    DTensors is first resharded to `layout`, or else to rows, and is saved as a flat dict.
    """
    ranks = Group(group)
    with ranks.together():
        prepared = prepare(options, SaveOptions)
        has_dtensors = any(map(is_dtensor, flatten(tree)[0]))
    if ranks.any(has_dtensors):
        with ranks.together():
            leaves = _by_name(tree)
            tensors = {name: leaf for name, leaf in leaves.items() if hasattr(leaf, "shape")}
            others = {name: leaf for name, leaf in leaves.items() if name not in tensors}
            given = options.get("layout")
            layout = Layout(_by_rows(tensors, ranks.size) if given is None else given)
            prepared["layout"] = layout._handle
        tree = reshard(tensors, layout=layout, group=group) | others
    with ranks.together():
        arguments = tree_to_save(tree), os.fsencode(dst), prepared
    return make_report(_core.save_together(ranks.transport(), *arguments))
