"""The package without PyTorch: jobs, arrays, slicing, errors, signals and fork."""

import array
import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import retensor
import support

LAYOUT = {"mesh": {"tp": 3}, "tensors": [{"match": "a.w", "split": [None, "tp"]}]}


@pytest.fixture
def weights():
    rng = np.random.default_rng(0)
    return {"a.w": rng.normal(size=(4, 7)).astype(np.float32), "a.n": np.arange(3)}


@pytest.fixture
def source(tmp_path, weights):
    return support.save(tmp_path / "in.safetensors", weights)


def run_python(script, *args):
    done = subprocess.run(
        [sys.executable, "-c", script, *args], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_import_brings_in_neither_numpy_nor_pytorch():
    script = "import sys, retensor; print({'torch', 'numpy'} & set(sys.modules))"
    assert run_python(script) == "set()\n"


def test_convert_writes_what_the_command_does(tmp_path, source):
    options = ["--dtype", "bf16", "--select", "a", "--exclude", "n", "--rename", "w=>v"]
    support.run("convert", source, tmp_path / "theirs.safetensors", *options)
    ours, calls = tmp_path / "ours.safetensors", []
    report = retensor.convert(
        source,
        ours,
        dtype=ml_dtypes.bfloat16,
        select="a",
        exclude="n",
        rename={"w": "v"},
        memory="8MiB",
        progress=lambda *counts: calls.append(counts),
    )
    assert ours.read_bytes() == (tmp_path / "theirs.safetensors").read_bytes()
    assert (report.files, report.tensor_count) == ({str(ours): ours.stat().st_size}, 1)
    assert calls[-1] == (112, 112)


def test_open_diff_and_verify(tmp_path, source, weights):
    retensor.convert(source, tmp_path / "ranks", layout=LAYOUT)
    with retensor.open(tmp_path / "ranks") as ranks:
        assert (ranks.rank_count, ranks["a.w"]) == (3, retensor.TensorInfo("F32", (4, 7), 112))
        assert retensor.diff(ranks, source).ok
        assert retensor.verify(ranks).checksums_passed
    with pytest.raises(ValueError, match="closed"):
        retensor.verify(ranks)
    weights["a.w"][1, 2] += 0.5
    other = support.save(tmp_path / "other.safetensors", weights)
    (finding,) = retensor.diff(source, other).findings
    assert (finding.kind, finding.tensor, finding.mismatch_count) == ("values", "a.w", 1)
    assert not retensor.diff(source, other, atol=0.4).ok
    assert retensor.diff(source, other, atol=0.6).ok


def test_load_reads_one_rank(source, weights):
    for rank in range(3):
        got = retensor.load(
            source, pickle.loads(pickle.dumps(retensor.Layout(LAYOUT))), rank, "f16", "numpy"
        )
        part = weights["a.w"][:, 3 * rank : 3 * rank + 3].astype(np.float16)
        support.assert_same(got, weights | {"a.w": part})


def test_every_dtype_and_stride_is_saved_and_loaded(tmp_path):
    values = np.arange(1, 25).reshape(2, 3, 4)
    arrays = {name: values.astype(kind)[::-1, :, ::2].T for name, kind in support.DTYPES.items()}
    arrays |= {"scalar": np.float32(2), "empty": np.zeros((0, 2)), "swapped": values.astype(">i4")}
    retensor.save(arrays, tmp_path / "all.safetensors")
    arrays["swapped"] = values.astype(np.int32)
    support.assert_same(support.load(tmp_path / "all.safetensors"), arrays)
    support.assert_same(retensor.load(tmp_path / "all.safetensors", framework="numpy"), arrays)


def test_save_names_nested_leaves_and_reports_what_it_leaves_out(tmp_path, caplog):
    nested = {
        "a": [array.array("f", [1, 2]), None],
        "b": {3: retensor.Parameter(np.ones(1))},
        "set": {1},
    }
    retensor.save(nested, tmp_path / "out.safetensors")
    wanted = {"a.0": np.array([1, 2], np.float32), "b.3": np.ones(1)}
    support.assert_same(support.load(tmp_path / "out.safetensors"), wanted)
    assert "set" in caplog.text


def test_tensor_speaks_both_protocols_and_keeps_its_memory():
    class OldProducer:
        def __dlpack__(self, stream=None):
            return retensor.Tensor(np.arange(6).reshape(2, 3).T).__dlpack__()

    tensor = retensor.Tensor(OldProducer())
    assert (
        np.from_dlpack(tensor).tolist() == memoryview(tensor).tolist() == [[0, 3], [1, 4], [2, 5]]
    )
    assert not np.shares_memory(np.from_dlpack(tensor, copy=True), np.from_dlpack(tensor))
    assert not np.from_dlpack(retensor.Tensor(b"ab")).flags.writeable
    memory = bytearray(2)
    view = retensor.Tensor(memory).view("float8_e5m2")
    with pytest.raises(BufferError):
        memory.clear()
    with pytest.raises(BufferError, match="no format"):
        memoryview(view)
    del view
    memory.clear()


def test_errors_are_ordinary_exceptions(tmp_path, source):
    out, big = tmp_path / "out.safetensors", tmp_path / "big.safetensors"
    retensor.save({"w": np.full(4, 1e9, np.float32)}, big)
    (tmp_path / "junk").write_bytes(b"junk" * 9)
    for error, message, args, options in [
        (FileNotFoundError, "absent", (tmp_path / "absent", out), {}),
        (FileExistsError, "`force=`", (source, big), {}),
        (retensor.FormatError, "junk", (tmp_path / "junk", out), {}),
        (OverflowError, "'w'", (big, out), {"dtype": "f16"}),
        (ValueError, "bf17", (source, out), {"dtype": "bf17"}),
        (ValueError, "size such as", (source, out), {"memory": "lots"}),
        (ValueError, "config", (source, tmp_path / "ranks"), {"tp": 2}),
        (ValueError, "no-such-rule", (source, out), {"rules": "no-such-rule"}),
        (TypeError, "no option 'dtpye'", (source, out), {"dtpye": "f16"}),
        (TypeError, "include must be a str", (source, out), {"include": [1]}),
        (ZeroDivisionError, None, (source, out), {"progress": lambda *_: 1 / 0}),
    ]:
        with pytest.raises(error, match=message):
            retensor.convert(*args, **options)
    assert not out.exists()
    files = retensor.convert(source, tmp_path / "ranks", layout=LAYOUT).files
    support.flip_byte(Path(min(files)), -1)
    with pytest.raises(retensor.CorruptError):
        retensor.load(tmp_path / "ranks", framework="dlpack")


def test_a_long_job_releases_the_gil_and_stops_on_ctrl_c(tmp_path):
    """The thread that sends the signal can run only while the job is without the GIL."""
    size = 1 << 36
    header = {"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    path = support.write_raw(tmp_path / "sparse.safetensors", header, b"")
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)
    script = """
import os, signal, sys, threading, time, retensor
signal.signal(signal.SIGINT, signal.default_int_handler)
def bytes_read():
    return int(open("/proc/self/io").readline().split()[1])
def interrupt():
    while bytes_read() < 1 << 28:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
try:
    retensor.diff(sys.argv[1], sys.argv[1])
except KeyboardInterrupt:
    print(bytes_read() < os.path.getsize(sys.argv[1]))
"""
    assert run_python(script, path) == "True\n"


def test_the_pool_survives_fork():
    script = """
import os, retensor
data = bytes(range(256)) * (1 << 17)
def work():
    return retensor.load_tensor(data, [2], [0], 1) == data[len(data) // 2 :]
assert work()
if not os.fork():
    wanted_threads = min(2, len(os.sched_getaffinity(0)))
    os._exit(0 if work() and len(os.listdir("/proc/self/task")) >= wanted_threads else 1)
print(os.wait()[1])
"""
    assert run_python(script) == "0\n"


def reference_slice(whole, dev_mat, tensor_map, rank):
    place = np.unravel_index(rank, dev_mat)
    for dim, value in enumerate(tensor_map):
        if value >= 0:
            whole = np.split(whole, dev_mat[-1 - value], dim)[place[-1 - value]]
    return whole


def test_slices_and_merges_follow_the_rule():
    whole = np.arange(72).reshape(6, 12).astype(ml_dtypes.bfloat16)
    maps = [list(pair) for pair in itertools.permutations([-1, 0, 1, 2], 2)]
    for train, predict in zip(maps, reversed(maps), strict=True):
        parts = [retensor.load_tensor(whole, (2, 3, 2), train, rank) for rank in range(12)]
        for rank, part in enumerate(parts):
            support.assert_same({0: part}, {0: reference_slice(whole, (2, 3, 2), train, rank)})
        slices = [retensor.Parameter(part, "w", False, True) for part in parts]
        merged = retensor.merge_sliced_parameter(slices, {"w": [[2, 3, 2], train]})
        assert (merged.name, merged.requires_grad, merged.layerwise_parallel) == ("w", False, True)
        support.assert_same({0: merged.data}, {0: whole})
        strategies = {"w": [[2, 3, 2], train]}, {"w": [[3, 1, 2], predict, [0], 0]}
        part = retensor.merge_and_split(slices, *strategies, 5).data
        support.assert_same({0: part}, {0: reference_slice(whole, (3, 1, 2), predict, 5)})


def test_uneven_field_tuple_and_plain_merges():
    def merge(parts, strategy, **options):
        slices = [retensor.Parameter(np.array(part)[:, None], "w") for part in parts]
        return retensor.merge_sliced_parameter(slices, strategy, **options).data[:, 0].tolist()

    assert merge([[1], [2, 3]], None) == merge([[1], [2, 3]], {}) == [1, 2, 3]
    assert merge([[1], [2, 3, 4]], {"w": [[2], [0, -1], [1, 3]]}) == [1, 2, 3, 4]
    assert merge([[1, 2], [3, 4]], {"w": [[2], [0, -1], [], 2]}) == [1, 3, 2, 4]
    by_tuple = {"w": {"dev_mat": [2, 2], "tensor_map": [(0, 1), -1]}}
    assert merge([[0], [2], [1], [3]], by_tuple) == [0, 1, 2, 3]
    assert merge([[1], [2]], {"mesh": {"x": 2}, "tensors": [{"match": "w", "split": ["x"]}]}) == [
        1,
        2,
    ]
    assert merge([[1], [2]], {"w": [[2], [-1, -1]]}, replicas="first") == [1]
    with pytest.raises(retensor.CorruptError):
        merge([[1], [2]], {"w": [[2], [-1, -1]]})
    with pytest.raises(KeyError):
        merge([[1]], {"other": [[1], [-1, -1]]})


def test_layerwise_loading():
    new, old = retensor.Parameter(np.arange(6).reshape(3, 2)), retensor.Parameter(np.zeros((1, 2)))
    for _ in range(2):
        assert retensor.load_tensor_for_layerwise(new, old, 2, 3).data.tolist() == [[4, 5]]
        assert new.data.tolist() == [[4, 5]]


def test_slicing_returns_the_same_kind_and_names_wrong_arguments():
    numbers = array.array("h", [1, 2])
    assert retensor.load_tensor(numbers, [2], [0], 1).tolist() == [2]
    assert type(retensor.load_tensor(retensor.Tensor(numbers), [2], [0], 1)) is retensor.Tensor
    good = {"tensor": numbers, "dev_mat": [2], "tensor_map": (0,), "rank": 0}
    for name, wrong in itertools.product(good, [None, 1.5, "2", [0.5]]):
        with pytest.raises(TypeError, match=f"^{name}"):
            retensor.load_tensor(**good | {name: wrong})
    with pytest.raises(ValueError, match="rank"):
        retensor.load_tensor(numbers, [2], [0], 2)


def test_src_layout_describes_the_first_side_of_a_diff(tmp_path):
    whole = np.arange(6, dtype=np.float32)
    (tmp_path / "ranks").mkdir()
    for rank, part in enumerate(np.split(whole, 2)):
        support.save(tmp_path / "ranks" / f"part{rank}.safetensors", {"w": part})
    merged = support.save(tmp_path / "merged.safetensors", {"w": whole})
    layout = {"mesh": {"tp": 2}, "tensors": [{"match": "w", "split": ["tp"]}]}
    assert retensor.diff(tmp_path / "ranks", merged, src_layout=layout).ok


def test_logged_notes_spell_options_as_python_does(caplog):
    retensor.verify(support.SAMPLES / "zip.pt", optimizer=True)
    assert "so `optimizer=` adds nothing" in caplog.text
