"""Makes and compares PyTorch's tensors, and the objects that hold them."""

import math

import torch

DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32,
    torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64,
    torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2,
    torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2,
]  # fmt: skip


def random_tensor(shape, dtype=torch.float32):
    """The same for the same arguments. No byte is high enough to make a wide type's NaN."""
    count = math.prod(shape) * dtype.itemsize
    generator = torch.Generator().manual_seed(count)
    bound = 2 if dtype == torch.bool else 120
    raw = torch.randint(bound, (count,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).view(shape)


def tensors_of(saved, path=()):
    """Every tensor under dicts, lists and tuples, by its dotted name."""
    if isinstance(saved, torch.Tensor):
        return {".".join(path): saved}
    found = {}
    if isinstance(saved, dict | list | tuple):
        for key, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
            found |= tensors_of(item, (*path, str(key)))
    return found


def bits(tensor):
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    dense = plain.reshape(-1).clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy().tobytes()


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(got[name]) == bits(tensor), name


def assert_same_object(got, wanted):
    """Keys come in the same order, and all types agree but for the kind of dict."""
    if isinstance(wanted, torch.Tensor):
        assert_same_tensors({"": got}, {"": wanted})
    elif isinstance(wanted, dict):
        assert isinstance(got, dict)
        assert_same_object(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        assert type(got) is type(wanted)
        for pair in zip(got, wanted, strict=True):
            assert_same_object(*pair)
    else:
        assert (type(got), got) == (type(wanted), wanted)
