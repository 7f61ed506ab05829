"""Reads what torch.distributed.checkpoint writes."""

import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import (
    assert_same_leaves,
    converted,
    copy_of,
    described,
    flip_inside,
    tensors_in,
    truth_of,
)
from process_group import run_ranks
from safetensors import safe_open
from support import refused, run
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch_runs import flatten

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    run_ranks(3, "torch_runs.write_dcp_on_three", folder)
    run_ranks(4, "torch_runs.write_dcp_on_four", folder)
    return folder


def edited(root, tmp_path, edit):
    case = copy_of(root / "fsdp2", tmp_path)
    metadata = pickle.loads((case / ".metadata").read_bytes())
    edit(metadata)
    (case / ".metadata").write_bytes(pickle.dumps(metadata))
    return case


@pytest.mark.parametrize(
    "name",
    [
        "fsdp1",
        "fsdp2",
        "hsdp",
        "fsdp_tp",
        "file_per_item",
        "no_collectives",
        "safetensors",
        "safetensors_in_two",
    ],
)
def test_tensors_are_those_that_the_ranks_held(root, tmp_path, name):
    assert_same_leaves(converted(root / name, tmp_path), tensors_in(truth_of(root / name)))


def test_nesting_and_values_are_those_that_pytorch_gives(root, tmp_path):
    run("convert", root / "fsdp2", tmp_path / "ours.pt")
    dcp_to_torch_save(root / "fsdp2", tmp_path / "theirs.pt")
    ours, theirs = torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "theirs.pt")
    assert_same_leaves(flatten(ours), flatten(theirs))
    assert ours["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]
    assert list(ours["model"]) == list(theirs["model"])


def test_tuples_views_and_narrow_dtypes(tmp_path):
    grid = torch.arange(24.0).reshape(4, 6)
    state = {
        "pair": (grid[1], "text", {"deep": grid.t()}),
        "list": [grid[:, ::2], 7, [torch.tensor(1.5)]],
        "empty": torch.zeros(0, 3),
        "fp8": grid.to(torch.float8_e4m3fn),
        "fp4": grid.to(torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    dcp.save(state, checkpoint_id=tmp_path / "run")
    assert_same_leaves(converted(tmp_path / "run", tmp_path), tensors_in(flatten(state)))


def test_select_and_cast(root, tmp_path):
    wanted = {
        name.removeprefix("model."): tensor.bfloat16()
        for name, tensor in truth_of(root / "fsdp2").items()
        if name.startswith("model.")
    }
    got = converted(root / "fsdp2", tmp_path, "--select", "model", "--dtype", "bf16")
    assert_same_leaves(got, wanted)


def test_inspect_gives_the_format_and_full_shapes(root):
    found = described(root / "fsdp_tp")
    assert found["format"] == "dcp"
    assert found["tensors"]["down.weight"]["shape"] == [24, 37]


@pytest.mark.parametrize(
    ("name", "lost", "words"),
    [
        ("fsdp2", ".metadata", "hidden file .metadata is missing"),
        ("fsdp2", "__1_0.distcp", "__1_0.distcp: the file is missing"),
        ("fsdp2", "*.distcp", "__0_0.distcp: the file is missing"),
        ("no_collectives", "__1.metadata", "no __1.metadata"),
        ("no_collectives", "__1*", "rank 1 is missing"),
        ("no_collectives", "__2*", "rank 2 is missing"),
        ("safetensors", "shard-00001*", "shard-00001-model-00001-of-00001.safetensors is missing"),
        ("safetensors", "shard-00002*", "shard-00002-model-00001-of-00001.safetensors is missing"),
        ("safetensors_in_two", "shard-00002-model-00002*", "shard-00002-model-00002-of-00002"),
    ],
)
def test_a_lost_file_is_named(root, tmp_path, out, name, lost, words):
    assert words in refused(copy_of(root / name, tmp_path, without=lost), out)


def test_a_truncated_file_is_named(root, tmp_path, out):
    file = copy_of(root / "fsdp2", tmp_path) / "__2_0.distcp"
    file.write_bytes(file.read_bytes()[:-100])
    assert "__2_0.distcp: truncated" in refused(file.parent, out)


def test_a_flipped_bit_fails_the_checksum(root, tmp_path, out):
    case = copy_of(root / "fsdp2", tmp_path)
    flip_inside(case / "__1_0.distcp", truth_of(root / "fsdp2")["model.embed.weight"][30])
    assert "__1_0.distcp: tensor 'model.embed.weight': checksum failed" in refused(case, out)
    assert "model.embed.weight" in run("verify", case, status=1).stdout


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("relative_path", "../fsdp2/__0_0.distcp", "not the name of a file inside the folder"),
        ("relative_path", "ABSOLUTE", "not the name of a file inside the folder"),
        ("transform_descriptors", ["stream.zstd/1"], "encoded with stream.zstd/1"),
        ("offset", -1, "malformed"),
        ("length", 2**62, "truncated"),
    ],
)
def test_a_bad_place_is_refused(root, tmp_path, out, field, value, words):
    value = str(root / "fsdp2" / "__0_0.distcp") if value == "ABSOLUTE" else value

    def edit(metadata):
        for place in metadata.storage_data.values():
            setattr(place, field, value)

    assert words in refused(edited(root, tmp_path, edit), out)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensor: tensor.chunks.pop(1), "has a gap"),
        (lambda tensor: setattr(tensor, "size", torch.Size([60, 24])), "lies outside"),
        (lambda tensor: setattr(tensor.chunks[0], "sizes", (22, 24)), "its place is for"),
        (lambda tensor: setattr(tensor.chunks[0], "offsets", (1, 0)), "no file is recorded"),
        (lambda tensor: setattr(tensor.properties, "dtype", torch.int32), "its place is for I32"),
        (lambda tensor: setattr(tensor.properties, "dtype", torch.qint8), "torch.qint8"),
        (lambda tensor: tensor.chunks.extend(tensor.chunks * 1000), "listed repeatedly"),
    ],
)
def test_metadata_that_contradicts_the_data_is_refused(root, tmp_path, out, edit, words):
    name = "model.embed.weight"
    case = edited(root, tmp_path, lambda metadata: edit(metadata.state_dict_metadata[name]))
    message = refused(case, out)
    assert words in message
    assert name in message


@pytest.mark.parametrize(
    "file",
    [
        "fsdp2/.metadata",
        "fsdp2/__0_0.distcp",
        "safetensors/shard-00001-model-00001-of-00001.safetensors",
        "safetensors/shard-00002-model-00001-of-00001.safetensors",
    ],
)
def test_one_file_is_not_the_checkpoint(root, out, file):
    assert "name its folder" in refused(root / file, out)


def test_a_renamed_shard_is_not_a_model(root, tmp_path, out):
    (tmp_path / "in").mkdir()
    shard = root / "safetensors" / "shard-00002-model-00001-of-00001.safetensors"
    shutil.copy(shard, tmp_path / "in" / "model.safetensors")
    assert "only one rank's pieces" in refused(tmp_path / "in", out)


def test_the_safetensors_form_admits_what_it_cannot_know(root, out):
    assert "lost last rank cannot be ruled out" in run("convert", root / "safetensors", out).stderr
    with safe_open(out, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_value_in_the_safetensors_form_is_refused(root, out):
    assert "a value that is no tensor" in refused(root / "safetensors_with_value", out)


def test_the_same_writer_on_one_process_gives_whole_tensors(tmp_path):
    state = {"a": torch.rand(3, 4), "b": torch.rand(5)}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "run")))
    assert_same_leaves(converted(tmp_path / "run", tmp_path), state)


def test_force_replaces_a_checkpoint_and_only_companions_travel(root, tmp_path):
    source = copy_of(root / "no_collectives", tmp_path)
    (source / "config.json").write_text("{}")
    old = copy_of(root / "fsdp2", tmp_path)
    run("convert", source, old, "--force")
    assert sorted(file.name for file in old.iterdir()) == ["config.json", "model.safetensors"]
