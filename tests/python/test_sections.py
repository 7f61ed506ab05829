"""Sections, units, padding and block scales in layouts, judged by NumPy."""

import math
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, load, refused, run, save, write_json


def layout_of(ranks, **rule):
    return {"mesh": {"tp": ranks}, "tensors": [{"match": "w", "split": ["tp"], **rule}]}


def split(folder, source, layout, *options):
    """Converts into `folder`, and returns each rank's tensors."""
    path = write_json(folder.with_suffix(".json"), layout)
    run("convert", source, folder, "--layout", path, "--no-sync", *options)
    return [load(path) for path in sorted(folder.glob("rank-*"))]


def part_of(section, ranks, rank, unit, pad_to):
    while pad_to and (len(section) % pad_to or len(section) % (ranks * (unit or 1))):
        section = np.concatenate([section, np.zeros_like(section[:1])])
    if not unit:
        size = math.ceil(len(section) / ranks)
        return section[rank * size : (rank + 1) * size]
    units = section.reshape(-1, unit, *section.shape[1:])
    shared = np.repeat(units, max(ranks // len(units), 1), axis=0)
    return np.concatenate(np.split(shared, ranks)[rank])


def expected_rank(array, layout, rank):
    rule, ranks = layout["tensors"][0], layout["mesh"]["tp"]
    dim = rule["split"].index("tp")
    sections = np.split(np.moveaxis(array, dim, 0), np.cumsum(rule["sections"])[:-1])
    parts = [part_of(s, ranks, rank, rule.get("unit"), rule.get("pad_to")) for s in sections]
    return {"w": np.moveaxis(np.concatenate(parts), 0, dim)}


@st.composite
def layouts(draw, dim, counts, unit):
    rule = {"split": [None] * dim + ["tp"], "sections": [count * unit for count in counts]}
    rule |= draw(st.fixed_dictionaries({}, optional={"unit": st.just(unit)}))
    rule |= draw(st.fixed_dictionaries({}, optional={"pad_to": st.sampled_from([1, 4, 10])}))
    exact = "unit" in rule and "pad_to" not in rule
    fitting = [t for t in range(1, 9) if not exact or all(n % t == 0 or t % n == 0 for n in counts)]
    return layout_of(draw(st.sampled_from(fitting)), **rule)


@settings(max_examples=100)
@given(st.data())
def test_split_reshard_and_merge_match_numpy(data):
    counts = data.draw(st.lists(st.sampled_from([1, 2, 4, 8, 12]), min_size=1, max_size=3))
    unit, dim = data.draw(st.integers(1, 5)), data.draw(st.integers(0, 2))
    shape = [3, 2, 70]
    shape[dim] = sum(counts) * unit
    array = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
    with tempfile.TemporaryDirectory() as scratch:
        at = Path(scratch)
        source = save(at / "in.safetensors", {"w": array})
        (at / "bare").mkdir()
        for name in ("first", "second"):
            layout = data.draw(layouts(dim, counts, unit))
            ranks = split(at / name, source, layout, "--memory", "16KiB")
            for rank, tensors in enumerate(ranks):
                assert_same(tensors, expected_rank(array, layout, rank))
            source = at / name
        run("verify", source)
        for rank, tensors in enumerate(ranks):
            save(at / "bare" / f"{rank}.safetensors", tensors)
        for folder in (source, at / "bare"):
            options = ["--src-layout", at / "second.json", "--force", "--no-sync"]
            run("convert", folder, at / "out.safetensors", *options)
            assert_same(load(at / "out.safetensors"), {"w": array})


@pytest.mark.parametrize(
    ("rule", "rows"),
    [
        (
            {"sections": [8, 4], "unit": 2},
            [[1, 2, 9, 10], [3, 4, 9, 10], [5, 6, 11, 12], [7, 8, 11, 12]],
        ),
        ({"sections": [7, 5]}, [[1, 2, 8, 9], [3, 4, 10, 11], [5, 6, 12], [7]]),
        ({"unit": 6}, [[1, 2, 3, 4, 5, 6]] * 2 + [[7, 8, 9, 10, 11, 12]] * 2),
        ({"pad_to": 10}, [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, 0, 0, 0], [0] * 5]),
    ],
)
def test_the_documented_cuts(tmp_path, rule, rows):
    source = save(tmp_path / "in.safetensors", {"w": np.arange(1, 13)})
    ranks = split(tmp_path / "ranks", source, layout_of(4, **rule))
    assert [tensors["w"].tolist() for tensors in ranks] == rows


def test_dim_chooses_among_several_split_dimensions(tmp_path):
    array = np.arange(4 * 12).reshape(4, 12)
    rule = {"match": "w", "split": ["ep", ["dp", "tp"]], "sections": [8, 4], "unit": 2, "dim": 1}
    layout = {"mesh": {"dp": 2, "ep": 2, "tp": 2}, "tensors": [rule]}
    ranks = split(tmp_path / "ranks", save(tmp_path / "in.safetensors", {"w": array}), layout)
    assert_same(ranks[5], {"w": array[:2, [6, 7, 10, 11]]})
    assert_same(ranks[3], {"w": array[2:, [2, 3, 8, 9]]})


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"sections": [8, 5]}, "tensor 'w' of shape [12, 2]: along dimension 0, the sections add"),
        ({"unit": 5}, "12 is not a multiple of the unit, 5"),
        ({"unit": 2}, "6 units of 2 do not go over 4 ranks"),
        ({"unit": 4}, "3 units of 4 do not go over 4 ranks"),
        ({"sections": []}, "tensors[0]: sections"),
        ({"sections": 12}, "tensors[0]: sections"),
        ({"sections": [13, -1]}, "tensors[0]: sections"),
        ({"sections": [2**62, 2**62]}, "tensors[0]: sections"),
        ({"unit": 0}, "tensors[0]: unit"),
        ({"pad_to": 2**60}, "tensors[0]: pad_to"),
        ({"unit": 1, "dim": 1}, "tensors[0]: dim"),
        ({"unit": 1, "split": []}, "the rule has none"),
        ({"unit": 1, "split": ["tp", "dp"]}, 'name it with "dim"'),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(tmp_path, rule, words):
    source = save(tmp_path / "in.safetensors", {"w": np.zeros((12, 2))})
    layout = write_json(tmp_path / "l", layout_of(4, **rule) | {"mesh": {"dp": 1, "tp": 4}})
    assert words in refused(source, tmp_path / "out", "--layout", layout)


def bare_ranks(folder, ranks):
    folder.mkdir()
    for rank, tensors in enumerate(ranks):
        save(folder / f"{rank}.safetensors", tensors)
    return folder


def test_the_full_size_of_bare_ranks_is_never_guessed(tmp_path):
    bare = bare_ranks(tmp_path / "bare", [{"w": np.arange(4)}, {"w": np.arange(4, 8)}])
    out = tmp_path / "out.safetensors"
    for rule, words in [
        ({"pad_to": 4}, "may be padding"),
        ({"unit": 4}, "others may share"),
        ({"unit": 4, "sections": [4]}, "replicas differ"),
        ({"sections": [4, 6]}, "its part of [10] has shape [5]"),
    ]:
        layout = write_json(tmp_path / "l", layout_of(2, **rule))
        assert words in refused(bare, out, "--src-layout", layout)
    run("convert", bare, out, "--src-layout", write_json(tmp_path / "l", layout_of(2, unit=2)))
    assert_same(load(out), {"w": np.arange(8)})


BLOCK = (4, 8)


def quantised(folder, shape):
    rng = np.random.default_rng(3)
    blocks = [*shape[:-2], *(math.ceil(n / b) for n, b in zip(shape[-2:], BLOCK, strict=True))]
    tensors = {
        "w_scale_inv": rng.uniform(1, 2, blocks).astype(np.float32),
        "w": rng.uniform(1, 9, shape).astype(ml_dtypes.float8_e4m3fn),
    }
    folder.mkdir()
    save(folder / "model.safetensors", tensors)
    settings = {"quant_method": "fp8", "weight_block_size": BLOCK}
    write_json(folder / "config.json", {"quantization_config": settings})
    return tensors


def dequantised(tensors):
    weight, scale = tensors["w"], tensors["w_scale_inv"]
    assert scale.shape[-2:] == tuple(-(-np.array(weight.shape[-2:]) // BLOCK))
    spread = scale.repeat(BLOCK[0], -2).repeat(BLOCK[1], -1)
    return weight.astype(np.float32) * spread[..., : weight.shape[-2], : weight.shape[-1]]


@pytest.mark.parametrize(
    ("shape", "ranks", "rule"),
    [
        ((23, 20), 2, {"sections": [23]}),
        ((5, 47), 3, {"split": [None, "tp"], "sections": [47]}),
        ((32, 9), 4, {"sections": [16, 8, 8], "unit": 4}),
        ((13, 8), 3, {"sections": [13], "pad_to": 8}),
        ((3, 16, 8), 2, {"split": [None, "tp"], "sections": [8, 8]}),
        ((5, 6, 7), 2, {"sections": [5]}),
        ((6, 8), 1, {"sections": [3, 3]}),
        ((23, 20), 2, {"match": "w*", "sections": [23]}),
    ],
)
def test_each_rank_dequantises_to_its_part_of_the_whole(tmp_path, shape, ranks, rule):
    whole = dequantised(quantised(tmp_path / "model", shape))
    layout = layout_of(ranks, **rule)
    for rank, tensors in enumerate(split(tmp_path / "ranks", tmp_path / "model", layout)):
        assert_same({"w": dequantised(tensors)}, expected_rank(whole, layout, rank))
    run("diff", tmp_path / "model", tmp_path / "ranks")

    path = tmp_path / "ranks.json"
    run("convert", tmp_path / "model", tmp_path / "bare", "--layout", path, "--to", "torch")
    run("diff", tmp_path / "bare", tmp_path / "model", "--src-layout", path)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({}, "index 10 of dimension 0 falls inside a block of 4"),
        ({"split": [None, "tp"]}, "index 12 of dimension 1 falls inside a block of 8"),
        ({"sections": [8, 12]}, "index 14 of dimension 0"),
    ],
)
def test_a_cut_inside_a_block_is_refused(tmp_path, rule, words):
    quantised(tmp_path / "model", (20, 24))
    layout = write_json(tmp_path / "l", layout_of(2, **rule))
    message = refused(tmp_path / "model", tmp_path / "out", "--layout", layout)
    assert "tensor 'w'" in message
    assert words in message


def test_without_a_block_size_a_scale_needs_its_own_rule(tmp_path):
    tensors = quantised(tmp_path / "model", (16, 8))
    lone = tmp_path / "model" / "model.safetensors"
    weight_only = write_json(tmp_path / "l", layout_of(2))
    assert "a rule of its own" in refused(lone, tmp_path / "out", "--layout", weight_only)
    bare = bare_ranks(tmp_path / "bare", split(tmp_path / "ranks", lone, layout_of(2, match="w*")))
    assert "a rule of its own" in refused(bare, tmp_path / "out", "--src-layout", weight_only)
    run("convert", bare, tmp_path / "out.safetensors", "--src-layout", tmp_path / "ranks.json")
    assert_same(load(tmp_path / "out.safetensors"), tensors)


def test_a_scale_of_another_form_is_not_left_whole_across_a_cut(tmp_path):
    tensors = {"w": np.ones((4, 6), np.int8), "w_scale": np.arange(4.0)[:, None]}
    source = save(tmp_path / "in.safetensors", tensors)
    rows = write_json(tmp_path / "l", layout_of(2))
    assert "its scale 'w_scale' is not" in refused(source, tmp_path / "out", "--layout", rows)
    for rank in split(tmp_path / "columns", source, layout_of(2, split=[None, "tp"])):
        assert_same(rank, tensors | {"w": tensors["w"][:, :3]})
