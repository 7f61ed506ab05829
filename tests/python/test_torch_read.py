"""torch.save files, read by the command and compared with what PyTorch makes of them."""

import argparse
import collections
import io
import json
import os
import pickle
import struct
import tarfile
import warnings
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import flip_byte, refused, run
from torch_support import DTYPES, assert_same_tensors, random_tensor, tensors_of

Pair = collections.namedtuple("Pair", "first second")


class Holder:
    def __init__(self, held):
        self.held = held


class Tagged(torch.Tensor):
    pass


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def converted(source, *options):
    """The tensors that the command finds, and its messages."""
    out = source.parent / "out.safetensors"
    message = run("convert", source, out, "--force", "--no-sync", *options).stderr
    return {name: tensor.clone() for name, tensor in load_file(out).items()}, message


def check(tmp_path, saved, **options):
    torch.save(saved, tmp_path / "in.pt", **options)
    got, message = converted(tmp_path / "in.pt")
    assert_same_tensors(got, tensors_of(saved))
    return message


def refusal(tmp_path, saved, **options):
    torch.save(saved, tmp_path / "in.pt", **options)
    return refused(tmp_path / "in.pt", tmp_path / "out.safetensors")


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """Packs the archive again, backwards, with each member as `change` gives it."""
    old = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as new:
        for name in reversed(old.namelist()):
            if (data := change(name.split("/", 1)[1], old.read(name))) is not None:
                new.writestr(name, data)


def views():
    base = random_tensor((11, 13))
    z = random_tensor((3, 5), torch.complex64)
    return {
        "base": base,
        "transposed": base.t(),
        "window": base[2:9:2, 3:],
        "broadcast": base[0].expand(4, 13),
        "overlapping": base.flatten().unfold(0, 5, 2),
        "scalar": base[4, 4],
        "empty": base[11:],
        "channels_last": random_tensor((2, 3, 4, 5)).to(memory_format=torch.channels_last),
        "conjugate": z.conj(),
        "negative": z.clone().conj().imag,
    }


def training_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    parameter = torch.nn.Parameter(torch.randn(3))
    parameter.note = "kept apart"
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "mixed": [parameter, (torch.randn(2).as_subclass(Tagged), 7), {-3: torch.ones(1)}],
        "pair": Pair(torch.randn(2), None),
        "grouped": collections.defaultdict(list, a=[torch.randn(1)]),
        "views": views(),
        "others": [argparse.Namespace(lr=0.1), np.arange(4), 1 << 80, b"\xff", frozenset({1})],
    }


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_nested_checkpoint(tmp_path, protocol, is_zip):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    assert "inside other" not in check(tmp_path, training_state(), **options)


@pytest.mark.parametrize("is_zip", [True, False])
def test_every_dtype(tmp_path, is_zip):
    dtypes = [dtype for dtype in DTYPES if dtype != torch.complex128]
    saved = {str(dtype): random_tensor((5, 6), dtype)[1:] for dtype in dtypes}
    check(tmp_path, saved, _use_new_zipfile_serialization=is_zip)
    listed = json.loads(run("inspect", tmp_path / "in.pt", "--json").stdout)["tensors"]
    assert listed["torch.float4_e2m1fn_x2"]["shape"] == [4, 12]


def test_deflated_views_of_a_large_storage(tmp_path):
    base = torch.arange(2000 * 1100, dtype=torch.int32).view(2000, 1100)
    saved = {"base": base, "tied": base, "transposed": base.t(), "rows": list(base[::399])}
    torch.save(saved | views(), tmp_path / "in.pt")
    rezip(tmp_path / "in.pt", compression=zipfile.ZIP_DEFLATED)
    for options in [], ["--threads", "8", "--memory", "1MiB"]:
        got, _ = converted(tmp_path / "in.pt", *options)
        assert_same_tensors(got, tensors_of(saved | views()))


def test_big_endian_file(tmp_path):
    path = tmp_path / "in.pt"
    torch.save({"f": random_tensor((7,)), "z": random_tensor((3,), torch.complex64)}, path)
    rezip(path, lambda name, data: b"big" if name == "byteorder" else data)
    assert_same_tensors(converted(path)[0], torch.load(path))


def test_python_2_file(tmp_path):
    """Byte strings, a decimal integer, a dict made from pairs, and a view of a storage."""
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x019U\x03cpuK\x04U\x018K\x01K\x03\x87tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01K\x02\x85K\x01\x85tR"
    state = b"\x80\x02ccollections\nOrderedDict\n]](I140000000000000\n" + tensor + b"ea\x85R."
    head = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    path = tmp_path / "in.pt"
    path.write_bytes(
        b"".join(pickle.dumps(part, 2) for part in head)
        + state
        + pickle.dumps(["9"], 2)
        + struct.pack("<q4f", 4, 1, 2, 3, 4)
    )
    assert_same_tensors(converted(path)[0], tensors_of(torch.load(path, weights_only=False)))


def test_whole_module_gives_its_state_dict(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 4, bias=False), torch.nn.ModuleDict({"n": torch.nn.BatchNorm1d(4)})
    )
    model.register_buffer("cache", torch.ones(2), persistent=False)
    torch.save({"ema": model}, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt")
    assert_same_tensors(torch.load(tmp_path / "out.pt")["ema"], model.state_dict())


def test_bare_tensor_and_odd_keys(tmp_path):
    torch.save(torch.ones(2), tmp_path / "in.pt")
    assert list(converted(tmp_path / "in.pt")[0]) == ["tensor"]
    saved = {key: torch.ones(1) for key in [None, True, 0.1, 2.0, (1, "a"), (3,)]}
    assert "become text" in check(tmp_path, saved)


def test_nothing_is_run(tmp_path):
    check(tmp_path, {"w": torch.ones(2), "call": MakesFolder(tmp_path / "made")})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_inside_other_objects_are_reported(tmp_path, is_zip):
    kept = torch.ones(2)
    saved = {"box": Holder([torch.zeros(3).double(), torch.zeros(1), kept]), "kept": kept}
    message = check(tmp_path, saved, _use_new_zipfile_serialization=is_zip)
    assert "2 tensors are left out" in message
    assert "'box' (test_torch_read.Holder)" in message


def test_a_file_whose_tensors_are_all_hidden_is_refused(tmp_path):
    assert "Holder" in refusal(tmp_path, Holder(torch.ones(1)))


def test_cycles_and_sharing(tmp_path):
    ring = {"w": torch.ones(2)}
    ring["again"] = [ring]
    repeated = [1]
    for _ in range(60):
        repeated = [repeated, repeated]
    torch.save({"ring": ring, "repeated": repeated}, tmp_path / "in.pt")
    assert list(converted(tmp_path / "in.pt")[0]) == ["ring.w"]

    doubled = deep = torch.ones(1)
    for _ in range(60):
        doubled, deep = [doubled, doubled], [[deep]]
    assert "limit of 96 times" in refusal(tmp_path, doubled)
    assert "limit of 100" in refusal(tmp_path, deep)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), "quantised"),
        (lambda: torch.nn.Parameter(torch.empty(3, device="meta")), "meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.zeros(4, dtype=torch.int16).view(torch.bits16), "torch.bits16"),
        (lambda: torch.ones([1] * 17), "17 dimensions"),
    ],
)
def test_refusals_name_the_tensor_and_its_kind(tmp_path, make, words):
    with warnings.catch_warnings(action="ignore"):
        message = refusal(tmp_path, {"model": {"odd": make()}})
    assert "in.pt: tensor 'model.odd'" in message
    assert words in message


def test_a_refused_tensor_stops_only_the_jobs_that_keep_it(tmp_path):
    path, out = tmp_path / "in.pt", tmp_path / "out.safetensors"
    weights = {"w": random_tensor((3,))}
    torch.save({"model": weights, "state": {"momentum": torch.eye(3).to_sparse()}}, path)
    for options in [(), ("--select", "state"), ("--dtype", "f64"), ("--rename", "state=>s")]:
        assert "'state.momentum': is a sparse tensor" in refused(path, out, *options)
    assert "sparse" in run("diff", path, path, status=2).stderr
    assert "does not read: state.momentum" in run("inspect", path).stderr
    run("convert", path, tmp_path / "rest.pt", "--exclude", "state.*")
    run("convert", path, out, "--select", "model")
    assert_same_tensors(load_file(out), weights)

    (tmp_path / "hub").mkdir()
    torch.save(weights | {"odd": torch.eye(3).to_sparse()}, tmp_path / "hub" / "a.bin")
    index = {"weight_map": {"w": "a.bin", "odd": "a.bin"}}
    (tmp_path / "hub" / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert "'odd': is a sparse tensor" in refused(tmp_path / "hub", tmp_path / "out")


def test_torchscript_is_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "in.pt")
    assert "TorchScript" in refused(tmp_path / "in.pt", tmp_path / "out.safetensors")


def test_plain_pickles_and_tar_archives_are_named(tmp_path):
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({"w": torch.ones(1)}))
    assert "plain pickle" in refused(tmp_path / "plain.pt", tmp_path / "out.safetensors")
    with tarfile.open(tmp_path / "early.pth", "w") as archive:
        archive.add(tmp_path / "plain.pt", "pickle")
    assert "tar archive" in refused(tmp_path / "early.pth", tmp_path / "out.safetensors")


def test_checksums(tmp_path):
    path, saved = tmp_path / "in.pt", {"first": random_tensor((9,)), "second": random_tensor((8,))}
    for needle, words in (saved["second"].numpy().tobytes(), "'second'"), (b"first", "data.pkl"):
        torch.save(saved, path)
        flip_byte(path, path.read_bytes().index(needle))
        message = refused(path, tmp_path / "out.safetensors")
        assert "checksum failed" in message
        assert words in message

    torch.serialization.set_crc32_options(False)
    try:
        check(tmp_path, saved)
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("size", [9, 5000])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_verify_checks_the_pickle_and_what_no_tensor_uses(tmp_path, size, compression):
    path = tmp_path / "in.pt"
    for victim in "in/data/1", "in/version", "in/data.pkl":
        torch.save({"w": torch.ones(2), "args": argparse.Namespace(x=random_tensor((size,)))}, path)
        rezip(path, compression=compression)
        with zipfile.ZipFile(path) as archive:
            count, start = len(archive.namelist()), archive.getinfo(victim).header_offset
        assert f"{count} checksums checked" in run("verify", path).stdout
        flip_byte(path, start + 30 + len(victim) + 1)
        assert "in.pt" in run("verify", path, status=1).stdout.split("FAILED: ")[1]


@pytest.mark.parametrize("is_zip", [True, False])
def test_truncated_files(tmp_path, is_zip):
    path = tmp_path / "in.pt"
    torch.save(views(), path, _use_new_zipfile_serialization=is_zip)
    whole = path.read_bytes()
    for size in [*range(40, len(whole), 211), len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert "truncated" in refused(path, tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda name, data: None if name == "data/0" else data, "storage '0' is missing"),
        (lambda name, data: data[:-4] if name == "data/0" else data, "has only 20"),
        (lambda name, data: data.replace(b"QK\x00", b"QK\x01"), "past the end"),
        (lambda name, data: None if name == "data.pkl" else data, "no data.pkl"),
        (lambda name, data: data + bytes(2 << 20) * (name == "data.pkl"), "--max-expansion"),
    ],
)
def test_inconsistent_archives(tmp_path, change, words):
    torch.save({"w": torch.ones(2, 3)}, tmp_path / "in.pt")
    rezip(tmp_path / "in.pt", change, zipfile.ZIP_DEFLATED)
    assert words in refused(tmp_path / "in.pt", tmp_path / "out.safetensors")


def test_folders_pass_over_training_state(tmp_path):
    folder, model = tmp_path / "run", {"w": random_tensor((3,))}
    folder.mkdir()
    for name in "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth":
        torch.save({"state": torch.ones(1)}, folder / name)
    assert "no checkpoint" in refused(folder, tmp_path / "out.safetensors")
    torch.save(model, folder / "weights.pth")
    assert_same_tensors(converted(folder)[0], model)
    torch.save(model, folder / "more.pth")
    assert "--src-layout" in refused(folder, tmp_path / "other.safetensors")
