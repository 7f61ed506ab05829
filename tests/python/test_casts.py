"""Casts, judged by PyTorch."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import load, refused, run, save, write_raw

FLOATS = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


def from_bits(bits, dtype):
    return torch.from_numpy(bits).view(dtype)


def f32_edges():
    """Each 16-bit top with the tails around the ties of bf16, f16 and subnormal f16."""
    ties = [0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xC000, 0xF000]
    tails = np.array(sorted({(tie + step) % 0x10000 for tie in ties for step in (-1, 0, 1)}))
    return ((np.arange(1 << 16)[:, None] << 16) | tails).astype(np.uint32).ravel()


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    tensors = {"f32": from_bits(f32_edges(), torch.float32)}
    # Just off each f32 value, and at and around the ties between two of them.
    wide = tensors["f32"][::7].double().view(torch.int64)
    nudges = torch.tensor([-1, 1, (1 << 28) - 1, 1 << 28, (1 << 28) + 1])
    extremes = torch.tensor([1e300, -1e300, 1e-300, 5e-324], dtype=torch.float64)
    tensors["f64"] = torch.cat([(wide[:, None] + nudges).view(torch.float64).ravel(), extremes])
    for name in ["float16", "bfloat16"]:
        tensors[name] = from_bits(np.arange(1 << 16, dtype=np.uint16), getattr(torch, name))
    for name in ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]:
        tensors[name] = from_bits(np.arange(256, dtype=np.uint8), getattr(torch, f"float8_{name}"))
    path = tmp_path_factory.mktemp("patterns") / "in.safetensors"
    save_file(tensors, path)
    return path, tensors


@pytest.mark.parametrize("isa", ["", "scalar"])
@pytest.mark.parametrize("target", FLOATS)
def test_every_pattern_gives_pytorchs_bits(tmp_path, patterns, target, isa):
    source, tensors = patterns
    out = tmp_path / "out.safetensors"
    options = ["--dtype", target, "--allow-overflow", "--no-sync"]
    run("convert", source, out, *options, env={"RETENSOR_ISA": isa})
    results = load_file(out)
    for name, tensor in tensors.items():
        got, wanted = results[name], tensor.to(FLOATS[target])
        assert got.dtype == wanted.dtype
        is_nan = wanted.double().isnan()
        assert torch.equal(got.double().isnan(), is_nan), name
        got, wanted = (t.view(torch.uint8).reshape(len(t), -1)[~is_nan] for t in (got, wanted))
        assert torch.equal(got, wanted), name


@pytest.mark.parametrize(
    ("target", "fits", "overflows"),
    [
        ("f16", 65519.996, 65520),
        ("bf16", 3.39e38, 3.4e38),
        ("e5m2", 61439, 61440),
        ("e4m3fn", 464, 465),
        ("f32", 3.4e38, 3.5e38),
    ],
)
def test_only_finite_values_that_overflow_are_refused(tmp_path, target, fits, overflows):
    values = np.zeros((300, 1000))
    values[0, :4] = [fits, np.inf, -np.inf, np.nan]
    source = save(tmp_path / "in.safetensors", {"big": values})
    run("convert", source, tmp_path / "fits.safetensors", "--dtype", target)

    values[217, 31] = -overflows
    save(source, {"big": values})
    message = refused(source, tmp_path / "out.safetensors", "--dtype", target)
    assert "in.safetensors: tensor 'big': at index [217, 31]" in message
    assert "--allow-overflow" in message


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", "torch.bfloat16"])
def test_only_floats_that_are_not_kept_are_cast(tmp_path, spelling):
    kinds = {"w": "float32", "norm.w": "float32", "n": "int64", "m": "bool", "z": "complex64"}
    source = save(tmp_path / "in.safetensors", {k: np.ones(3, v) for k, v in kinds.items()})
    out = tmp_path / "out.safetensors"
    run("convert", source, out, "--dtype", spelling, "--keep-dtype", "norm*")
    assert {k: str(v.dtype) for k, v in load(out).items()} == kinds | {"w": "bfloat16"}


@pytest.mark.parametrize("options", [[], ["--exclude", "*scale*"], ["--rename", "scale=>s"]])
def test_quantised_weights_are_not_cast_without_their_scales(tmp_path, options):
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    weight = torch.ones(4, 4).to(torch.float8_e4m3fn)
    save_file({"fc.weight": weight, "fc.weight_scale": torch.ones(1)}, source)
    message = refused(source, out, "--dtype", "bf16", *options)
    assert "'fc.weight'" in message
    assert "'fc.weight_scale'" in message
    run("convert", source, out, *options)


def test_packed_floats_are_not_cast(tmp_path):
    header = {"w": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}
    source = write_raw(tmp_path / "in.safetensors", header, b"ab")
    assert "'w': F4 values are quantised" in refused(source, tmp_path / "out", "--dtype", "f16")
