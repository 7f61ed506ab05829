"""Whole or nothing, and nothing silent."""

import os
import resource
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import RETENSOR, SAMPLES, assert_same, flip_byte, load, refused, run, save, write_json

LAYOUT = {"mesh": {"tp": 4}, "tensors": [{"match": "w", "split": [None, "tp"]}]}


def weights(seed):
    rng = np.random.default_rng(seed)
    return {"w": rng.standard_normal((600, 800), np.float32), "norm": np.ones(9, np.float32)}


def split(tmp_path, name, seed=0):
    source = save(tmp_path / f"{name}.safetensors", weights(seed))
    layout = write_json(tmp_path / "layout.json", LAYOUT)
    run("convert", source, tmp_path / name, "--layout", layout, "--no-sync")
    return tmp_path / name


def rank(folder, number):
    return folder / f"rank-{number:05}-of-00004.safetensors"


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def ranks(tmp_path):
    return split(tmp_path, "ranks")


@pytest.mark.parametrize("number", [0, 3])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: shutil.copy(rank(split(file.parents[1], "b", 1), 1), file), "another set"),
        (lambda file: shutil.copy(rank(file.parent, 1), file), "duplicate of rank 1"),
        (lambda file: flip_byte(file, 100_000), "tensor 'w': checksum failed"),
        (lambda file: flip_byte(file, -1), "tensor 'norm': checksum failed"),
        (lambda file: os.truncate(file, 100_000), "truncated"),
        (lambda file: os.truncate(file, 50), "truncated"),
        (lambda file: os.truncate(file, 0), "empty"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda file: file.write_text("\n<!DOCTYPE html>\n<html>403</html>"), "HTML"),
        (lambda file: save(file, load(file)), "no rank file"),
    ],
)
def test_damage_is_named_and_gives_no_output(tmp_path, ranks, number, damage, cause):
    damage(rank(ranks, number))
    message = refused(ranks, tmp_path / "out")
    assert rank(ranks, number).name in message
    assert cause in message


def test_no_flipped_bit_of_a_header_changes_the_model_silently(tmp_path):
    tensors = {"w": np.arange(8, dtype=np.int32).reshape(2, 4), "v": np.arange(8, dtype=np.int32)}
    layout = write_json(tmp_path / "layout.json", LAYOUT)
    run("convert", save(tmp_path / "in", tensors), tmp_path / "ranks", "--layout", layout)
    file, out = rank(tmp_path / "ranks", 1), tmp_path / "out.safetensors"
    for offset in range(file.stat().st_size):
        flip_byte(file, offset)
        command = [RETENSOR, "convert", file.parent, out, "--no-sync", "--force"]
        status = subprocess.run(command, capture_output=True).returncode
        assert status in (0, 2), offset
        if status == 0:
            assert_same(load(out), tensors)
        flip_byte(file, offset)


def test_verify_lists_all_damage_and_tells_no_checksum_from_checked(tmp_path, ranks):
    assert "8 checksums checked" in run("verify", ranks).stdout
    assert "no checksum" in run("verify", tmp_path / "ranks.safetensors").stdout
    flip_byte(rank(ranks, 1), 100_000)
    flip_byte(rank(ranks, 2), 200_000)
    report = run("verify", ranks, status=1).stdout
    assert [rank(ranks, number).name in report for number in range(4)] == [False, True, True, False]
    run("verify", rank(ranks, 1), status=1)
    run("verify", rank(ranks, 0))


def test_one_rank_file_is_not_a_model(tmp_path, ranks):
    assert "only the slices of rank 2 of 4" in refused(rank(ranks, 2), tmp_path / "out")


def test_a_newer_rank_format_is_named(tmp_path, ranks):
    file = rank(ranks, 0)
    file.write_bytes(file.read_bytes().replace(b'version\\":1', b'version\\":2'))
    assert "format version 2" in refused(ranks, tmp_path / "out")


def test_only_force_replaces_a_checkpoint(tmp_path, ranks):
    other = save(tmp_path / "other.safetensors", weights(1))
    assert "--force" in refused(other, ranks)
    assert "--force" in refused(other, tmp_path / "ranks.safetensors")
    run("convert", other, ranks, "--force")
    assert list(snapshot(ranks)) == ["model.safetensors"]
    assert not list(tmp_path.glob(".*"))


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


ZERO_TAG = ["mp_rank_00_model_states.pt", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"]
WRITTEN = [
    [f"--to={name}", *options]
    for name in ["safetensors", "torch", "dcp", "npz", "mindspore"]
    for options in [[], ["--max-file-size=1"], [f"--layout={SAMPLES}/strategy.json"]]
]
FOREIGN = [
    ["latest", "zero_to_fp32.py", *(f"global_step20/{name}" for name in ZERO_TAG)],
    ZERO_TAG,
    ["model_world_size_2_rank_0.pt", "optim_world_size_2_rank_0.pt", "fsdp_config.json"],
    ["param_name_map.json", "part0.safetensors", "hyper_param.safetensors"],
    ["shard-00001-model-00001-of-00001.safetensors", "config.json"],
    ["adapter_model.safetensors", "adapter_config.json"],
]
STRANGERS = [
    "notes.txt", "README.md", ".git/HEAD", "my-lora.safetensors", "model-best-of-run.safetensors",
    "pytorch_model_backup.bin", "adapter_model.bin", "diffusion_pytorch_model.safetensors",
    "model-00001-of-00009.safetensors", "rank-00000-of-00009.pt", "checkpoint_7.ckpt",
    "rank_0/checkpoint_7.ckpt", "rank_0/log.txt", "global_step30/" + ZERO_TAG[0],
    "global_step20/client_state.json", "model_world_size_4_rank_0.pt", "backup.distcp",
]  # fmt: skip


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")


@pytest.mark.parametrize("old", WRITTEN + FOREIGN, ids=lambda old: Path(old[-1]).name)
def test_force_replaces_one_checkpoint_and_nothing_else(tmp_path, old):
    clean, job = tmp_path / "clean", [SAMPLES / "array.npy", tmp_path / "out", "--force"]
    if old in WRITTEN:
        run("convert", SAMPLES / "arrays.npz", clean, "--no-sync", *old)
    for name in old if old in FOREIGN else []:
        touch(clean / name)
    out = shutil.copytree(clean, tmp_path / "out")
    for name in STRANGERS:
        touch(out / name)
        before = tree(out)
        assert "no part of the checkpoint" in refused(*job), name
        assert tree(out) == before
        shutil.rmtree(out)
        shutil.copytree(clean, out)
    run("convert", *job, "--no-sync")
    assert list(snapshot(out)) == ["model.safetensors"]


def test_force_keeps_a_source_that_is_a_link_out_of_the_folder(tmp_path):
    (tmp_path / "model.safetensors").symlink_to(SAMPLES / "zip.pt")
    message = run("convert", tmp_path / "model.safetensors", tmp_path, "--force", status=2).stderr
    assert "holds the source" in message


def test_force_replaces_its_own_earlier_output(tmp_path, ranks):
    (ranks / "README.md").write_text("a model card")
    for _ in range(2):
        run("convert", ranks, tmp_path / "out", "--force")
    assert (tmp_path / "out" / "README.md").read_text() == "a model card"


def test_force_never_replaces_the_source(tmp_path, ranks):
    before = snapshot(ranks)
    lone = tmp_path / "ranks.safetensors"
    (tmp_path / "link").symlink_to(ranks)
    for source, destination in [(ranks, ranks), (tmp_path / "link", ranks), (lone, lone)]:
        assert "the source" in refused(source, destination, "--force")
    assert "the source" in run("convert", ranks, tmp_path, "--force", status=2).stderr
    assert "the source" in run("convert", ranks, rank(ranks, 0), "--force", status=2).stderr
    assert snapshot(ranks) == before


def test_output_has_ordinary_permissions_and_gets_its_parents(tmp_path, ranks):
    out = tmp_path / "new" / "out"
    run("convert", ranks, out, umask=0o027)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (out, out / "model.safetensors")]
    assert modes == [0o750, 0o640]


def test_a_file_size_limit_leaves_nothing(tmp_path, ranks):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    message = run("convert", ranks, tmp_path / "new" / "out", status=2, preexec_fn=limit).stderr
    assert "`ulimit -f` allows 100000: File too large" in message
    assert not (tmp_path / "new").exists()
    rehearsal = run("convert", ranks, tmp_path / "out", "--dry-run", preexec_fn=limit)
    assert "File too large" in rehearsal.stderr


def traced(tmp_path, strace_options, *args, signals="--default-signal"):
    """Runs the command under strace, which can fail a system call or signal at it. A test run in
    the background would pass on the signals that it ignores, so they are set."""
    log = tmp_path / "trace"
    command = ["env", signals, "strace", "-f", "-o", log, *strace_options, RETENSOR, *args]
    return subprocess.run(command, capture_output=True, text=True), log.read_text()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("pwrite64:error=ENOSPC:when=2", "No space left"),
        ("fallocate:signal=HUP", "interrupted; nothing was written"),
        ("pwrite64:signal=INT:when=1", "interrupted; nothing was written"),
        ("fsync:signal=TERM:when=1", "interrupted; nothing was written"),
    ],
)
def test_the_command_stops_cleanly(tmp_path, ranks, fault, cause):
    """The C tests put every fault at every call. This is the way from there to the user."""
    before = snapshot(ranks)
    job = ["convert", save(tmp_path / "new", weights(1)), ranks, "--force", "--threads", "1"]
    done, _ = traced(tmp_path, ["-e", f"inject={fault}"], *job)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert snapshot(ranks) == before
    assert not list(tmp_path.glob(".*"))


def test_a_job_under_nohup_outlives_its_terminal(tmp_path, ranks):
    job = ["convert", ranks, tmp_path / "merged"]
    hang_up = ["-e", "inject=fallocate:signal=HUP"]
    done, trace = traced(tmp_path, hang_up, *job, signals="--ignore-signal=HUP")
    assert "--- SIGHUP" in trace
    assert done.returncode == 0, done.stderr
    run("diff", ranks, tmp_path / "merged")


def test_output_is_synced_before_and_after_the_commit(tmp_path, ranks):
    watch = ["-e", "trace=fsync,renameat2"]
    _, trace = traced(tmp_path, watch, "convert", ranks, tmp_path / "a")
    before, after = trace.split("renameat2(")
    assert (before.count("fsync("), after.count("fsync(")) == (2, 1)
    _, trace = traced(tmp_path, watch, "convert", ranks, tmp_path / "b", "--no-sync")
    assert "fsync(" not in trace


def test_each_source_byte_is_read_once(tmp_path, ranks):
    layout = {"mesh": {"dp": 2, "tp": 3}, "tensors": [{"match": "w", "split": ["tp"]}]}
    job = ["convert", ranks, tmp_path / "out", "--layout", write_json(tmp_path / "l", layout)]
    _, trace = traced(tmp_path, ["-y", "-e", "trace=pread64"], *job, "--threads", "1")
    read = sum(int(line.split()[-1]) for line in trace.splitlines() if "rank-0" in line)
    size = sum(path.stat().st_size for path in ranks.iterdir())
    assert size <= read <= size + 4 * 600  # Each file's first bytes tell its format.
