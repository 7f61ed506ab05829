"""Ranks save their parts of a flat buffer, each in its own process, and the command merges them."""

import json
import subprocess
import sys
import zlib

import numpy as np
import pytest
from library import Tensor, call, flatten, lib
from safetensors.numpy import load_file
from support import assert_same, load, read_raw, refused, run, write_raw

RANKS = 3


def parameters():
    rng = np.random.default_rng(0)
    embed = rng.standard_normal((70, 9), np.float32)
    return {
        "embed": embed,
        "conv": rng.standard_normal((8, 5, 7, 6), np.float32).transpose(0, 3, 1, 2),
        "scale": np.array(0.5, np.float32),
        "transposed": rng.standard_normal((301, 207)).astype(np.float16).T,
        "empty": np.empty((0, 4), np.float32),
        "reversed": np.arange(11)[::-1],
        "head": embed.T,
    }


def save_part(folder, rank, rank_count):
    tensors = []
    for name, array in parameters().items():
        tensors.append(Tensor.of(array))
        call("rt_tensor_set_name", tensors[-1], name.encode())
    flat = flatten(tensors, rank_count)
    call("rt_flat_save_part", flat, str(folder).encode(), b"step 7", rank, rank_count, None)
    lib.rt_flat_free(flat)


@pytest.fixture
def parts(tmp_path):
    for rank in range(RANKS):
        save_part(tmp_path / "parts", rank, RANKS)
    return tmp_path / "parts"


def test_parts_from_separate_processes_merge(tmp_path):
    folder = tmp_path / "run" / "step-7"
    ranks = [
        subprocess.Popen([sys.executable, __file__, folder, str(rank), str(RANKS)])
        for rank in range(RANKS)
    ]
    assert [rank.wait() for rank in ranks] == [0] * RANKS
    assert len(list(folder.iterdir())) == RANKS
    run("verify", folder)
    run("convert", folder, tmp_path / "merged.safetensors")
    assert_same(load(tmp_path / "merged.safetensors"), parameters())


def test_the_files_are_as_documented(parts):
    held = dict.fromkeys(parameters(), 0)
    for path in sorted(parts.iterdir()):
        stored = load_file(path)
        entry = json.loads(read_raw(path)[0]["__metadata__"]["retensor"])
        for name, (crc, shape, place) in zip(sorted(stored), entry["tensors"], strict=True):
            full = parameters()[name]
            assert (crc, shape) == (f"{zlib.crc32(stored[name]):08x}", list(full.shape))
            ordered = full.transpose(place.get("order", range(full.ndim))).ravel()
            np.testing.assert_array_equal(
                stored[name], ordered[place["first"] :][: len(stored[name])], strict=True
            )
            held[name] += len(stored[name])
    assert held == {name: array.size for name, array in parameters().items()}


def test_a_lone_part_is_not_taken_for_the_model(tmp_path):
    save_part(tmp_path / "parts", 0, 1)
    (file,) = (tmp_path / "parts").iterdir()
    assert "name its folder" in refused(file, tmp_path / "out.safetensors")


def rewrite_record(path, name, shape, place):
    """Changes a record, and makes the header's check agree."""
    header, data = read_raw(path)
    entry = json.loads(header["__metadata__"]["retensor"])
    names = sorted(header.keys() - {"__metadata__"})
    entry["tensors"][names.index(name)][1:] = shape, place
    del entry["check"]
    text = json.dumps(entry)[:-1]
    covered = text + "".join(f"\n{n} {header[n]['dtype']} {header[n]['shape']}" for n in names)
    header["__metadata__"]["retensor"] = f'{text},"check":"{zlib.crc32(covered.encode()):08x}"}}'
    write_raw(path, header, data)


@pytest.mark.parametrize(
    ("shape", "place", "words"),
    [
        ([207, 301], {"first": 20769, "order": [1, 1]}, "malformed range"),
        ([207, 301], {"first": 20769, "order": [2, 0]}, "malformed range"),
        ([207, 301], {"first": 20769, "order": [1]}, "malformed range"),
        ([207, 301], {"order": [1, 0]}, "malformed range"),
        ([207, 301], {"first": -1, "order": [1, 0]}, "lie outside"),
        ([207, 301], {"first": 2**63 - 1, "order": [1, 0]}, "lie outside"),
        ([207, 301], {"first": 20770, "order": [1, 0]}, "'transposed'"),
        ([207, 301], {"first": 20769}, "'transposed'"),
        ([301, 207], {"first": 20769}, "its full shape"),
    ],
)
def test_a_wrong_range_is_refused(parts, shape, place, words):
    path = parts / "rank-00001-of-00003.safetensors"
    rewrite_record(path, "transposed", [207, 301], {"first": 20769, "order": [1, 0]})
    run("verify", parts)
    rewrite_record(path, "transposed", shape, place)
    assert words in refused(parts, parts.parent / "out.safetensors")


if __name__ == "__main__":
    save_part(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
