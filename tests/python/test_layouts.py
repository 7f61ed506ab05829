"""Splits, reshards and merges, judged by plain NumPy slicing."""

import json
import math
import resource
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from support import DTYPES, assert_same, load, read_raw, refused, run, save, write_json, write_raw

AXES = ["dp", "tp", "ep"]


def expected_rank(tensors, layout, rank):
    mesh = layout["mesh"]
    coordinates = dict(zip(mesh, np.unravel_index(rank, list(mesh.values())), strict=True))
    splits = {rule["match"]: rule["split"] for rule in layout["tensors"]}
    slices = {}
    for name, array in tensors.items():
        for dim, axes in enumerate(splits.get(name, [])):
            for axis in [axes] if isinstance(axes, str) else axes or []:
                size = math.ceil(array.shape[dim] / mesh[axis])
                start = coordinates[axis] * size
                array = array[(slice(None),) * dim + (slice(start, start + size),)]
        slices[name] = array
    return slices


def rank_path(folder, rank, count):
    return folder / f"rank-{rank:05}-of-{count:05}.safetensors"


def assert_ranks(folder, tensors, layout):
    count = math.prod(layout["mesh"].values())
    assert len(list(folder.iterdir())) == count
    for rank in range(count):
        assert_same(load(rank_path(folder, rank, count)), expected_rank(tensors, layout, rank))


@st.composite
def models(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    tensors = {}
    for index in range(draw(st.integers(1, 4))):
        shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 5, 7, 12, 33, 130]), max_size=3))
        dtype = np.dtype(DTYPES[draw(st.sampled_from(["U8", "BF16", "F32", "I64", "C64"]))])
        data = rng.bytes(math.prod(shape) * dtype.itemsize)
        tensors[f"t{index}"] = np.frombuffer(data, dtype).reshape(shape)
    return tensors


@st.composite
def layouts(draw, tensors):
    mesh = {axis: draw(st.integers(1, 4)) for axis in AXES[: draw(st.integers(1, 3))]}
    rules = []
    for name, array in tensors.items():
        split = [[] for _ in array.shape]
        for axis in draw(st.permutations(list(mesh))):
            dim = draw(st.integers(0, array.ndim))
            if dim < array.ndim:
                split[dim].append(axis)
        rules.append({"match": name, "split": [a[0] if len(a) == 1 else a or None for a in split]})
    return {"mesh": mesh, "tensors": rules}


@settings(max_examples=120)
@given(st.data())
def test_any_mesh_to_any_mesh_matches_numpy(data):
    tensors = data.draw(models())
    first, second = data.draw(layouts(tensors)), data.draw(layouts(tensors))
    tuning = ["--no-sync", "--memory", data.draw(st.sampled_from(["16KiB", "100KiB", "40MiB"]))]
    with tempfile.TemporaryDirectory() as scratch:
        at = Path(scratch)
        save(at / "in.safetensors", tensors)
        write_json(at / "first.json", first)
        write_json(at / "second.json", second)
        run("convert", at / "in.safetensors", at / "a", "--layout", at / "first.json", *tuning)
        assert_ranks(at / "a", tensors, first)
        run("convert", at / "a", at / "b", "--layout", at / "second.json", *tuning)
        assert_ranks(at / "b", tensors, second)
        run("convert", at / "b", at / "out.safetensors", *tuning)
        assert_same(load(at / "out.safetensors"), tensors)


@settings(max_examples=60)
@given(st.data())
def test_bare_rank_files_merge_by_a_source_layout(data):
    tensors = data.draw(models())
    layout = data.draw(layouts(tensors))
    with tempfile.TemporaryDirectory() as scratch:
        at = Path(scratch)
        (at / "bare").mkdir()
        for rank in range(math.prod(layout["mesh"].values())):
            save(at / "bare" / f"part_{rank}.safetensors", expected_rank(tensors, layout, rank))
        described = ["--src-layout", write_json(at / "layout.json", layout), "--no-sync"]
        run("convert", at / "bare", at / "out.safetensors", *described)
        assert_same(load(at / "out.safetensors"), tensors)


def rows_layout(ranks, split=("tp",)):
    return {"mesh": {"tp": ranks}, "tensors": [{"match": "w", "split": list(split)}]}


@pytest.mark.parametrize(("size", "parts"), [(7, [3, 3, 1]), (2, [1, 1, 0])])
def test_parts_are_cut_as_in_dtensor(tmp_path, size, parts):
    source = save(tmp_path / "in.safetensors", {"w": np.arange(size)})
    run("convert", source, tmp_path / "r", "--layout", write_json(tmp_path / "l", rows_layout(3)))
    assert [len(load(rank_path(tmp_path / "r", rank, 3))["w"]) for rank in range(3)] == parts


def test_output_does_not_depend_on_threads_or_memory(tmp_path):
    tensors = {"w": np.random.default_rng(0).standard_normal((1001, 1403), np.float32)}
    source = save(tmp_path / "in.safetensors", tensors)
    layout = rows_layout(3, [None, "tp"])
    options = ["--layout", write_json(tmp_path / "l", layout), "--dtype", "f16", "--no-sync"]
    outputs = set()
    for threads, memory in [(1, "40MiB"), (7, "300KiB"), (3, "2MB")]:
        out = tmp_path / f"out{threads}"
        run("convert", source, out, *options, "--threads", threads, "--memory", memory)
        assert_ranks(out, {"w": tensors["w"].astype(np.float16)}, layout)
        outputs.add(tuple(path.read_bytes() for path in sorted(out.iterdir())))
    assert len(outputs) == 1


def test_rank_files_follow_the_documented_format(tmp_path):
    tensors = {"w": np.arange(35, dtype=np.float32).reshape(5, 7), "b": np.arange(3, dtype=np.int8)}
    source = save(tmp_path / "in.safetensors", tensors, {"format": "np", "author": "me"})
    layout = write_json(tmp_path / "l", rows_layout(2, [None, "tp"]))
    run("convert", source, tmp_path / "r", "--layout", layout)

    with safe_open(rank_path(tmp_path / "r", 1, 2), "np") as file:
        metadata, w = file.metadata(), file.get_tensor("w")
    assert (metadata["format"], metadata["author"]) == ("pt", "me")
    assert np.array_equal(w, tensors["w"][:, 4:])
    text = metadata["retensor"]
    entry = json.loads(text)
    assert (entry["version"], entry["rank"], entry["ranks"], entry["mesh"]) == (1, 1, 2, {"tp": 2})
    assert entry["tensors"] == [
        [f"{zlib.crc32(tensors['b']):08x}"],
        [f"{zlib.crc32(w):08x}", [5, 7], [[0, 5], [4, 3]]],
    ]
    covered = text[: text.rindex(',"check":')] + "\nb I8 [3]\nw F32 [5,3]"
    assert entry["check"] == f"{zlib.crc32(covered.encode()):08x}"


def test_many_ranks_need_few_descriptors(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))

    tensors = {"w": np.arange(300 * 2000, dtype=np.int32).reshape(2000, 300)}
    source = save(tmp_path / "in.safetensors", tensors)
    layout = write_json(tmp_path / "l", rows_layout(150, [None, "tp"]))
    run("convert", source, tmp_path / "r", "--layout", layout, "--no-sync", preexec_fn=limit)
    run("convert", tmp_path / "r", tmp_path / "out.safetensors", preexec_fn=limit)
    assert_same(load(tmp_path / "out.safetensors"), tensors)


@pytest.mark.parametrize(("dtype", "bits"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)])
def test_packed_values_split_between_bytes_only(tmp_path, dtype, bits):
    packed = np.arange(6 * bits, dtype=np.uint8).reshape(6, bits)
    header = {"w": {"dtype": dtype, "shape": [6, 8], "data_offsets": [0, packed.size]}}
    source = write_raw(tmp_path / "in.safetensors", header, packed.tobytes())
    halves = write_json(tmp_path / "halves", rows_layout(2, [None, "tp"]))
    run("convert", source, tmp_path / "r", "--layout", halves)
    header, data = read_raw(rank_path(tmp_path / "r", 1, 2))
    assert (header["w"]["shape"], data) == ([6, 4], packed[:, bits // 2 :].tobytes())
    run("convert", tmp_path / "r", tmp_path / "out.safetensors")
    assert read_raw(tmp_path / "out.safetensors")[1] == packed.tobytes()

    thirds = write_json(tmp_path / "thirds", rows_layout(3, [None, "tp"]))
    assert "inside a byte" in refused(source, tmp_path / "bad", "--layout", thirds)


def test_the_first_matching_rule_wins_and_stars_cross_dots(tmp_path):
    square = np.arange(16).reshape(4, 4)
    source = save(tmp_path / "in.safetensors", {"a.0.o.w": square, "a.0.q.w": square, "n": square})
    rules = [{"match": "*o.w", "split": [None, "tp"]}, {"match": "a*", "split": ["tp"]}]
    layout = write_json(tmp_path / "l", {"mesh": {"tp": 2}, "tensors": rules})
    run("convert", source, tmp_path / "r", "--layout", layout)
    wanted = {"a.0.o.w": square[:, 2:], "a.0.q.w": square[2:], "n": square}
    assert_same(load(rank_path(tmp_path / "r", 1, 2)), wanted)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_layout_reads_the_same_however_it_was_saved(tmp_path, encoding):
    tensors = {"wé😀": np.arange(4)}
    layout = {"mesh": {"tp": 2}, "tensors": [{"match": "wé😀", "split": ["tp"]}]}
    text = json.dumps(layout, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "l").write_bytes(text.encode(encoding))
    source = save(tmp_path / "in.safetensors", tensors)
    run("convert", source, tmp_path / "r", "--layout", tmp_path / "l")
    assert_ranks(tmp_path / "r", tensors, layout)


def with_rule(rule):
    return json.dumps({"mesh": {"tp": 2}, "tensors": [{"match": "*", "split": []}, rule]})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"mesh": {"tp": 2},\n"tensors": [],\n}', ["line 4", "comma"]),
        ('{"mesh": {"tp": 2, "tp": 3}}', ["line 1", "duplicate"]),
        ('{"mesh": {"tp": 2}, "tensor": []}', ["'tensor'", "did you mean 'tensors'"]),
        ('{"tensors": []}', ["mesh"]),
        ('{"mesh": {"tp": 0}}', ["mesh.tp"]),
        ('{"mesh": {"tp": "2"}}', ["mesh.tp"]),
        ('{"mesh": {"a": 1000, "b": 1000}}', ["mesh.b", "limit"]),
        ('{"version": 2, "mesh": {"tp": 2}}', ["version"]),
        (with_rule({"match": "*", "split": ["pp"]}), ["tensors[1]", "split[0]", "'pp'"]),
        (with_rule({"match": "*", "split": ["tp", "tp"]}), ["tensors[1]", "twice"]),
        (with_rule({"match": "*", "split": "tp"}), ["tensors[1]", "split"]),
        (with_rule({"match": "*", "spilt": ["tp"]}), ["did you mean 'split'"]),
        (with_rule({"match": "*q_prj.weight", "split": []}), ["did you mean 'h.q_proj.weight'"]),
        (
            '{"mesh": {"tp": 2}, "tensors": [{"match": "*", "split": [null, "tp"]}]}',
            ["dimension 1", "h.q_proj.weight"],
        ),
    ],
)
def test_a_wrong_layout_gets_its_line_or_key_named(tmp_path, text, words):
    source = save(tmp_path / "in.safetensors", {"h.q_proj.weight": np.arange(4)})
    (tmp_path / "wrong.json").write_text(text)
    message = refused(source, tmp_path / "r", "--layout", tmp_path / "wrong.json")
    assert all(word in message for word in ["wrong.json", *words]), message


@pytest.fixture
def bare(tmp_path):
    (tmp_path / "bare").mkdir()
    for rank in range(3):
        save(tmp_path / "bare" / f"r{rank}.safetensors", {"w": np.arange(2), "n": np.ones(2)})
    return tmp_path / "bare", ["--src-layout", write_json(tmp_path / "l", rows_layout(3))]


def test_bare_ranks_are_never_guessed_at(tmp_path, bare):
    folder, layout = bare
    assert "--src-layout" in refused(folder, tmp_path / "out")
    save(folder / "r0.safetensors", {"w": np.arange(1), "n": np.ones(2)})
    assert "r0.safetensors: tensor 'w'" in refused(folder, tmp_path / "out", *layout)
    save(folder / "r0.safetensors", {"w": np.arange(2)})
    assert "r0.safetensors: tensor 'n' is missing" in refused(folder, tmp_path / "out", *layout)
    (folder / "r1.safetensors").unlink()
    assert "number 1 is missing" in refused(folder, tmp_path / "out", *layout)


def test_replicas_that_differ_are_an_error_unless_the_first_is_asked_for(tmp_path, bare):
    folder, layout = bare
    save(folder / "r2.safetensors", {"w": np.arange(2), "n": np.array([1.0, 2.0])})
    message = refused(folder, tmp_path / "out.safetensors", *layout)
    assert "r2.safetensors: tensor 'n': replicas differ" in message
    assert "replicas differ" in run("verify", folder, *layout, status=1).stdout
    run("convert", folder, tmp_path / "out.safetensors", *layout, "--replicas", "first")
    assert load(tmp_path / "out.safetensors")["n"].tolist() == [1, 1]
