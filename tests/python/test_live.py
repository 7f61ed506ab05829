"""Live resharding among real processes: gloo from Python, and MPI from C."""

import math
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
from subprocess import PIPE

import ml_dtypes
import numpy as np
import pytest
from installed import STRICT, Installation
from process_group import PRELOAD, join_group, run_ranks
from support import ROOT

MPIRUN = ROOT / "tests" / "mpi" / "mpirun.sh"


@pytest.mark.parametrize("world", [2, 3, 4, 5])
def test_gloo_ranks_match_numpy_and_dtensor(world, tmp_path):
    run_ranks(world, "live_ranks.on_any_number_of_ranks", tmp_path)


def test_gloo_ranks_outlive_a_killed_one(tmp_path):
    from live_ranks import lose_a_rank

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    work = tmp_path / "store", lose_a_rank, (tmp_path, 3)
    ranks = [context.Process(target=join_group, args=(rank, 4, *work)) for rank in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)  # Far less than the group's own timeout.
        process.kill()
    assert [process.exitcode for process in ranks] == [-signal.SIGKILL, 0, 0, 0]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    installed = Installation(tmp_path_factory.mktemp("reshard"))
    flags = shlex.split(installed.run("pkg-config", "--cflags", "--libs", "retensor-mpi"))
    source, program = ROOT / "examples" / "mpi" / "reshard.c", installed.prefix / "reshard"
    installed.run("mpicc", "-std=c11", *STRICT, source, "-o", program, *flags)
    return installed, program


@pytest.mark.parametrize(("world", "trainers"), [(2, 2), (3, 3), (4, 2), (5, 3)])
def test_mpi_ranks_match_numpy(example, world, trainers):
    installed, program = example
    output = installed.run(MPIRUN, "-n", str(world), program, "2")
    whole = np.arange(35, dtype=np.float32).reshape(7, 5) + np.float32(0.1) + np.float32(0.1)
    wanted = whole.astype(ml_dtypes.bfloat16).astype(np.float32)
    served = {
        int(rank): np.array(values.split(), np.float32).tolist()
        for rank, values in re.findall(r"rank (\d) serves(.*)", output)
    }
    assert served == {
        world - 2: wanted[:, :3].ravel().tolist(),
        world - 1: wanted[:, 3:].ravel().tolist(),
    }

    holders, receivers = np.indices(whole.shape)
    holders, receivers = holders // math.ceil(7 / trainers), receivers // 3 + world - 2
    sent = {int(rank): int(size) for rank, size in re.findall(r"rank (\d) sends (\d+)", output)}
    assert sent == {r: 2 * np.sum((holders == r) & (receivers != r)) for r in range(world)}


def test_a_killed_mpi_rank_ends_the_job(example, tmp_path):
    installed, program = example
    endless = [program, str(10**15)]
    telling_its_id = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', tmp_path / "id", *endless]
    command = [MPIRUN, "-n", "3", *endless, ":", "-n", "1", *telling_its_id]
    with subprocess.Popen(
        command, env=installed.environment, stdout=PIPE, stderr=PIPE, text=True
    ) as job:
        try:
            assert all("sends" in job.stdout.readline() for _ in range(4))
            os.kill(int((tmp_path / "id").read_text()), signal.SIGKILL)
            assert job.wait(60) == 128 + signal.SIGKILL
        finally:
            job.terminate()
        assert re.search(r"rank 3 .* signal 9", job.stderr.read())
        assert "serves" not in job.stdout.read()
