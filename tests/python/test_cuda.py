"""The CUDA back end as it is installed, and beside PyTorch where there is a GPU."""

import ctypes
import shlex
import subprocess
from ctypes import byref, c_void_p

import library
import pytest
import torch
from installed import STRICT, Installation, output_of
from support import RETENSOR, ROOT

LIBRARY = RETENSOR.parent / "libretensor-cuda.so"
RT_ERR_UNSUPPORTED = 5
RT_BF16 = 11

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="built with no working nvcc")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("cuda"))


def open_gpu():
    """A device on the legacy default stream, which is PyTorch's too; or else the reason."""
    device, error = c_void_p(), library.Error()
    status = ctypes.CDLL(str(LIBRARY)).rt_cuda_open(0, None, byref(device), byref(error))
    assert status in (0, RT_ERR_UNSUPPORTED), error.message
    return device, error.message.decode()


def test_the_library_needs_no_cuda_to_load_and_exports_only_its_own_names(installed):
    path = installed.library.with_name(LIBRARY.name)
    symbols = output_of("nm", "--dynamic", "--defined-only", path).splitlines()
    exported = {line.split()[-1] for line in symbols}
    assert exported == {"rt_cuda_open", "rt_cuda_set_stream", "rt_cuda_synchronize"}
    for needed in output_of("ldd", path), output_of("ldd", installed.library):
        assert "libcuda" not in needed
        assert "not found" not in needed


def test_opening_needs_a_place_for_the_device():
    error = library.Error()
    assert ctypes.CDLL(str(LIBRARY)).rt_cuda_open(0, None, None, byref(error))
    assert error.message == b"rt_cuda_open: `out` is NULL"


@pytest.mark.parametrize(("language", "standard"), [("c", "c11"), ("c++", "c++11")])
def test_the_header_compiles_without_cudas(installed, language, standard):
    options = ["-x", language, f"-std={standard}", *STRICT, f"-I{installed.prefix / 'include'}"]
    output_of("cc", *options, "-fsyntax-only", "-", input="#include <retensor/cuda.h>\n" * 2)


def test_the_example_runs_or_says_why_not(installed, tmp_path):
    flags = shlex.split(installed.run("pkg-config", "--cflags", "--libs", "retensor-cuda"))
    source, program = ROOT / "examples" / "cuda" / "to_gpu.c", tmp_path / "to_gpu"
    installed.run("cc", "-std=c11", *STRICT, source, "-o", program, *flags)
    done = subprocess.run([program], env=installed.environment, capture_output=True, text=True)
    device, reason = open_gpu()
    library.lib.rt_device_release(device)
    if device:
        assert (done.returncode, done.stdout) == (0, "x is on cuda:0\nvector: 1 2 3 4 5 6\n")
    else:
        assert reason.startswith("cuda:0: no ")
        assert (done.returncode, done.stderr) == (1, f"{reason}\n")


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_pytorchs_tensors_are_cast_through_dlpack(where):
    """The host's turn keeps this test itself working."""
    device = None
    if where == "cuda":
        device, reason = open_gpu()
        if not device or not torch.cuda.is_available():
            pytest.skip(reason or "this PyTorch cannot use the GPU")
    source = torch.randn(300, 500, device=where)[::2].t()
    capsule = source.__dlpack__(max_version=(1, 1))
    managed = c_void_p(library.capsule_pointer(capsule, library.CAPSULE))
    taken = library.Tensor(library.make("rt_tensor_from_dlpack", managed, device))
    library.capsule_rename(capsule, library.USED_CAPSULE)
    cast = library.Tensor(library.make("rt_tensor_clone", taken, RT_BF16, None, None))
    library.lib.rt_device_release(device)

    result = torch.from_dlpack(cast.__dlpack__())
    assert result.device == source.device
    assert torch.equal(result, source.bfloat16())
