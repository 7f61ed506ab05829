"""Single .ckpt and safetensors files, judged by MindSpore's own writer and loader."""

import itertools
import json
import random
import zlib

import ml_dtypes
import numpy as np
import pytest
import support
import torch
from mindspore_support import TYPES, MindSporeError, mindspore, random_array
from support import assert_same, flip_byte, refused, run

LOADABLE = {name: dtype for name, dtype in TYPES.items() if name != "Complex64"}


def every_type(types):
    rng = random.Random(1)
    shapes = [(), (1,), (5,), (3, 400), (2, 3, 4)]
    return {
        f"{name}.{len(shape)}.{i}.重み": random_array(rng, shape, dtype)
        for name, dtype in types.items()
        for i, shape in enumerate(shapes)
    }


def read(path):
    out = path.with_name("read.safetensors")
    run("convert", path, out, "--force")
    return support.load(out)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value >> 7)


def field(number, payload):
    return bytes([number << 3 | 2]) + varint(len(payload)) + payload


def entry(name, dims, kind, data):
    """What older releases of MindSpore wrote, or what none would."""
    tensor = b"".join(b"\x08" + varint(size) for size in dims) + field(2, kind.encode())
    return field(1, field(1, name.encode()) + field(2, tensor + field(3, data)))


def write(path, *entries, crc=False):
    content = b"".join(entries)
    path.write_bytes(content + (b"crc_num" + zlib.crc32(content).to_bytes(10, "big")) * crc)
    return path


@pytest.mark.parametrize("crc_check", [False, True])
@pytest.mark.parametrize(
    "entries", [{}, {"entry_kib": 1}, {"entry_kib": 1, "async_save": "thread"}]
)
def test_reads_what_save_checkpoint_writes(tmp_path, crc_check, entries):
    tensors = every_type(TYPES)
    if "async_save" in entries:  # It cannot cut an array that has fewer rows than parts.
        tensors = {"w": np.arange(7007, dtype=np.float32).reshape(1001, 7)}
    mindspore("save", tmp_path / "a.ckpt", tensors, crc_check=crc_check, **entries)
    assert_same(read(tmp_path / "a.ckpt"), tensors)
    assert json.loads(run("inspect", tmp_path / "a.ckpt", "--json").stdout)["format"] == "mindspore"


def test_writes_the_bytes_that_save_checkpoint_writes(tmp_path):
    tensors = every_type(LOADABLE)
    source = support.save(tmp_path / "a.safetensors", tensors)
    run("convert", source, tmp_path / "ours.ckpt", "--to", "mindspore")
    assert_same(mindspore("load", tmp_path / "ours.ckpt"), tensors)
    mindspore("save", tmp_path / "theirs.ckpt", tensors, crc_check=True)
    assert (tmp_path / "ours.ckpt").read_bytes() == (tmp_path / "theirs.ckpt").read_bytes()

    flip_byte(tmp_path / "ours.ckpt", -18)
    with pytest.raises(MindSporeError, match="crc check is failed"):
        mindspore("load", tmp_path / "ours.ckpt")


def test_appended_values_and_int4_survive(tmp_path):
    values = {"epoch_num": 3, "rate": 0.25, "done": True, "note": "hé 重 😀", "empty": ""}
    tensors = {"w": np.float32([1, 2]), "q": ("Int4", (2, 2), b"\x21\x43\x65\xf7")}
    mindspore("save", tmp_path / "a.ckpt", tensors, append_dict=values)
    run("convert", tmp_path / "a.ckpt", tmp_path / "b.ckpt")
    loaded = mindspore("load", tmp_path / "b.ckpt")
    assert loaded["q"] == tensors["q"]
    assert {name: loaded[name] for name in values} == values

    message = run("convert", tmp_path / "a.ckpt", tmp_path / "b.safetensors").stderr
    assert "left out: note, empty" in message
    assert "Int4 is read as I8" in message
    assert mindspore("load", tmp_path / "b.safetensors")["q"] == tensors["q"]


def test_a_pytorch_checkpoint_crosses_with_its_values(tmp_path):
    weight = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    values = {"epoch": 1 << 40, "rate": 0.1, "done": False, "name": "重"}
    torch.save({"model": {"w": weight}, "best": None, **values}, tmp_path / "a.pt")
    message = run("convert", tmp_path / "a.pt", tmp_path / "b.ckpt", "--to", "mindspore").stderr
    assert "left out: best" in message
    loaded = mindspore("load", tmp_path / "b.ckpt")
    assert loaded.pop("model.w").tolist() == weight.tolist()
    assert loaded == values

    run("convert", tmp_path / "b.ckpt", tmp_path / "c.pt")
    assert torch.equal(torch.load(tmp_path / "c.pt")["model.w"], weight)


def test_mindspore_loads_our_safetensors_of_mixed_widths(tmp_path):
    tensors = {"a": np.int8([1, 2, 3]), "b": np.float64([4]), "c": np.float16([5])}
    source = support.save(tmp_path / "a.safetensors", tensors, {"author": "me"})
    run("convert", source, tmp_path / "b.safetensors")
    assert_same(mindspore("load", tmp_path / "b.safetensors"), tensors)
    message = run("convert", source, tmp_path / "b.ckpt", "--to", "mindspore").stderr
    assert "no place for metadata: author" in message


def test_its_safetensors_get_a_format_that_the_hub_loads(tmp_path):
    mindspore("save", tmp_path / "a.safetensors", {"a": np.int8([1])})
    run("convert", tmp_path / "a.safetensors", tmp_path / "b")
    assert support.read_raw(tmp_path / "b/model.safetensors")[0]["__metadata__"] == {"format": "pt"}


def test_a_tensor_above_512_mib_is_cut_into_entries(tmp_path):
    shape, edge = [1025, 131_073], 1 << 27
    marks = {0: 1, edge - 1: 2, edge: 3, shape[0] * shape[1] - 1: 4}
    size = 4 * shape[0] * shape[1]
    header = {"w": {"dtype": "I32", "shape": shape, "data_offsets": [0, size]}}
    source = support.write_raw(tmp_path / "a.safetensors", header, b"")
    start = source.stat().st_size
    with source.open("r+b") as file:
        for index, value in marks.items():
            file.seek(start + 4 * index)
            file.write(np.int32(value).tobytes())
    run("convert", source, tmp_path / "a.ckpt", "--to", "mindspore", "--no-sync")
    with (tmp_path / "a.ckpt").open("rb") as file:
        assert b"\x1a" + varint(1 << 29) in file.read(40)
    assert mindspore("load_nonzeros", tmp_path / "a.ckpt", "w") == (tuple(shape), marks)
    run("diff", source, tmp_path / "a.ckpt")


def test_older_forms_read_as_mindspore_reads_them(tmp_path):
    wide = np.float32([[1, -2.5, 3], [4, 0.15625, 6]]).tobytes()
    data = np.arange(30, dtype=np.float64).tobytes()
    cuts = [0, 3, 5, 5, 8, 83, 160, 240]
    packed_dims = field(1, b"\x01\x02") + field(2, b"Int8") + field(3, b"\x05\x06")
    path = write(
        tmp_path / "a.ckpt",
        entry("again", [1], "Int8", b"\x01"),
        entry("scalar", [0], "Float64", np.float64(0.9).tobytes()),
        entry("wide", [2, 3], "BFloat16", wide[:10]),
        entry("wide", [2, 3], "BFloat16", wide[10:]),
        *[entry("cut", [2, 5, 3], "Float64", data[a:b]) for a, b in itertools.pairwise(cuts)],
        entry("none", [3, 0], "Float32", b""),
        field(1, field(2, packed_dims) + field(1, b"backwards")),
        entry("again", [2], "Int8", b"\x02\x03"),
        crc=True,
    )
    wanted = mindspore("load", path)
    assert wanted["scalar"].shape == ()
    assert wanted["wide"].tolist() == [[1, -2.5, 3], [4, 0.15625, 6]]
    assert_same(read(path), wanted)
    assert "saved more than once" in run("verify", path).stderr


def test_what_mindspore_misreads(tmp_path):
    lookalike = b"crc_num" + bytes(10)
    path = write(
        tmp_path / "a.ckpt",
        entry("random_op", [], "random_op", b"state"),
        entry("empty", [0], "Float32", b""),
        entry("w", [17], "UInt8", lookalike),
    )
    assert_same(read(path), {"empty": np.float32([]), "w": np.frombuffer(lookalike, np.uint8)})
    message = run("convert", path, tmp_path / "b.ckpt").stderr
    assert "random operators is left out" in message
    assert "shape [0] as a scalar: empty" in message


@pytest.mark.parametrize("ending", ["ckpt", "safetensors"])
def test_any_damage_fails_the_checksum(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    tensors = {"z": np.float32([1, 2]), "layer": np.arange(9, dtype=np.int16)}
    mindspore("save", path, tensors, crc_check=True, append_dict={"step_num": 1875, "ok": True})
    assert "1 checksum" in run("verify", path).stdout
    assert "unchecked" in run("convert", path, tmp_path / "z.safetensors", "--include", "z").stderr
    assert "crc_num" not in support.read_raw(tmp_path / "z.safetensors")[0]["__metadata__"]

    path.chmod(0o644)
    content = path.read_bytes()
    for damaged in [tensors["layer"].tobytes(), b"layer", np.int64(1875).tobytes()]:
        path.write_bytes(content)
        flip_byte(path, content.index(damaged))
        assert "checksum failed" in refused(path, tmp_path / "b.safetensors")
        run("verify", path, status=1)


@pytest.mark.parametrize("cipher", ["AES-GCM", "AES-CBC", "SM4-CBC"])
def test_encrypted_files_are_refused_by_name(tmp_path, cipher):
    path = tmp_path / "a.ckpt"
    mindspore("save", path, {"w": np.float32([1])}, enc_key=b"0123456789abcdef", enc_mode=cipher)
    assert f"encrypted MindSpore checkpoint ({cipher})" in refused(path, tmp_path / "b.safetensors")


def test_map_tensors_are_refused_by_name(tmp_path):
    mindspore("save_map_parameter", tmp_path / "a.ckpt")
    assert "'table' is a map tensor" in refused(tmp_path / "a.ckpt", tmp_path / "b.safetensors")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (entry("w", [3], "Float32", bytes(8)), "'w': Float32 [3] does not fit its 8 bytes"),
        (entry("w", [1], "HiFloat8", bytes(1)), "unknown dtype 'HiFloat8'"),
        (entry("w", [1 << 62, 4], "Int8", b""), "too large"),
        (entry("w", [1] * 17, "Int8", b"1"), "17 dimensions"),
        (entry("w\0", [1], "Int8", b"1"), "not text"),
        (entry("s", [0], "str", b"\0\xd8\0\0"), "'s' is not UTF-32"),
        (entry("w", [9], "Int8", bytes(9))[:-1], "truncated"),
        (entry("w", [1], "Int8", b"1") + b"crc_num\0", "truncated"),
        (entry("w", [1], "Int8", b"1") + b"crc_num" + b"\1" * 10, "checksum failed"),
        (entry("w", [1], "Int8", b"1") + bytes(20), "damaged at byte 18"),
    ],
)
def test_bad_files_are_refused(tmp_path, content, words):
    message = refused(write(tmp_path / "a.ckpt", content), tmp_path / "b.safetensors")
    assert "a.ckpt" in message
    assert words in message


def test_types_that_mindspore_lacks_are_reported(tmp_path):
    source = support.save(tmp_path / "a.safetensors", {"w": np.ones(2, ml_dtypes.float8_e4m3fnuz)})
    assert "has no F8_E4M3FNUZ" in refused(source, tmp_path / "b.ckpt", "--to", "mindspore")
    support.save(source, {"w": np.ones(2, ml_dtypes.float8_e4m3fn)})
    assert "cannot load" in run("convert", source, tmp_path / "b.ckpt", "--to", "mindspore").stderr
    assert_same(read(tmp_path / "b.ckpt"), support.load(source))


@pytest.mark.parametrize("start", [b"\x08\x01", b"\x0a\x01", b"\xd8\x5e"])
def test_safetensors_that_start_alike_are_not_claimed(tmp_path, start):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    path = tmp_path / "a.ckpt"
    path.write_bytes(start + bytes(6) + header.ljust(int.from_bytes(start, "little")) + b"\x07")
    assert_same(read(path), {"w": np.uint8([7])})
