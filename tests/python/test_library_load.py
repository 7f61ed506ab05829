"""The library's loading and saving, on PyTorch's own memory and judged by PyTorch."""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int64, c_void_p

import pytest
import torch
from package_models import assert_equal
from safetensors.torch import load_file, save_model
from support import RETENSOR

DTYPES = {torch.int64: 9, torch.bfloat16: 11, torch.float32: 12}
KINDS = {type(None): 3, list: 4, tuple: 5, dict: 7}


class Leaf(ctypes.Structure):
    _fields_ = (("type", c_void_p), ("value", c_void_p))


class WrapOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("strides", ctypes.POINTER(c_int64)),
    )


library = ctypes.CDLL(str(RETENSOR.parent / "libretensor.so"))
library.rt_tensor_leaf.restype = Leaf


def call(name, *args):
    error = ctypes.create_string_buffer(8 + 1024)
    assert getattr(library, name)(*args, error) == 0, c_char_p(error.raw[8:]).value


def make(name, *args):
    out = c_void_p()
    call(name, *args, byref(out))
    return out


def new_leaf(tensor):
    dims = c_int64 * tensor.ndim
    options = WrapOptions(ctypes.sizeof(WrapOptions), 0, dims(*tensor.stride()))
    where = c_void_p(tensor.data_ptr()), DTYPES[tensor.dtype], tensor.ndim, dims(*tensor.shape)
    wrapped = make("rt_tensor_wrap", *where, byref(options))
    leaf = make("rt_tree_new_leaf", library.rt_tensor_leaf(wrapped))
    library.rt_tensor_release(wrapped)
    return leaf


def new_tree(value):
    if isinstance(value, torch.Tensor):
        return new_leaf(value)
    node = make("rt_tree_new", KINDS[type(value)], None)
    children = value.items() if isinstance(value, dict) else ((None, v) for v in value or ())
    for key, child in children:
        if isinstance(key, int):
            call("rt_tree_add_numbered", node, c_int64(key), new_tree(child))
        else:
            call("rt_tree_add", node, key and key.encode(), new_tree(child))
    return node


@contextmanager
def tree_on(value):
    tree = new_tree(value)
    yield tree
    library.rt_tree_free(tree)


def save(value, path):
    with tree_on(value) as tree:
        call("rt_tree_save", tree, bytes(path), None, None)


def new_model(seed, dtype):
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Linear(5, 7), nn.Linear(5, 7))
    model[3].weight = model[2].weight
    model[1].num_batches_tracked += seed
    return model.to(dtype).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_loading_gives_what_load_state_dict_does(tmp_path, name):
    source, path = new_model(1, torch.float32), tmp_path / name
    if name.endswith(".pt"):
        torch.save(source.state_dict(), path)
    else:  # This leaves out one of the tied names.
        save_model(source, path)
    ours, theirs = new_model(2, torch.bfloat16), new_model(2, torch.bfloat16)
    theirs.load_state_dict(source.state_dict())
    checkpoint = make("rt_checkpoint_open", bytes(path), None)
    with tree_on(dict(ours.state_dict())) as module:
        call("rt_module_load", module, checkpoint, None, None)
    library.rt_checkpoint_close(checkpoint)
    assert_equal(ours.state_dict(), theirs.state_dict())


def test_a_saved_model_loads_in_safetensors(tmp_path):
    state = dict(new_model(3, torch.bfloat16).state_dict())
    save(state, tmp_path / "model.safetensors")
    assert_equal(load_file(tmp_path / "model.safetensors"), state)


def test_torch_load_gives_back_the_nesting_and_the_ties(tmp_path):
    state = dict(new_model(4, torch.float32).state_dict())
    moments = {0: {"exp_avg": torch.randn(3, 2).T}, 7: {"exp_avg": torch.randn(0, 2)}}
    extras = [torch.randn(2), None, (torch.tensor(5),), [], {}, torch.randn(1)]
    value = {"model": state, "state": moments, "extras": extras}
    save(value, tmp_path / "all.pt")
    loaded = torch.load(tmp_path / "all.pt")
    assert_equal(loaded, value)
    assert list(loaded["model"]) == list(state)
    assert [type(item) for item in loaded["extras"]] == [type(item) for item in extras]
    assert loaded["model"]["2.weight"].data_ptr() == loaded["model"]["3.weight"].data_ptr()
