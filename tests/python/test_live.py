"""Live resharding among real processes: gloo from Python, and MPI from C."""

import multiprocessing
import signal

import pytest
from process_group import PRELOAD, join_group, run_ranks


@pytest.mark.parametrize("world", [2, 3, 4, 5])
def test_gloo_ranks_match_numpy_and_dtensor(world):
    run_ranks(world, "live_ranks.on_any_number_of_ranks")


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
