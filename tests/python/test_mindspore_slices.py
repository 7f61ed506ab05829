"""The C library's slicing functions, beside MindSpore's own on seeded random layouts."""

import contextlib
import ctypes
import json
import random
from ctypes import POINTER, byref, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from mindspore_support import item, mindspore, random_array, random_item, slice_of
from support import RETENSOR, assert_same

F32 = 12
library = ctypes.CDLL(str(RETENSOR.with_name("libretensor.so")))
library.rt_tensor_shape.restype = POINTER(c_int64)
library.rt_tensor_data.restype = POINTER(ctypes.c_float)


class Ints(ctypes.Structure):
    _fields_ = (("items", POINTER(c_int64)), ("count", c_size_t))


def ints(values):
    return Ints((c_int64 * len(values))(*values), len(values))


def made_by(function, *args):
    out, error = c_void_p(), ctypes.create_string_buffer(2048)
    assert function(*args, byref(out), error) == 0, error.raw[8:].split(b"\0")[0]
    return out


@pytest.fixture
def c():
    with contextlib.ExitStack() as stack:
        yield Caller(stack)


class Caller:
    def __init__(self, stack):
        self.stack = stack

    def tensor(self, array):
        shape = ints(array.shape).items
        tensor = made_by(library.rt_tensor_empty, F32, array.ndim, shape, None)
        self.stack.callback(library.rt_tensor_release, tensor)
        ctypes.memmove(library.rt_tensor_data(tensor), array.tobytes(), array.nbytes)
        assert library.rt_tensor_set_name(tensor, b"w", None) == 0
        return tensor

    def tensors(self, arrays):
        return (c_void_p * len(arrays))(*map(self.tensor, arrays)), c_size_t(len(arrays))

    def strategy(self, layout):
        text = json.dumps({"parallel_layout_item": {"w": layout}}).encode()
        strategy = made_by(library.rt_layout_parse, text, c_size_t(len(text)))
        self.stack.callback(library.rt_layout_free, strategy)
        return strategy

    def check(self, wanted, function, *args):
        tensor = made_by(function, *args, None)
        self.stack.callback(library.rt_tensor_release, tensor)
        shape = library.rt_tensor_shape(tensor)[: library.rt_tensor_ndim(tensor)]
        got = np.ctypeslib.as_array(library.rt_tensor_data(tensor), shape)
        assert_same({"w": got}, {"w": wanted})


def cases(count):
    for seed in range(count):
        rng = random.Random(seed)
        yield rng, random_array(rng, (24,) * rng.randint(1, 3)), rng.choice([1, 2, 3, 4, 6, 8, 12])


def test_slices_equal_those_of_load_tensor(c):
    for rng, array, ranks in cases(100):
        layout, tensor = random_item(rng, ranks, array.ndim), c.tensor(array)
        dev_mat, tensor_map = layout["dev_matrix"], layout["tensor_map"]
        for rank in range(ranks):
            wanted = mindspore("load_tensor", array, dev_mat, tensor_map, rank)
            c.check(wanted, library.rt_slice_tensor, tensor, ints(dev_mat), ints(tensor_map), rank)


def test_layerwise_blocks_equal_those_of_load_tensor(c):
    for rng, array, ranks in cases(20):
        rank = rng.randrange(ranks)
        wanted = mindspore("load_tensor", array, [ranks], [0] + [-1] * (array.ndim - 1), rank)
        current = c.tensor(np.zeros_like(wanted))
        c.check(wanted, library.rt_slice_layerwise, c.tensor(array), current, rank, ranks)


@pytest.mark.parametrize("kind", ["plain", "uneven", "field"])
def test_merges_equal_those_of_merge_sliced_parameter(c, kind):
    for rng, array, ranks in cases(60):
        array = random_array(rng, (24, 24)) if kind == "field" else array
        train = random_item(rng, ranks, array.ndim, kind)
        slices = [slice_of(array, train, rank) for rank in range(ranks)]
        given = *c.tensors(slices), c.strategy(train)
        merged = mindspore("merge_and_split", slices, train)
        assert_same({"w": merged}, {"w": array})
        c.check(merged, library.rt_slice_merge, *given)

        predict, rank = random_item(rng, 6, array.ndim), rng.randrange(6)
        wanted = mindspore("merge_and_split", slices, train, predict, rank)
        c.check(wanted, library.rt_slice_merge_and_split, *given, c.strategy(predict), rank)


def test_merging_with_no_strategy_joins_rows(c):
    for rng, array, ranks in cases(20):
        slices = [random_array(rng, (rng.randint(1, 5), *array.shape[1:])) for _ in range(ranks)]
        wanted = mindspore("merge_and_split", slices, None)
        c.check(wanted, library.rt_slice_merge, *c.tensors(slices), None)


def test_replicas_that_mindspore_lets_pass_are_refused(c):
    slices, layout = [np.float32([value]) for value in [1, 2, 3, 4]], item([2, 2], [0])
    assert mindspore("merge_and_split", slices, layout).tolist() == [3, 4]
    with pytest.raises(AssertionError, match="replicas differ"):
        made_by(library.rt_slice_merge, *c.tensors(slices), c.strategy(layout), None)
