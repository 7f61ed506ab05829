"""Files of format version 1 mean what they always did. Every value here is stated in NumPy."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import SAMPLES, assert_same, load, run

KEPT = SAMPLES / "version1"


def counting(first, dtype, *shape):
    return (first + np.arange(np.prod(shape, dtype=int))).astype(dtype).reshape(shape)


MODEL = {
    "embed": counting(1, np.float32, 5, 2),
    "qkv": counting(20, bfloat16, 3, 6),
    "rows": counting(40, np.int64, 3),
    "columns": counting(50, np.float16, 2, 4),
    "uneven": counting(60, np.uint8, 8),
    "fields": counting(70, np.uint8, 8),
    "moment": counting(80, np.uint8, 8),
    "é.scale": counting(90, np.float64),
}
PARAMETERS = {
    "plain": counting(1, np.float32, 2, 4),
    "transposed": counting(10, np.float32, 3, 5).T,
}


def slices_of(rank):
    pp, tp = divmod(rank, 2)
    held = {
        "embed": np.pad(MODEL["embed"], [(0, 3), (0, 0)])[4 * tp : 4 * tp + 4],
        "qkv": MODEL["qkv"][2 * pp : 2 * pp + 2, [2 * tp, 2 * tp + 1, 4, 5]],
        "rows": MODEL["rows"][rank : rank + 1],
        "uneven": np.split(MODEL["uneven"], [3])[tp],
        "fields": MODEL["fields"][[rank, 4 + rank]],
        "moment": MODEL["moment"].reshape(2, 2, 2)[tp, pp],
        "é.scale": MODEL["é.scale"],
    }
    return held | ({"columns": MODEL["columns"][:, 2 * tp : 2 * tp + 2]} if pp else {})


def converted(tmp_path, source, *options):
    run("convert", source, tmp_path / "out", *options)
    return [load(path) for path in sorted((tmp_path / "out").glob("*.safetensors"))]


@pytest.mark.parametrize(("folder", "tensors"), [("ranks", MODEL), ("parts", PARAMETERS)])
def test_a_rank_set_opens_whole_and_checked(tmp_path, folder, tensors):
    [merged] = converted(tmp_path, KEPT / folder)
    assert_same(merged, tensors)
    summary = run("verify", KEPT / folder).stdout
    assert "checked and correct" in summary
    assert "no checksum" not in summary


def test_a_layout_cuts_as_it_did(tmp_path):
    kept = [load(path) for path in sorted((KEPT / "ranks").glob("*.safetensors"))]
    cut = converted(tmp_path, KEPT / "model", "--layout", KEPT / "layout.json")
    for rank, old, new in zip(range(4), kept, cut, strict=True):
        assert_same(old, slices_of(rank))
        assert_same(new, slices_of(rank))


def test_a_layout_with_a_device_matrix_cuts_as_it_did(tmp_path):
    cut = converted(tmp_path, KEPT / "model", "--layout", KEPT / "layout_dev_mat.json")
    for tensors, start in zip(cut, [0, 4, 2, 6], strict=True):
        assert_same(tensors, MODEL | {"moment": MODEL["moment"][start : start + 2]})


def test_rules_do_what_they_did(tmp_path):
    [result] = converted(tmp_path, KEPT / "model", "--rules", KEPT / "rules.json")
    wanted = {
        "embed": MODEL["embed"],
        "rows": MODEL["rows"],
        "x": np.stack([MODEL["uneven"], MODEL["fields"]], -1)[[0, 2, 1, 3, 4, 6, 5, 7]],
        "moment": MODEL["moment"][[0, 2, 4, 6, 1, 3, 5, 7]],
        "column.0": MODEL["columns"][0],
        "column.1": MODEL["columns"][1],
        "kq": MODEL["qkv"][:, [2, 0, 1, 5, 3, 4]],
    }
    assert_same(result, wanted)


def test_the_config_rule_does_what_it_did(tmp_path):
    converted(tmp_path, SAMPLES / "meta", "--rules", KEPT / "rules_config.json")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["hidden_size"], config["num_attention_heads"]) == (4, 2)
    assert not (tmp_path / "out" / "params.json").exists()
