""".npz and .npy files, against NumPy."""

import os
import zipfile

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, flip_byte, load, refused, run, save, write_json

CODES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]


def random_array(shape, code="f4"):
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 100, shape) + (1j * rng.uniform(0, 1, shape) if "c" in code else 0)
    return np.asarray(values > 50 if "?" in code else values).astype(code)


def arrays():
    made = {"scalar": random_array(()), "empty": random_array((0, 3)), "a/é.npy": random_array(2)}
    for code in CODES:
        made[code] = random_array((3, 5), code)
        made[f"big.{code}"] = np.asfortranarray(random_array((2, 3, 4), ">" + code))
    return made


def native(wanted):
    return {name: array.astype(array.dtype.newbyteorder("=")) for name, array in wanted.items()}


def converted(source, *options, **process):
    out = source.parent / "out.safetensors"
    run("convert", source, out, "--force", "--no-sync", *options, **process)
    return load(out)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_every_dtype_and_order_both_ways(tmp_path, savez):
    savez(tmp_path / "in.npz", **arrays())
    narrow = {name: array for name, array in arrays().items() if "c16" not in name}
    assert_same(converted(tmp_path / "in.npz", "--exclude", "*c16"), native(narrow))

    run("convert", tmp_path / "in.npz", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as got:
        assert_same({name: got[name + ".npy"] for name in got.files}, native(arrays()))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy(tmp_path, version):
    array = np.asfortranarray(random_array((4, 7), ">f8"))
    with open(tmp_path / "in.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    assert_same(converted(tmp_path / "in.npy"), native({"tensor": array}))
    os.truncate(tmp_path / "in.npy", (tmp_path / "in.npy").stat().st_size - 1)
    assert "truncated" in refused(tmp_path / "in.npy", tmp_path / "out.npz")


def test_only_strided_reads_of_a_large_deflated_array_need_a_temporary_file(tmp_path):
    array = (np.arange(3000 * 1500, dtype="i4") % 1009).reshape(3000, 1500)
    no_room = {"env": os.environ | {"TMPDIR": str(tmp_path / "missing")}}
    np.savez_compressed(tmp_path / "rows.npz", a=array)
    assert_same(converted(tmp_path / "rows.npz", "--threads", "8", **no_room), {"a": array})

    np.savez_compressed(tmp_path / "columns.npz", a=array.T)
    options = "--threads", "4", "--memory", "2MiB"
    assert_same(converted(tmp_path / "columns.npz", *options), {"a": array.T})
    assert "TMPDIR" in refused(tmp_path / "columns.npz", tmp_path / "x.npz", *options, **no_room)


def test_arrays_that_are_no_tensors(tmp_path):
    others = {
        "text": np.array(["a"]),
        "objects": np.array([{}, None]),
        "records": np.zeros(2, [(f"field{i}", "f4") for i in range(500)]),
        "dates": np.zeros(2, "M8[ns]"),
    }
    np.savez(tmp_path / "in.npz", w=random_array(3), **others)
    message = run("convert", tmp_path / "in.npz", tmp_path / "out.safetensors").stderr
    assert "4 other values are left out" in message
    assert list(load(tmp_path / "out.safetensors")) == ["w"]
    assert "5 checksums checked" in run("verify", tmp_path / "in.npz").stdout

    np.save(tmp_path / "text.npy", others["text"])
    assert "no tensor" in refused(tmp_path / "text.npy", tmp_path / "out.npz")
    np.savez(tmp_path / "raw.npz", w=np.ones(2, ml_dtypes.bfloat16))
    assert "tensor 'w': has the dtype" in refused(tmp_path / "raw.npz", tmp_path / "out.npz")


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_damage_is_found(tmp_path, savez):
    path = tmp_path / "in.npz"
    for offset in 500, 30_000:
        savez(path, w=random_array((100, 100)))
        flip_byte(path, offset)
        assert "checksum" in refused(path, tmp_path / "out.safetensors")


def test_bf16_needs_a_cast(tmp_path):
    weight = random_array((3, 4)).astype(ml_dtypes.bfloat16)
    source = save(tmp_path / "in.safetensors", {"w": weight})
    assert "--dtype f32" in refused(source, tmp_path / "out.npz")
    run("convert", source, tmp_path / "out.npz", "--dtype", "f32")
    assert_same(dict(np.load(tmp_path / "out.npz")), {"w": weight.astype("f4")})


def test_more_members_than_a_plain_zip_counts(tmp_path):
    many = {f"t{i}": np.array(i, "i4") for i in range(66_000)}
    run("convert", save(tmp_path / "in.safetensors", many), tmp_path / "many.npz", "--no-sync")
    with zipfile.ZipFile(tmp_path / "many.npz") as archive:
        assert len(archive.namelist()) == len(many)
        assert np.load(archive.open("t65999.npy")) == 65_999
    run("diff", tmp_path / "in.safetensors", tmp_path / "many.npz")


def test_folders_and_empty_archives(tmp_path):
    model = {"w": random_array((5, 2))}
    source = save(tmp_path / "in.safetensors", model)
    rules = [{"match": "w", "split": ["tp"]}]
    layout = write_json(tmp_path / "layout.json", {"mesh": {"tp": 2}, "tensors": rules})
    run("convert", source, tmp_path / "ranks", "--to", "npz", "--layout", layout)
    assert_same(dict(np.load(tmp_path / "ranks/rank-00001-of-00002.npz")), {"w": model["w"][3:]})
    assert_same(converted(tmp_path / "ranks", "--src-layout", layout), model)

    run("convert", source, tmp_path / "one", "--to", "npz")
    assert_same(dict(np.load(tmp_path / "one/model.npz")), model)
    np.savez(tmp_path / "none.npz")
    assert converted(tmp_path / "none.npz") == {}
