"""Reads folders in which each rank saved its own DTensors or ShardedTensors."""

import shutil

import pytest
import torch
from cases import (
    assert_same_leaves,
    converted,
    copy_of,
    described,
    edit_pickle,
    flip_inside,
    tensors_in,
    truth_of,
)
from process_group import run_ranks
from support import refused, run, write_json
from torch_runs import flatten, numbered


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dtensor")
    run_ranks(3, "torch_runs.write_per_rank_on_three", folder)
    run_ranks(4, "torch_runs.write_per_rank_on_four", folder)
    return folder


@pytest.mark.parametrize("name", ["fsdp2", "nested", "fsdp1", "grid", "hsdp", "fsdp_tp"])
def test_tensors_are_those_that_pytorch_gathers(root, tmp_path, name):
    assert_same_leaves(converted(root / name, tmp_path), tensors_in(truth_of(root / name)))


def test_every_placement_gives_the_tensor_that_was_distributed(root, tmp_path):
    cubes = ["columns", "grid", "copies", "strided", "strided_twice"]
    wanted = dict.fromkeys(cubes, numbered(7, 13, 3)) | {
        "scalar": torch.tensor(2.5),
        "parameter": numbered(5, 2),
        "transposed": numbered(5, 6).t(),
        "reordered": numbered(12, 2),
    }
    assert_same_leaves(converted(root / "placements", tmp_path), wanted)


def test_ranks_may_hold_different_tensors(root, tmp_path):
    wanted = {"stage0": numbered(5, 3), "stage1": numbered(5, 3) + 1, "outside": numbered(3)}
    assert_same_leaves(converted(root / "stages", tmp_path), wanted)


def test_nesting_values_and_ties_are_kept(root, tmp_path):
    run("convert", root / "nested", tmp_path / "out.pt")
    state = torch.load(tmp_path / "out.pt")
    assert_same_leaves(flatten(state), truth_of(root / "nested"))
    assert state["tied"].data_ptr() == state["model"]["embed.weight"].data_ptr()


def test_optimizer_files_are_read_on_request(root, tmp_path, out):
    assert "only with --optimizer" in run("convert", root / "fsdp2", out).stderr
    wanted = {
        name.removeprefix("model."): tensor
        for name, tensor in tensors_in(truth_of(root / "nested")).items()
        if name != "tied"
    }
    assert_same_leaves(converted(root / "fsdp2", tmp_path, "--optimizer"), wanted)


def test_inspect_gives_the_mesh(root):
    assert described(root / "fsdp_tp")["format"] == "dtensor"
    assert "dp=2, tp=2" in run("inspect", root / "fsdp_tp").stdout


@pytest.mark.parametrize("name", ["part{}.pth", "shard_{}_step100.pt"])
def test_a_place_comes_from_the_content_and_not_the_name(root, tmp_path, name):
    (tmp_path / "in").mkdir()
    for rank, number in enumerate([3, 1, 4, 2]):
        source = root / "fsdp_tp" / f"model_world_size_4_rank_{rank}.pt"
        shutil.copy(source, tmp_path / "in" / name.format(number))
    torch.save({"rng": torch.ones(3)}, tmp_path / "in" / "rng_state_0.pth")
    assert_same_leaves(converted(tmp_path / "in", tmp_path), truth_of(root / "fsdp_tp"))


@pytest.mark.parametrize(
    ("name", "rank", "file"),
    [
        ("hsdp", 0, "model_world_size_4_rank_0.pt"),
        ("hsdp", 3, "model_world_size_4_rank_3.pt"),
        ("nested", 1, "rank1.pt"),
        ("nested", 2, "rank2.pt"),
        ("fsdp1", 2, "model_rank_2.pt"),
        ("grid", 1, "ckpt-1-of-3.bin"),
    ],
)
def test_a_lost_rank_is_named(root, tmp_path, out, name, rank, file):
    message = refused(copy_of(root / name, tmp_path, without=file), out)
    assert f"rank {rank} is missing: there is no {file}" in message


def test_a_rank_copied_over_another_leaves_a_gap(root, tmp_path, out):
    case = copy_of(root / "nested", tmp_path)
    shutil.copy(case / "rank0.pt", case / "rank1.pt")
    assert "has a gap" in refused(case, out)


def test_a_truncated_first_rank_is_named(root, tmp_path, out):
    file = copy_of(root / "nested", tmp_path) / "rank0.pt"
    file.write_bytes(file.read_bytes()[:5000])
    assert "rank0.pt: truncated" in refused(file.parent, out)


def test_a_flipped_bit_fails_the_checksum(root, tmp_path, out):
    file = copy_of(root / "fsdp2", tmp_path) / "model_world_size_3_rank_1.pt"
    flip_inside(file, truth_of(root / "fsdp2")["embed.weight"][30])
    assert f"{file}: tensor 'embed.weight': checksum failed" in refused(file.parent, out)


def test_replicas_are_compared(root, tmp_path, out):
    assert "'seed'" in refused(root / "unequal", out)
    assert converted(root / "unequal", tmp_path, "--replicas", "first")["seed"] == 0


def test_two_saves_in_one_folder_are_refused(root, tmp_path, out):
    case = shutil.copytree(root / "hsdp", copy_of(root / "fsdp2", tmp_path), dirs_exist_ok=True)
    assert "more than one save" in refused(case, out)


def test_a_partial_placement_is_refused(root, out):
    message = refused(root / "partial", out)
    assert "tensor 'sum'" in message
    assert "placement_types.Partial" in message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"_coordinate_on_dim", b"_coordinate_on_dix", "coordinate in the mesh"),
        (b"split_factor", b"split_factox", "split_factor"),
        (b"_local_tensor", b"_local_tensox", "embed.weight"),
        (b"axes", b"axex", "DeviceMesh is in no form"),
    ],
)
def test_an_unknown_form_is_refused(root, tmp_path, out, old, new, words):
    file = copy_of(root / "fsdp_tp", tmp_path) / "model_world_size_4_rank_2.pt"
    edit_pickle(file, old, new)
    message = refused(file.parent, out)
    assert file.name in message
    assert words in message


@pytest.mark.parametrize("file", ["nested/rank0.pt", "fsdp1/model_rank_1.pt"])
def test_one_file_is_not_the_model(root, out, file):
    assert "only one rank's part" in refused(root / file, out)


def test_plain_rank_files_need_a_layout(root, tmp_path, out):
    assert "--src-layout" in refused(root / "plain", out)
    layout = {"mesh": {"tp": 3}, "tensors": [{"match": "w", "split": ["tp"]}]}
    got = converted(root / "plain", tmp_path, "--src-layout", write_json(tmp_path / "l", layout))
    assert got["w"].tolist() == [0, 1, 1, 2, 2, 3]


def test_force_replaces_rank_files(root, tmp_path):
    old = copy_of(root / "fsdp2", tmp_path)
    run("convert", root / "hsdp", old, "--force")
    assert [file.name for file in old.iterdir()] == ["model.safetensors"]
