"""Keyword options: which there are, and their form for the extension."""

import array
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from . import _core
from ._layout import Layout, LayoutLike, Path


class OpenOptions(TypedDict, total=False):
    src_layout: LayoutLike | None
    optimizer: bool
    max_expansion: int | None


class RunOptions(TypedDict, total=False):
    threads: int | None
    memory: int | str | None
    replicas: Literal["compare", "first"]
    progress: Callable[[int, int], object] | None


class ReadOptions(OpenOptions, RunOptions, total=False):
    pass


class RuleOptions(TypedDict, total=False):
    select: str | None
    include: str | Iterable[str]
    exclude: str | Iterable[str]
    rename: str | Iterable[str | tuple[str, str]] | Mapping[str, str]
    rules: Path | Iterable[Path]
    keep_dtype: str | Iterable[str]
    allow_overflow: bool


class LoadOptions(ReadOptions, RuleOptions, total=False):
    pass


class SaveOptions(RunOptions, RuleOptions, total=False):
    to: str | None
    dtype: Any
    layout: LayoutLike | None
    tp: int | None
    max_file_size: int | str | None
    dry_run: bool
    force: bool
    no_sync: bool


class ConvertOptions(SaveOptions, OpenOptions, total=False):
    pass


def integer(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    number = operator.index(value)
    if not least <= number < 1 << 63:
        raise ValueError(f"{name} must be at least {least} and fit 63 bits, not {number}")
    return number


def integers(name: str, values: Any) -> bytes:
    """A list or tuple of ints, as the bytes of an int64 array."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name} must be a list or a tuple, not {type(values).__name__}")
    numbers = [integer(f"{name}[{i}]", value, -1) for i, value in enumerate(values)]
    return array.array("q", numbers).tobytes()


def _count(name: str, value: Any) -> int:
    return integer(name, value, 1)


def _size(name: str, value: Any) -> int:
    if not isinstance(value, str):
        return _count(name, value)
    parts = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", value.upper())
    if not parts:
        raise ValueError(f"{name} must be a size such as '5GB' or '64MiB', not {value!r}")
    power = "KMGT".index(parts[2]) + 1 if parts[2] else 0
    return _count(name, round(float(parts[1]) * (1024 if parts[3] else 1000) ** power))


def text(name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return value.encode(errors="surrogateescape")


def _one_or_many(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _texts(name: str, value: Any) -> list[bytes]:
    return [text(name, item) for item in _one_or_many(value)]


def _paths(name: str, value: Any) -> list[bytes]:
    return _texts(name, [os.fspath(item) for item in _one_or_many(value)])


def _renames(name: str, value: Any) -> list[bytes]:
    rules = value.items() if isinstance(value, Mapping) else _one_or_many(value)
    return [b"=>".join(_texts(name, rule)) for rule in rules]


def _dtype(name: str, value: Any) -> bytes:
    """Takes a name, or a dtype of PyTorch, NumPy or ml_dtypes."""
    return text(name, value.__name__ if isinstance(value, type) else str(value))


def _layout(name: str, value: Any) -> object:
    try:
        return Layout(value)._handle
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


_READERS: dict[str, Callable[[str, Any], object]] = {
    "bucket_size": _size,
    "dtype": _dtype,
    "exclude": _texts,
    "include": _texts,
    "keep_dtype": _texts,
    "layout": _layout,
    "max_expansion": _count,
    "max_file_size": _size,
    "memory": _size,
    "rank": integer,
    "rename": _renames,
    "rules": _paths,
    "select": text,
    "src_layout": _layout,
    "threads": _count,
    "to": text,
    "tp": _count,
}


def prepare(given: Mapping[str, Any], allowed: type, **more: Any) -> dict[str, Any]:
    """Checks `given` against the TypedDict `allowed`. The result serves one job at a time."""
    for name in given.keys() - allowed.__annotations__.keys():
        known = ", ".join(sorted(allowed.__annotations__))
        raise TypeError(f"there is no option {name!r}; there are: {known}")
    options = {
        name: _READERS[name](name, value) if name in _READERS else value
        for name, value in {**given, **more}.items()
        if value is not None
    }
    replicas = options.pop("replicas", "compare")
    if replicas not in ("compare", "first"):
        raise ValueError(f"replicas must be 'compare' or 'first', not {replicas!r}")
    options["first_replica"] = replicas == "first"
    return options


def set_limit(name: str, value: int | str | None) -> None:
    """Sets a limit for the whole process, as `--limit NAME=N` does. None restores its default."""
    _core.set_limit(text("name", name), 0 if value is None else _size("value", value))
