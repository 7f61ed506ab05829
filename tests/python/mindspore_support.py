"""Calls the real MindSpore, and states its slicing rules a second time in NumPy."""

import atexit
import functools
import math
import os
import pickle
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
from support import environment_python

TYPES = {
    "Bool": np.bool_, "Int8": np.int8, "UInt8": np.uint8, "Int16": np.int16, "UInt16": np.uint16,
    "Int32": np.int32, "UInt32": np.uint32, "Int64": np.int64, "UInt64": np.uint64,
    "Float16": np.float16, "BFloat16": ml_dtypes.bfloat16, "Float32": np.float32,
    "Float64": np.float64, "Complex64": np.complex64,
}  # fmt: skip


class MindSporeError(Exception):
    pass


def encode(value):
    if isinstance(value, np.ndarray):
        kind = next(name for name, dtype in TYPES.items() if value.dtype == dtype)
        return kind, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def decode(value):
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    if isinstance(value, tuple) and value[0] in TYPES:
        return np.frombuffer(value[2], TYPES[value[0]]).reshape(value[1])
    return value


@functools.cache
def judge_process():
    process = subprocess.Popen(
        [environment_python("mindspore"), Path(__file__).with_name("mindspore_judge.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "GLOG_v": "4", "PYTHONWARNINGS": "ignore"},
    )
    atexit.register(process.communicate)
    return process


def mindspore(function, *args, **options):
    """Calls a function of mindspore_judge.py or of mindspore.parallel."""
    process = judge_process()
    pickle.dump((function, encode(list(args)), encode(options)), process.stdin)
    process.stdin.flush()
    result, failure = pickle.load(process.stdout)
    if failure:
        raise MindSporeError(failure)
    return decode(result)


def item(dev_mat, tensor_map, rows=(), field=0, optimizer=0):
    """One tensor's layout, as a JSON strategy has it."""
    layout = {"dev_matrix": dev_mat, "tensor_map": tensor_map, "param_split_shape": list(rows)}
    group = replica_group(layout, 0)
    step = (group[-1] - group[0]) // (len(group) - 1) if optimizer else 0
    return layout | {
        "field": field,
        "opt_weight_shard_step": step,
        "opt_weight_shard_size": optimizer,
    }


def runs_of(layout, rank):
    """For each dimension, which of how many runs the rank holds."""
    sizes = layout["dev_matrix"][::-1]
    place = np.unravel_index(rank, layout["dev_matrix"])[::-1]
    runs = []
    for axes in layout["tensor_map"]:
        index, count = 0, 1
        for axis in np.ravel(axes):
            if axis >= 0:
                index, count = index * sizes[axis] + place[axis], count * sizes[axis]
        runs.append((index, count))
    return runs


def rank_count(layout):
    return math.prod(layout["dev_matrix"])


def replica_group(layout, rank):
    return [r for r in range(rank_count(layout)) if runs_of(layout, r) == runs_of(layout, rank)]


def slice_of(array, layout, rank):
    if layout["field"]:
        fields = array.reshape(layout["field"], rank_count(layout), -1, *array.shape[1:])
        return fields[:, rank].reshape(-1, *array.shape[1:])
    runs = runs_of(layout, rank)
    for dim, (index, count) in enumerate(runs):
        rows = layout["param_split_shape"] if dim == 0 else []
        cuts = np.cumsum(rows[:: len(rows) // count])[:-1] if rows else count
        array = np.split(array, cuts, dim)[index]
    if parts := layout["opt_weight_shard_size"]:
        group = replica_group(layout, rank)
        parts = len(group) if parts == -1 else parts
        array = np.split(array, parts)[group.index(rank) % parts]
    return array


def random_dev_mat(rng, ranks):
    sizes = []
    while ranks > 1:
        sizes.append(rng.choice([size for size in range(2, ranks + 1) if ranks % size == 0]))
        ranks //= sizes[-1]
    return sizes or [1]


def random_item(rng, ranks, ndim, kind="plain"):
    """`kind` is plain, tuples, optimizer, uneven or field. Sizes that are 24 will divide."""
    dev_mat = random_dev_mat(rng, ranks)
    if kind == "field":
        return item(dev_mat, [0] + [-1] * (ndim - 1), field=rng.choice([1, 24 // ranks]))
    tuples = [[] for _ in range(ndim)]
    for axis in rng.sample(range(len(dev_mat)), len(dev_mat)):
        chosen = rng.choice(tuples)
        if rng.random() < 0.75 and (kind == "tuples" or not chosen):
            chosen.append(axis)
    tuples = [axes or [-1] for axes in tuples]
    layout = item(dev_mat, tuples if kind == "tuples" else [axes[0] for axes in tuples])
    counts = [count for _, count in runs_of(layout, 0)]
    replicas = ranks // math.prod(counts)
    if kind == "optimizer" and replicas > 1:
        sizes = [-1] + [size for size in range(2, replicas + 1) if replicas % size == 0]
        return item(dev_mat, layout["tensor_map"], optimizer=rng.choice(sizes))
    if kind == "uneven":
        rows = np.diff([0, *sorted(rng.sample(range(1, 24), counts[0] - 1)), 24])
        layout["param_split_shape"] = np.repeat(rows, math.prod(counts[1:])).tolist()
    return layout


def random_array(rng, shape, dtype=np.float32):
    values = np.random.default_rng(rng.getrandbits(32)).uniform(0, 120, shape)
    return np.array(values > 60 if dtype is np.bool_ else values).astype(dtype)
