"""What the command writes for PyTorch, opened by torch.load with its strictest options."""

import argparse
import collections
import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import refused, run, write_json, write_raw
from torch_support import DTYPES, assert_same_object, assert_same_tensors, random_tensor


def load(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=True)


def rewritten(tmp_path, saved, *options, protocol=2):
    """The object that comes back from torch to torch, and the command's messages."""
    torch.save(saved, tmp_path / "in.pt", pickle_protocol=protocol)
    (tmp_path / "out.pt").unlink(missing_ok=True)
    message = run("convert", tmp_path / "in.pt", tmp_path / "out.pt", *options).stderr
    return load(tmp_path / "out.pt"), message


def checkpoint():
    embedding = random_tensor((5, 3))
    return {
        "step": 7,
        "model": collections.OrderedDict(
            {"embed.weight": embedding, "fc.bias": random_tensor((4,)), "head.weight": embedding}
        ),
        "optimizer": {
            "state": {0: {"exp_avg": random_tensor((3, 5)).t(), "step": torch.tensor(2.0)}},
            "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.999), "fused": None, "params": [0]}],
        },
        "history": [random_tensor((2,)), (random_tensor((1,)), "x"), random_tensor((6,))],
    }


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_structure_keys_and_values_are_kept(tmp_path, protocol):
    saved = checkpoint() | {
        "numbers": [True, -1, 255, 65536, -(1 << 31) - 1, 1 << 63, -(1 << 200), 1e300, 1 + 2j],
        "text": {"é": "a\0b\N{SNOWMAN}", "": "", "1": 1, 1: "1", -(1 << 40): None},
        "bytes": [b"", bytes(range(256)), bytearray(b"\xfe")],
        "containers": [(), [], {3, "a"}, {(1, 2): 0.5, None: [{}]}, {}],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.strided],
        "milestones": collections.Counter({30: 1, 80: 2}),
    }
    got, message = rewritten(tmp_path, saved, protocol=protocol)
    assert_same_object(got, saved)
    assert type(got["milestones"]) is collections.Counter
    assert "left out" not in message


@pytest.mark.parametrize("saved", [torch.ones(2, 3), [torch.ones(1)], {}, (1, 2), {5: {}}])
def test_any_root(tmp_path, saved):
    assert_same_object(rewritten(tmp_path, saved)[0], saved)


def test_parameters_and_a_state_dicts_metadata_are_kept(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].bias.requires_grad_(False)
    state = model.state_dict(keep_vars=True)
    saved = {"model": state, "plain": {"leaf": torch.ones(1, requires_grad=True)}, "whole": model}
    got, message = rewritten(tmp_path, saved, "--dtype", "f64")
    assert "note" not in message
    assert got["model"]._metadata == state._metadata
    for name, tensor in got["model"].items():
        assert (type(tensor), tensor.requires_grad) == (
            type(state[name]),
            state[name].requires_grad,
        )
    assert type(got["plain"]) is dict
    assert got["plain"]["leaf"].requires_grad
    assert not got["whole"]["0.weight"].requires_grad

    assert rewritten(tmp_path, saved, "--select", "model")[0]._metadata == state._metadata
    got, message = rewritten(tmp_path, saved, "--rename", r"\.1\.=>.norm.")
    assert not hasattr(got["model"], "_metadata")
    assert "_metadata is left out, since keys such as '1.weight' changed" in message


def test_every_dtype_is_aligned(tmp_path):
    saved = {str(dtype): random_tensor((3, 5), dtype) for dtype in DTYPES}
    saved |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(3)}
    got, _ = rewritten(tmp_path, saved)
    assert_same_tensors(got, saved)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in got.values())


def test_ties_are_kept_unless_a_cast_parts_them(tmp_path):
    model = rewritten(tmp_path, checkpoint(), "--select", "model", "--dtype", "f64")[0]
    assert model["embed.weight"].data_ptr() == model["head.weight"].data_ptr()
    assert_same_tensors(model, {k: v.double() for k, v in checkpoint()["model"].items()})

    options = "--select", "model", "--dtype", "f64", "--keep-dtype", "head.*"
    model = rewritten(tmp_path, checkpoint(), *options)[0]
    assert model["head.weight"].dtype == torch.float32
    assert torch.equal(model["head.weight"].double(), model["embed.weight"])


def test_objects_that_need_code_are_reported_in_one_line(tmp_path):
    ring = [1]
    ring.append(ring)
    weight = torch.ones(1)
    saved = {"args": argparse.Namespace(), "rng": ("MT", np.ones(2)), "list": [weight, ring, 3]}
    got, message = rewritten(tmp_path, saved)
    assert_same_object(got, {"list": [weight, None, 3]})
    [line] = [line for line in message.splitlines() if "left out" in line]
    assert "3 Python objects" in line
    assert "args (argparse.Namespace)" in line


def test_select_and_exclude_keep_the_nesting(tmp_path):
    saved = checkpoint()
    for key in "optimizer", "history":
        assert_same_object(rewritten(tmp_path, saved, "--select", key)[0], saved[key])
    got, _ = rewritten(tmp_path, saved, "--exclude", "optimizer.*", "--exclude", "history.0")
    del saved["optimizer"]
    saved["history"][0] = None
    assert_same_object(got, saved)


W, B = random_tensor((2,)), random_tensor((3,))


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        (r"^model=>net", {"net": {"m.w": W}, "state": {0: [B]}}),
        (r"m\.w=>w", {"model": {"w": W}, "state": {0: [B]}}),
        (r"^model\.=>", {"m.w": W, "state": {0: [B]}}),
        (r"^model\.=>model.module.", {"model": {"module.m.w": W}, "state": {0: [B]}}),
        (r"^model(.*)w$=>net\1v", {"net": {"m.v": W}, "state": {0: [B]}}),
        (r"^state=>a.b", {"model": {"m.w": W}, "a.b": {0: [B]}}),
        (r"state\.0=>state.12", {"model": {"m.w": W}, "state": {12: [B]}}),
        (r"state\.0=>state.first", {"model": {"m.w": W}, "state": {"first": [B]}}),
        (r"^state=>model", {"model": {"m.w": W, 0: [B]}}),
    ],
)
def test_rename_keeps_the_nesting(tmp_path, rule, wanted):
    saved = {"model": {"m.w": W}, "state": {0: [B]}}
    assert_same_object(rewritten(tmp_path, saved, "--rename", rule)[0], wanted)


def test_what_pytorch_cannot_hold_is_refused(tmp_path):
    torch.save({"a": {"x": W}, "b": B}, tmp_path / "in.pt")
    assert "another has taken" in refused(
        tmp_path / "in.pt", tmp_path / "out.pt", "--rename", "^b=>a"
    )
    for dtype, shape, words in ("F6_E2M3", [4], "6-bit"), ("F4", [2, 3], "even"):
        header = {"t": {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}}
        source = write_raw(tmp_path / "in.safetensors", header, bytes(3))
        assert words in refused(source, tmp_path / "out.pt")


def test_hub_folder_both_ways(tmp_path):
    model = {f"layers.{i}.weight": random_tensor((10 + i, 10)) for i in range(5)}
    source, folder = tmp_path / "in.safetensors", tmp_path / "hub"
    save_file(model, source, {"author": "me"})
    message = run("convert", source, folder, "--to", "torch", "--max-file-size", "1000").stderr
    assert "'author'" in message
    homes = json.loads((folder / "pytorch_model.bin.index.json").read_text())["weight_map"]
    assert len(set(homes.values())) == 3
    assert_same_tensors({name: load(folder / home)[name] for name, home in homes.items()}, model)

    torch.save(argparse.Namespace(), folder / "training_args.bin")
    run("convert", folder, tmp_path / "back.safetensors")
    assert_same_tensors(load_file(tmp_path / "back.safetensors"), model)


def test_rank_files_both_ways(tmp_path):
    saved = {"model": {"w": random_tensor((4, 7)), "norm": random_tensor((3,))}, "step": 5}
    torch.save(saved, tmp_path / "in.pt")
    rules = [{"match": "model.w", "split": [None, "tp"]}]
    layout = write_json(tmp_path / "layout.json", {"mesh": {"tp": 3}, "tensors": rules})
    run("convert", tmp_path / "in.pt", tmp_path / "ranks", "--to", "torch", "--layout", layout)
    for rank, part in enumerate(saved["model"]["w"].chunk(3, 1)):
        wanted = saved | {"model": saved["model"] | {"w": part}}
        assert_same_object(load(tmp_path / "ranks" / f"rank-0000{rank}-of-00003.pt"), wanted)

    assert "--src-layout" in refused(tmp_path / "ranks", tmp_path / "back.pt")
    run("convert", tmp_path / "ranks", tmp_path / "back.pt", "--src-layout", layout)
    assert_same_object(load(tmp_path / "back.pt"), saved)


def test_more_than_4_gib_both_ways(tmp_path):
    """The large tensor is a sparse file that is mapped, so it takes no memory of its own."""
    size, folder = (4 << 30) + 4096, tmp_path / "large"
    if shutil.disk_usage(tmp_path).free < 2.2 * size:
        pytest.skip("needs 9 GiB of free disk space")
    folder.mkdir()
    try:
        with open(folder / "backing", "wb") as backing:
            backing.truncate(size)
        large = torch.from_file(str(folder / "backing"), size=size, dtype=torch.uint8)
        marks = torch.tensor([0, 1 << 31, (1 << 32) - 1, 1 << 32, size - 1])
        large[marks] = torch.arange(1, 6, dtype=torch.uint8)
        torch.save({"large": large, "after": B}, folder / "in.pt")
        del large

        run("convert", folder / "in.pt", folder / "out.pt", "--no-sync")
        got = torch.load(folder / "out.pt", weights_only=True, mmap=True)
        assert got["large"].shape == (size,)
        assert got["large"][marks].tolist() == [1, 2, 3, 4, 5]
        assert torch.equal(got["after"], B)
        with zipfile.ZipFile(folder / "in.pt") as old, zipfile.ZipFile(folder / "out.pt") as new:
            assert new.getinfo("archive/data/0").CRC == old.getinfo("in/data/0").CRC
    finally:
        shutil.rmtree(folder)
