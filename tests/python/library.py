"""libretensor through ctypes, with DLPack as the way in and out."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p, py_object

from support import RETENSOR

lib = ctypes.CDLL(str(RETENSOR.parent / "libretensor.so"))
lib.rt_tensor_data.restype = c_void_p
lib.rt_tensor_element_count.restype = c_int64
lib.rt_dtype_name.restype = c_char_p

CAPSULE, USED_CAPSULE = b"dltensor_versioned", b"used_dltensor_versioned"
capsule_new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
capsule_rename = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


class Error(ctypes.Structure):
    _fields_ = (("status", c_int), ("os_error", c_int), ("message", ctypes.c_char * 1024))


class FlatOptions(ctypes.Structure):
    _fields_ = (("size", c_uint32), ("flags", c_uint32), ("chunk", c_int64), ("run", c_void_p))


def call(function, *args):
    error = Error()
    if getattr(lib, function)(*args, byref(error)):
        raise RuntimeError(error.message.decode())


def make(function, *args):
    """Calls a function that gives a handle."""
    handle = c_void_p()
    call(function, *args, byref(handle))
    return handle


class Tensor:
    """An rt_tensor, which NumPy's and PyTorch's from_dlpack() accept."""

    def __init__(self, handle):
        self._as_parameter_ = handle

    @classmethod
    def of(cls, foreign):
        capsule = foreign.__dlpack__(max_version=(1, 1))
        handle = make("rt_tensor_from_dlpack", c_void_p(capsule_pointer(capsule, CAPSULE)), None)
        capsule_rename(capsule, USED_CAPSULE)
        return cls(handle)

    def __del__(self):
        lib.rt_tensor_release(self)

    def __dlpack__(self, **_):
        return capsule_new(make("rt_tensor_to_dlpack", self), CAPSULE, None)

    def __dlpack_device__(self):
        return 1, 0

    def clone(self):
        return Tensor(make("rt_tensor_clone", self, 0, None, None))


def listed(tensors):
    """The two arguments that stand for a list of tensors."""
    handles = (c_void_p * len(tensors))(*(tensor._as_parameter_ for tensor in tensors))
    return handles, c_size_t(len(tensors))


def flatten(tensors, chunk):
    options = FlatOptions(ctypes.sizeof(FlatOptions), chunk=chunk)
    return make("rt_flat_new", *listed(tensors), byref(options))
