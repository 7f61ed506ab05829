"""A CUDA toolkit that does not work costs the back end, and nothing else."""

import subprocess

from support import ROOT


def test_a_broken_nvcc_is_left_out_with_a_warning(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'unsupported GNU version' >&2\nexit 1\n")
    nvcc.chmod(0o755)
    options = [f"-DRETENSOR_NVCC={nvcc}", "-DRETENSOR_MPI=OFF"]
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "The CUDA back end is left out" in done.stderr
    assert "unsupported GNU version" in done.stderr
    commands = (tmp_path / "compile_commands.json").read_text()
    assert "cli/main.c" in commands
    assert "backends/cuda/device.c" not in commands
