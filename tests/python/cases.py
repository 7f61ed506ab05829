"""Checks on the checkpoints that torch_runs.py and zero_runs.py write."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from support import flip_byte, run


def truth_of(case: Path) -> dict[str, Any]:
    return torch.load(case.with_suffix(".truth"))


def tensors_in(leaves: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves.items() if torch.is_tensor(leaf)}


def converted(source: Path, folder: Path, *options: str | Path) -> dict[str, torch.Tensor]:
    run("convert", source, folder / "out.safetensors", "--force", *options)
    return load_file(folder / "out.safetensors")


def described(source: Path) -> dict[str, Any]:
    return json.loads(run("inspect", source, "--json").stdout)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_leaves(got: dict[str, Any], wanted: dict[str, Any]) -> None:
    assert got.keys() == wanted.keys()
    assert wanted
    for name, leaf in wanted.items():
        if torch.is_tensor(leaf):
            assert (got[name].dtype, got[name].shape) == (leaf.dtype, leaf.shape), name
            assert torch.equal(bits(got[name]), bits(leaf)), name
        else:
            assert (type(got[name]), got[name]) == (type(leaf), leaf), name


def copy_of(case: Path, folder: Path, without: str | None = None) -> Path:
    """A copy to damage, which lacks the files that match a glob."""
    ignore = shutil.ignore_patterns(without) if without else None
    return shutil.copytree(case, folder / case.name, ignore=ignore)


def flip_inside(file: Path, tensor: torch.Tensor) -> None:
    """Flips a bit where the file stores the tensor's first elements."""
    flip_byte(file, file.read_bytes().index(bytes(bits(tensor)[:32].tolist())))


def edit_pickle(file: Path, old: bytes, new: bytes) -> None:
    """Changes the pickle of a torch.save file, and keeps its checksum right."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            assert old in content or not name.endswith("data.pkl")
            archive.writestr(name, content.replace(old, new) if "data.pkl" in name else content)
