"""Lone files, Hugging Face folders, and the options that choose and rename tensors."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import DTYPES, assert_same, load, read_raw, refused, run, save, write_json, write_raw


def test_every_dtype_is_carried_and_aligned(tmp_path):
    rng = np.random.default_rng(1)
    tensors = {
        name: np.frombuffer(rng.bytes(15 * np.dtype(kind).itemsize), kind).reshape(3, 5)
        for name, kind in DTYPES.items()
    }
    out = tmp_path / "out.safetensors"
    run("convert", save(tmp_path / "in.safetensors", tensors), out)
    assert_same(load(out), tensors)
    header, data = read_raw(out)
    start = out.stat().st_size - len(data)
    assert all((start + header[n]["data_offsets"][0]) % t.itemsize == 0 for n, t in tensors.items())


def test_a_copy_has_the_reference_writers_bytes(tmp_path):
    tensors = {'q"\\\n\x01é': np.float32([1, 2]), "scalar": np.array(3), "none": np.zeros((0, 4))}
    save_file(tensors, tmp_path / "in.safetensors", {"format": "pt"})
    run("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == (tmp_path / "in.safetensors").read_bytes()


@pytest.mark.parametrize("header", [{}, {"__metadata__": None}, {"__metadata__": {}}])
def test_a_file_with_no_tensors_converts(tmp_path, header):
    run("convert", write_raw(tmp_path / "in", header, b""), tmp_path / "out")
    assert load_file(tmp_path / "out" / "model.safetensors") == {}


def entry(begin, end, shape=(2,), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"a": entry(0, 2), "b": entry(1, 3)}, 3, "'b': its data overlaps"),
        ({"a": entry(0, 2), "b": entry(3, 5)}, 5, "'b': its data follows a hole"),
        ({"a": entry(0, 2)}, 3, "1 bytes follow"),
        ({"a": entry(0, 2, (3,))}, 2, "'a': U8 [3] does not fit"),
        ({"a": entry(0, 2, (-2,))}, 2, "'a': its shape"),
        ({"a": entry(0, 0, (2**62, 4))}, 0, "too large"),
        ({"a": entry(0, 1, (1,) * 17)}, 1, "limit of 16"),
        ({"a": entry(0, 2, dtype="Q4")}, 2, "unknown dtype 'Q4'"),
        ({"a": 3}, 0, "'a': its dtype"),
        ({"__metadata__": {"n": 1}}, 0, "'n' is not a string"),
    ],
)
def test_a_malformed_header_is_refused(tmp_path, header, size, words):
    message = refused(write_raw(tmp_path / "bad.safetensors", header, bytes(size)), tmp_path / "o")
    assert "bad.safetensors" in message
    assert words in message


def test_a_repeated_name_is_refused(tmp_path):
    source = write_raw(tmp_path / "in", {"a": entry(0, 2), "b": entry(2, 4)}, bytes(4))
    source.write_bytes(source.read_bytes().replace(b'"b"', b'"a"'))
    assert "two tensors are named 'a'" in refused(source, tmp_path / "out")


CONFIG = """{
  "torch_dtype" : "float32", "eps": 1e-05, "limit": Infinity, "note": "\\"dtype\\": \\"float32\\"",
  "text_config": {"dtype": "float32"}, "ids": {"dtype": "int64"}
}"""
TENSORS = {f"layers.{i}.w": np.full(size, i, np.float32) for i, size in enumerate([9, 9, 50, 9])}


@pytest.fixture
def hub(tmp_path):
    """A folder as a model cache keeps it: links to blobs elsewhere."""
    folder, blobs = tmp_path / "snapshot", tmp_path / "blobs"
    folder.mkdir()
    blobs.mkdir()
    weight_map = {}
    for index, name in enumerate(TENSORS):
        weight_map[name] = f"model.safetensors-{index + 1:05}-of-00004.safetensors"
        save(blobs / weight_map[name], {name: TENSORS[name]})
    write_json(blobs / "model.safetensors.index.json", {"weight_map": weight_map})
    (blobs / "config.json").write_text(CONFIG)
    (blobs / "tokenizer.model").write_bytes(bytes(range(256)))
    (blobs / "consolidated.safetensors").write_text("other weights, which the index leaves out")
    for blob in blobs.iterdir():
        (folder / blob.name).symlink_to(f"../blobs/{blob.name}")
    return folder


def test_a_folder_is_sharded_by_size_with_an_index(tmp_path, hub):
    out = tmp_path / "out"
    run("convert", hub, out, "--max-file-size", "100")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 3)]
    weight_map = dict(zip(TENSORS, shards, strict=True))
    assert index == {"metadata": {"total_size": 308}, "weight_map": weight_map}
    assert_same({name: load_file(out / shard)[name] for name, shard in weight_map.items()}, TENSORS)
    assert (out / "config.json").read_text() == CONFIG


def test_companions_travel_through_ranks_and_the_config_follows_a_cast(tmp_path, hub):
    layout = write_json(tmp_path / "layout.json", {"mesh": {"dp": 2}})
    run("convert", hub, tmp_path / "ranks", "--layout", layout)
    out = tmp_path / "out"
    run("convert", tmp_path / "ranks", out, "--dtype", "bf16")
    names = sorted(path.name for path in out.iterdir())
    assert names == ["config.json", "model.safetensors", "tokenizer.model"]
    assert (out / "tokenizer.model").read_bytes() == bytes(range(256))
    assert (out / "config.json").read_text() == CONFIG.replace('"float32"', '"bfloat16"')


def test_what_one_file_cannot_hold_is_reported(tmp_path, hub):
    assert "config.json" in run("convert", hub, tmp_path / "out.safetensors").stderr


@pytest.mark.parametrize(
    ("weight_map", "words"),
    [
        ({"layers.0.w": "../blobs/model.safetensors-00001-of-00004.safetensors"}, "inside the"),
        ({"layers.0.w": "/etc/hostname"}, "inside the folder"),
        ({"layers.0.w": "gone.safetensors"}, "gone.safetensors: the file is missing"),
        ({"ghost": "model.safetensors-00001-of-00004.safetensors"}, "'ghost' is missing"),
        ({}, "weight_map"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, hub, weight_map, words):
    write_json(hub / "model.safetensors.index.json", {"weight_map": weight_map})
    assert words in refused(hub, tmp_path / "out")


def test_a_file_that_the_index_does_not_name_is_reported(tmp_path, hub):
    run("convert", hub, tmp_path / "shards", "--max-file-size", 1)
    assert "note" not in run("verify", tmp_path / "shards").stderr
    save(tmp_path / "shards" / "mtp.safetensors", {"head": np.ones(2)})
    assert "not read: mtp.safetensors" in run("verify", tmp_path / "shards").stderr


def test_shards_with_no_index_must_all_be_there(tmp_path, hub):
    (hub / "model.safetensors.index.json").unlink()
    (hub / "consolidated.safetensors").unlink()
    run("convert", hub, tmp_path / "out.safetensors")
    assert_same(load(tmp_path / "out.safetensors"), TENSORS)
    (hub / "model.safetensors-00003-of-00004.safetensors").unlink()
    assert "missing" in refused(hub, tmp_path / "other")


NAMES = ["model.h.0.w", "model.h.0.b", "model.h.11.w", "model_ema.w", "optimizer.step"]


@pytest.fixture
def named(tmp_path):
    return save(tmp_path / "in.safetensors", {n: np.array(i) for i, n in enumerate(NAMES)})


def test_options_apply_in_the_documented_order(tmp_path, named):
    out = tmp_path / "out.safetensors"
    renames = ["--rename", r"^h\.(\d+)=>layer\1", "--rename", "layer=>block"]
    run("convert", named, out, *renames, "--exclude", "h.*.b", "--include=h*", "--select", "model")
    assert {name: int(value) for name, value in load(out).items()} == {
        "block0.w": 0,
        "block11.w": 2,
    }


@pytest.mark.parametrize(
    ("regex", "text"),
    [
        (r"\.", "/"),
        ("^", "m."),
        ("1*", "-"),
        (r"(?P<n>\d+)(x)?\.", r"\g<n>\2$\g<1>0\\"),
        ("$", "!"),
    ],
)
def test_renaming_is_pythons_re_sub(tmp_path, named, regex, text):
    run("convert", named, tmp_path / "out.safetensors", "--rename", f"{regex}=>{text}")
    assert list(load(tmp_path / "out.safetensors")) == [re.sub(regex, text, n) for n in NAMES]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--rename", r"\d+=>n"], "'model.h.0.w' and 'model.h.11.w' would both be named"),
        (["--rename", "(=>x"], "parenthesis"),
        (["--rename", r"h=>\2"], "no group"),
        (["--rename", "model"], "REGEX=>TEXT"),
        (["--rename", "optimiser=>o"], "did you mean 'optimizer.step'"),
        (["--include", "*.h.11.x"], "did you mean 'model.h.11.w'"),
        (["--exclude", "optimiser*"], "did you mean 'optimizer.step'"),
        (["--exclude", "*"], "leave no tensor"),
        (["--select", "modle"], "did you mean 'model'"),
        (["--dtype", "f16", "--keep-dtype", "*norm*"], "matches no tensor"),
    ],
)
def test_a_mistaken_option_is_refused_with_advice(tmp_path, named, options, words):
    assert words in refused(named, tmp_path / "out", *options)


def test_no_header_length_is_taken_for_another_format(tmp_path):
    """A length's low bytes can be the start of a pickle, a protobuf or a zip."""
    header = json.dumps({"a": entry(0, 2)}).encode()
    for length in [*range(0x100, 0x200), 0x280, 0x480, 0x4B50, 0x4E93, 0x5ED8, 0x4034B50]:
        (tmp_path / "in").write_bytes(length.to_bytes(8, "little") + header.ljust(length) + b"ab")
        assert json.loads(run("inspect", tmp_path / "in", "--json").stdout)["tensors"].keys() == {
            "a"
        }
