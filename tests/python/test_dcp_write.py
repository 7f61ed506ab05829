"""Writes folders that torch.distributed.checkpoint loads."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import assert_same_leaves, converted, tensors_in, truth_of
from process_group import run_ranks
from support import refused, run, write_json
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_map
from torch_runs import flatten

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def written(state, tmp_path, *options):
    torch.save(state, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "dcp", *options)
    return tmp_path / "out"


def loaded(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"))


def metadata_of(folder):
    return dcp.FileSystemReader(folder).read_metadata()


def test_a_run_on_three_ranks_resumes_on_two(tmp_path):
    run_ranks(3, "torch_runs.write_run", tmp_path / "run")
    run("convert", tmp_path / "run", tmp_path / "one.pt")
    rules = [{"match": "*.weight", "split": [None, "a"]}, {"match": "*avg*", "split": ["b"]}]
    layout = write_json(tmp_path / "layout.json", {"mesh": {"a": 2, "b": 3}, "tensors": rules})
    run("convert", tmp_path / "one.pt", tmp_path / "whole", "--to", "dcp")
    run("convert", tmp_path / "one.pt", tmp_path / "split", "--to", "dcp", "--layout", layout)

    run_ranks(2, "torch_runs.resume", [tmp_path / "whole", tmp_path / "split"])
    for name in ("whole", "split"):
        assert_same_leaves(truth_of(tmp_path / name), truth_of(tmp_path / "run"))


def test_items_are_cut_where_pytorch_cuts_them(tmp_path):
    torch.manual_seed(0)
    state = {
        "model": {"a.b": torch.rand(3, 4).t(), "empty": torch.zeros(0, 2), "one": torch.tensor(1)},
        "by_number": {3: torch.rand(2), 4: "four"},
        "list": [torch.rand(1), 5, {"x": 1.5}, (torch.rand(2), None)],
        "pair": (1, {"w": torch.rand(2)}, [torch.rand(3), "end"]),
        "pairs": [7, (torch.rand(2), 1), [(torch.rand(1),)]],
        "plain": [1, 2, (3, 4)],
        "fp4": torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "flag": True,
    }
    folder = written(state, tmp_path)
    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    ours, theirs = metadata_of(folder), metadata_of(tmp_path / "theirs")
    assert list(ours.state_dict_metadata.items()) == list(theirs.state_dict_metadata.items())
    assert ours.planner_data == theirs.planner_data
    assert ours.storage_data.keys() == theirs.storage_data.keys()

    del state["fp4"]  # PyTorch cannot copy it.
    blank = tree_map(lambda leaf: torch.zeros_like(leaf) if torch.is_tensor(leaf) else 0, state)
    del blank["by_number"]  # Nor can it put a value under an integer key.
    dcp.load(blank, checkpoint_id=folder)
    assert_same_leaves(flatten(blank), flatten({key: state[key] for key in blank}))
    assert type(blank["pair"]) is tuple


def test_each_chunk_is_written_once_by_a_rank_that_holds_it(tmp_path):
    state = {f"w{i}": torch.rand(7, 5) for i in range(4)} | {"norm": torch.rand(5), "step": 3}
    layout = {"mesh": {"dp": 2, "tp": 3}, "tensors": [{"match": "w*", "split": ["tp"]}]}
    folder = written(state, tmp_path, "--layout", write_json(tmp_path / "layout.json", layout))
    assert_same_leaves(loaded(folder), state)

    metadata = metadata_of(folder)
    chunks = [(*c.offsets, *c.sizes) for c in metadata.state_dict_metadata["w0"].chunks]
    assert chunks == [(0, 0, 3, 5), (3, 0, 3, 5), (6, 0, 1, 5)]
    assert len(metadata.storage_data) == 4 * 3 + 2
    for index, place in metadata.storage_data.items():
        if index.fqn.startswith("w"):
            assert int(place.relative_path.split("_")[2]) % 3 == index.offset[0] // 3
    sizes = [file.stat().st_size for file in folder.glob("*.distcp")]
    assert len(sizes) == 6
    assert min(sizes) > 0
    assert sum(sizes) == sum(place.length for place in metadata.storage_data.values())


def test_ranks_that_share_a_head_give_chunks_that_do_not_overlap(tmp_path):
    state = {"qkv": torch.rand(12, 3)}
    rule = {"match": "qkv", "split": ["tp"], "sections": [8, 2, 2], "unit": 2}
    layout = write_json(tmp_path / "layout.json", {"mesh": {"tp": 4}, "tensors": [rule]})
    folder = written(state, tmp_path, "--layout", layout)
    assert_same_leaves(loaded(folder), state)
    assert sum(c.sizes[0] for c in metadata_of(folder).state_dict_metadata["qkv"].chunks) == 12


def test_files_keep_to_the_largest_size(tmp_path):
    state = {f"w{i}": torch.rand(1000) for i in range(6)}
    folder = written(state, tmp_path, "--max-file-size", "12000")
    sizes = [file.stat().st_size for file in folder.glob("*.distcp")]
    assert len(sizes) == 3
    assert max(sizes) <= 12000
    assert_same_leaves(loaded(folder), state)


def test_a_cast_is_recorded_and_checksums_hold(tmp_path):
    state = {"w": torch.rand(50, 3), "pair": (torch.rand(2), 1), "count": torch.arange(3)}
    folder = written(state, tmp_path, "--dtype", "bf16")
    wanted = flatten(state) | {"w": state["w"].bfloat16(), "pair.0": state["pair"][0].bfloat16()}
    assert_same_leaves(flatten(loaded(folder)), wanted)
    assert_same_leaves(converted(folder, tmp_path), tensors_in(wanted))


def test_an_object_that_needs_its_class_is_reported(tmp_path):
    torch.save({"w": torch.ones(1), "loss": torch.nn.MSELoss}, tmp_path / "in.pt")
    assert "loss" in run("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "dcp").stderr
    assert list(metadata_of(tmp_path / "out").state_dict_metadata) == ["w"]


def test_one_file_is_refused(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "in.pt")
    assert "dcp is a folder" in refused(tmp_path / "in.pt", tmp_path / "out.pt", "--to", "dcp")
