"""Tensors cross DLPack with no copy, and what C does to them is what NumPy and PyTorch would."""

import itertools
import random
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from library import Tensor, call, lib, listed, make
from support import ROOT

TORCH_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16,
    "I16": torch.int16, "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64,
    "I64": torch.int64, "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32,
    "F64": torch.float64, "C64": torch.complex64, "C128": torch.complex128,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip

SAME_LAYOUT = """
#include <ATen/dlpack.h>
#include <retensor/dlpack.h>
#include <assert.h>

#define SAME(ours, a, theirs, b) \\
    static_assert(offsetof(ours, a) == offsetof(theirs, b) && sizeof(ours) == sizeof(theirs) && \\
                  sizeof(((ours *)0)->a) == sizeof(((theirs *)0)->b), #a)
#define TENSOR(a, b) SAME(rt_dl_tensor, a, DLTensor, b)
#define MANAGED(a, b) SAME(rt_dl_managed, a, DLManagedTensorVersioned, b)

TENSOR(data, data); TENSOR(device_type, device.device_type); TENSOR(device_id, device.device_id);
TENSOR(ndim, ndim); TENSOR(shape, shape); TENSOR(strides, strides);
TENSOR(dtype.code, dtype.code); TENSOR(dtype.bits, dtype.bits); TENSOR(dtype.lanes, dtype.lanes);
TENSOR(byte_offset, byte_offset);
MANAGED(major_version, version.major); MANAGED(minor_version, version.minor);
MANAGED(manager_ctx, manager_ctx); MANAGED(deleter, deleter); MANAGED(flags, flags);
MANAGED(dl_tensor, dl_tensor);

static_assert(RT_DL_MAJOR_VERSION == DLPACK_MAJOR_VERSION && (int)RT_DL_CPU == (int)kDLCPU, "");
static_assert(RT_DL_READ_ONLY == DLPACK_FLAG_BITMASK_READ_ONLY, "");
static_assert(RT_DL_IS_COPIED == DLPACK_FLAG_BITMASK_IS_COPIED, "");
static_assert(RT_DL_PADDED == DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED, "");
"""


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_structures_are_those_of_pytorchs_header(language):
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{ROOT / 'include'}"]
    command = ["cc", "-x", language, "-fsyntax-only", "-Wall", "-Werror", *includes, "-"]
    subprocess.run(command, input=SAME_LAYOUT, text=True, check=True)


@pytest.mark.parametrize(("name", "dtype"), TORCH_DTYPES.items())
def test_pytorch_dtypes_cross_with_no_copy(name, dtype):
    original = torch.empty(4, 6, dtype=dtype)[1:, ::2].T
    tensor = Tensor.of(original)
    assert lib.rt_dtype_name(lib.rt_tensor_dtype(tensor)).decode() == name
    assert lib.rt_tensor_data(tensor) == original.data_ptr()
    back = torch.from_dlpack(tensor)
    assert (back.dtype, back.shape, back.stride()) == (dtype, (3, 3), (2, 6))
    assert back.data_ptr() == original.data_ptr()


def test_pairs_of_fp4_values_count_twice():
    pairs = torch.arange(12, dtype=torch.uint8).reshape(3, 4)[:, 1:3]
    tensor = Tensor.of(pairs.view(torch.float4_e2m1fn_x2))
    assert lib.rt_tensor_element_count(tensor) == 12
    back = torch.from_dlpack(tensor.clone())
    assert back.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(back.view(torch.uint8), pairs)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=np.float16).reshape(2, 3, 4)[::-1, :, ::-2],
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array(1 + 2j),
        np.empty((3, 0), bool),
    ],
)
def test_numpy_views_cross_with_no_copy(array):
    tensor = Tensor.of(array)
    back = np.from_dlpack(tensor)
    assert back.flags.writeable == array.flags.writeable
    if array.size:
        assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)
    np.testing.assert_array_equal(np.from_dlpack(tensor.clone()), array, strict=True)


def test_read_only_memory_is_not_written():
    array = np.frombuffer(bytes(8))
    with pytest.raises(RuntimeError, match="read-only"):
        call("rt_tensor_copy", Tensor.of(np.ones(1)), Tensor.of(array), None)
    assert array[0] == 0


def test_memory_lives_until_its_last_user_is_gone():
    array = np.arange(3.0)
    alive = weakref.ref(array)
    back = torch.from_dlpack(Tensor.of(array))
    del array
    assert alive() is not None
    assert back.tolist() == [0, 1, 2]
    del back
    assert alive() is None


def random_view(rng):
    """Permuted, stepped and broadcast at random."""
    shape = [rng.choice([0, 1, 1, 2, 3, 4, 5, 6]) for _ in range(rng.randrange(5))]
    view = torch.arange(np.prod(shape, dtype=int), dtype=torch.float32).reshape(shape)
    view = view[tuple(slice(None, None, rng.choice([1, 1, 2])) for _ in shape)]
    view = view.permute(rng.sample(range(len(shape)), len(shape)))
    return view.expand([rng.choice([1, 3]) if size == 1 else size for size in view.shape])


def strides_that_matter(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def test_clones_have_pytorchs_strides():
    rng = random.Random(1)
    for _ in range(2000):
        view = random_view(rng)
        clone = torch.from_dlpack(Tensor.of(view).clone())
        assert torch.equal(clone, view)
        assert strides_that_matter(clone) == strides_that_matter(view.clone()), view.stride()


def to_vector(tensors):
    wrapped = [Tensor.of(tensor) for tensor in tensors]
    return torch.from_dlpack(Tensor(make("rt_vector_from_tensors", *listed(wrapped), 0, None)))


def test_vectors_are_pytorchs():
    rng = random.Random(2)
    for _ in range(200):
        views = [random_view(rng) for _ in range(rng.randrange(1, 6))]
        vector = to_vector(views)
        assert torch.equal(vector, torch.cat([view.reshape(-1) for view in views]))

        vector = torch.arange(2.0 * len(vector))[::2]
        ours = [Tensor.of(view) for view in views]
        call("rt_vector_to_parameters", Tensor.of(vector), *listed(ours), None)
        torch.nn.utils.vector_to_parameters(vector, views)
        for tensor, view in zip(map(torch.from_dlpack, ours), views, strict=True):
            assert torch.equal(tensor, view)
            assert tensor.data_ptr() == view.data_ptr() or not view.numel()


def test_vectors_promote_as_torch_cat_does():
    for dtypes in itertools.product(TORCH_DTYPES.values(), repeat=2):
        tensors = [torch.tensor([1, 2]).to(dtype) for dtype in dtypes]
        try:
            wanted = torch.cat(tensors)
        except RuntimeError:
            with pytest.raises(RuntimeError, match="no common dtype"):
                to_vector(tensors)
        else:
            got = to_vector(tensors)
            assert got.dtype == wanted.dtype, dtypes
            assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)), dtypes
