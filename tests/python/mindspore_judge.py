"""Runs in MindSpore's own environment, and answers pickled calls on standard input.

An array travels as (MindSpore's name for its type, shape, bytes).
"""

import os
import pickle
import sys
import traceback
from unittest import mock

ANSWERS = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

import mindspore as ms  # noqa: E402
import numpy as np  # noqa: E402
from mindspore.experimental import MapParameter  # noqa: E402
from mindspore.parallel import _tensor, checkpoint_transform  # noqa: E402
from mindspore.train import _utils, node_strategy_pb2, serialization  # noqa: E402


def to_tensor(packed):
    kind, shape, data = packed
    if kind == "BFloat16":
        wide = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        return ms.Tensor(wide.reshape(shape), ms.bfloat16)
    if kind == "Int4":
        return ms.Tensor(np.frombuffer(data, np.int8).reshape(shape), dtype=ms.qint4x2)
    return ms.Tensor(np.frombuffer(data, kind.lower()).reshape(shape))


def pack(value):
    if isinstance(value, str):
        return value
    return str(value.dtype), tuple(value.shape), value.get_bytes()


def save(path, tensors, entry_kib=serialization.SLICE_SIZE, **options):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    items = [{"name": name, "data": to_tensor(packed)} for name, packed in tensors.items()]
    with mock.patch.object(serialization, "SLICE_SIZE", entry_kib):
        ms.save_checkpoint(items, path, format=path.rsplit(".")[-1], **options)
        serialization._wait_async_thread_save_ckpt()


def save_map_parameter(path):
    network = ms.nn.Cell()
    network.table = MapParameter(value_shape=(2,), name="table")
    network.table.export_slice_data = lambda _: (
        np.int32([7]), np.float32([[1, 2]]), np.int32([0]), True,
    )  # fmt: skip
    serialization._exec_save(path, {"table": ["mapparameter", network.table]})


def load(path):
    loaded = ms.load_checkpoint(path, crc_check=True, format=path.rsplit(".")[-1])
    return {name: pack(value) for name, value in loaded.items()}


def load_nonzeros(path, name):
    array = ms.load_checkpoint(path, crc_check=True)[name].asnumpy()
    places = np.flatnonzero(array)
    return array.shape, dict(zip(places.tolist(), array.flat[places].tolist(), strict=True))


def fill_layout(layout, item):
    layout.dev_matrix.add().dim.extend(item["dev_matrix"])
    if any(isinstance(axes, list) for axes in item["tensor_map"]):
        for axes in [*item["tensor_map"], []]:
            layout.tensor_map.add().dim.extend(axes)
    else:
        layout.tensor_map.add().dim.extend(item["tensor_map"])
    layout.param_split_shape.add().dim.extend(item["param_split_shape"])
    layout.indices_offset.add()
    for key in ["field", "opt_weight_shard_step", "opt_weight_shard_size"]:
        setattr(layout, key, item[key])
    return layout


def write_strategy(path, items, stage=0):
    strategy = node_strategy_pb2.ParallelStrategyMap(current_stage=1)
    strategy.parallel_strategy_item.add(node_name="op").parallel_strategys.stage = stage
    for name, item in items.items():
        fill_layout(strategy.parallel_layout_item.add(param_name=name).parallel_layouts, item)
    with open(path, "wb") as file:
        file.write(strategy.SerializeToString())


def savers(strategy):
    """The names that each rank saves under remove_redundancy."""
    return _utils.remove_param_redundancy(_utils.get_parameter_redundancy(strategy, 0))


def load_tensor(tensor, dev_mat, tensor_map, rank):
    part = _tensor._load_tensor(to_tensor(tensor), dev_mat, tensor_map, rank_id=rank)
    return pack(ms.Tensor(np.ascontiguousarray(part)))


def merge_and_split(slices, train, predict=None, rank=0):
    parameters = [ms.Parameter(to_tensor(packed), "w", False, True) for packed in slices]
    train = train and {"w": fill_layout(node_strategy_pb2.ParallelLayouts(), train)}
    if predict:
        predict = {"w": [predict["dev_matrix"], predict["tensor_map"]]}
        with mock.patch.object(checkpoint_transform, "get_rank", return_value=rank):
            result = checkpoint_transform._merge_and_split(parameters, train, predict)
    else:
        result = ms.parallel.merge_sliced_parameter(parameters, train)
    return pack(ms.Tensor(np.ascontiguousarray(result.asnumpy())))


def find(name):
    return globals().get(name) or getattr(ms.parallel, name)


while True:
    try:
        name, args, options = pickle.load(sys.stdin.buffer)
    except EOFError:
        break
    try:
        answer = find(name)(*args, **options), None
    except Exception:
        answer = None, traceback.format_exc()
    pickle.dump(answer, ANSWERS)
    ANSWERS.flush()
