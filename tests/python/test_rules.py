"""Rules files and the shipped rules, against NumPy."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, assert_same, flip_byte, load, refused, run, save, write_json


def numbered(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.int32).reshape(shape)


def distinct(shapes):
    return {
        name: numbered(*shape, start=10000 * i) for i, (name, shape) in enumerate(shapes.items())
    }


def write_model(tmp_path, tensors, **config):
    folder = tmp_path / "in"
    folder.mkdir(exist_ok=True)
    save(folder / "model.safetensors", tensors)
    if config:
        write_json(folder / "config.json", config)
    return folder


def options(tmp_path, rules):
    """Names of shipped rules, or the rules of one file."""
    if isinstance(rules[0], dict):
        rules = [write_json(tmp_path / "rules.json", {"version": 1, "rules": rules})]
    return [word for rule in rules for word in ("--rules", rule)]


def applied(source, *rules):
    out = source.parent / "out.safetensors"
    run("convert", source, out, "--force", "--no-sync", *options(source.parent, rules))
    return load(out)


def refusal(source, *rules):
    return refused(source, source.parent / "refused", *options(source.parent, rules))


def split_into_ranks(source):
    """Uneven boxes along both axes, each with a replica."""
    layout = {"mesh": {"dp": 2, "a": 3, "b": 2}, "tensors": [{"match": "*", "split": ["a", "b"]}]}
    layout = write_json(source.parent / "layout.json", layout)
    run("convert", source, source.parent / "ranks", "--layout", layout, "--no-sync", "--force")
    return source.parent / "ranks"


def regrouped(array, axis, groups, first, second):
    """Sees each group along the axis as a matrix of `first` by `second` rows, and transposes it."""
    moved = np.moveaxis(array, axis, 0)
    swapped = moved.reshape(groups, first, second, *moved.shape[1:]).swapaxes(1, 2)
    return np.moveaxis(swapped.reshape(moved.shape), 0, axis)


def draw_step(data, array):
    """Some rules that turn the tensor "t" into another, and what NumPy makes of them."""

    def divisor(number):
        return data.draw(st.sampled_from([d for d in range(1, number + 1) if number % d == 0]))

    axis = data.draw(st.integers(-array.ndim, array.ndim - 1))
    length = array.shape[axis]
    groups = divisor(length)
    size, common = length // groups, {"axis": axis, "groups": groups}
    kind = data.draw(st.sampled_from(["transpose", "interleave", "deinterleave", "split", "stack"]))
    if kind == "transpose":
        axes = data.draw(st.permutations(range(array.ndim)))
        return [{kind: "t", "axes": axes}], array.transpose(axes)
    if kind == "stack":
        to = data.draw(st.integers(-array.ndim, array.ndim - 1))
        rules = [{"unstack": "t", "to": "s#", "axis": axis}, {kind: "s#", "to": "t", "axis": to}]
        return rules, np.moveaxis(array, axis, to)
    if kind == "split" and size > 1:
        cut = data.draw(st.integers(1, size - 1))
        split = {kind: "t", "to": ["a", "b"], "sizes": [cut * groups, length - cut * groups]}
        order = np.arange(length).reshape(groups, size)
        join = {"join": ["b", "a"], "to": "t", "axis": axis}
        if data.draw(st.booleans()):
            return [split | common, join | common], array.take(
                np.roll(order, -cut, 1).ravel(), axis
            )
        order = np.concatenate([order[:, cut:].ravel(), order[:, :cut].ravel()])
        return [split | common, join], array.take(order, axis)
    ways = divisor(size)
    if kind == "interleave":
        return [{kind: "t", "ways": ways} | common], regrouped(
            array, axis, groups, ways, size // ways
        )
    rule = {"deinterleave": "t", "ways": ways} | common
    return [rule], regrouped(array, axis, groups, size // ways, ways)


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    source = write_model(tmp_path_factory.mktemp("rules"), {"t": numbered(16, 9, 12)})
    return [source, split_into_ranks(source)]


@settings(max_examples=120)
@given(data=st.data())
def test_any_chain_of_rules_is_what_numpy_does(scattered, data):
    rules, array = [], numbered(16, 9, 12)
    for _ in range(data.draw(st.integers(1, 4))):
        more, array = draw_step(data, array)
        rules += more
    assert_same(applied(data.draw(st.sampled_from(scattered)), *rules), {"t": array})


def test_interleaving_is_as_documented(tmp_path):
    source = write_model(tmp_path, {"t": numbered(6)})
    assert applied(source, {"deinterleave": "t"})["t"].tolist() == [0, 2, 4, 1, 3, 5]
    assert applied(source, {"deinterleave": "t", "ways": 3})["t"].tolist() == [0, 3, 1, 4, 2, 5]
    assert applied(source, {"interleave": "t"})["t"].tolist() == [0, 3, 1, 4, 2, 5]


def test_the_documented_file(tmp_path):
    text = re.search(r"```json\n(.*?)```", (ROOT / "docs/rules.md").read_text(), re.DOTALL)[1]
    (tmp_path / "doc.json").write_text(text)
    shapes = {
        "transformer.0.c_fc.weight": (3, 3),
        "a.wqkv.weight": (16, 2),
        "a.rotary_emb.inv_freq": (2,),
    }
    tensors = distinct(shapes)
    config = {
        "hidden_size": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": None,
    }
    by_group = tensors["a.wqkv.weight"].reshape(2, 8, 2)
    wanted = {
        "model.0.c_fc.weight": tensors["transformer.0.c_fc.weight"].T,
        "a.q_proj.weight": by_group[:, :4].reshape(8, 2),
        "a.k_proj.weight": by_group[:, 4:6].reshape(4, 2),
        "a.v_proj.weight": by_group[:, 6:].reshape(4, 2),
    }
    source = write_model(tmp_path, tensors, text_config=config)
    assert_same(applied(source, tmp_path / "doc.json"), wanted)


def test_unwrap(tmp_path):
    names = {
        "module.module.a": "a",
        "_orig_mod.module.b._checkpoint_wrapped_module.w": "b.w",
        "module._orig_mod.c.module.w": "c.module.w",
        "my_orig_mod.submodule.w": "my_orig_mod.submodule.w",
    }
    tensors = distinct(dict.fromkeys(names, (2,)))
    wanted = {names[name]: array for name, array in tensors.items()}
    assert_same(applied(write_model(tmp_path, tensors), "unwrap"), wanted)
    assert "no rule matches" in refusal(write_model(tmp_path, wanted), "unwrap")
    assert "collision" in refusal(write_model(tmp_path, wanted | tensors), "unwrap")


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        ({}, (8, 8, 8)),
        ({"num_key_value_heads": 1}, (8, 2, 2)),
        ({"num_key_value_heads": 2, "head_dim": 3}, (12, 6, 6)),
    ],
)
def test_qkv_is_fused_by_the_config(tmp_path, config, rows):
    config = config | {"hidden_size": 8, "num_attention_heads": 4, "limit": float("inf")}
    apart, fused = {}, {}
    for kind, columns in {"weight": (8,), "bias": ()}.items():
        shapes = {
            f"0.self_attn.{x}_proj.{kind}": (n, *columns) for x, n in zip("qkv", rows, strict=True)
        }
        apart |= distinct(shapes)
        fused[f"0.self_attn.qkv_proj.{kind}"] = np.concatenate([apart[name] for name in shapes])
    assert_same(applied(write_model(tmp_path, apart, **config), "fuse-qkv"), fused)
    assert_same(applied(write_model(tmp_path, fused, **config), "unfuse-qkv"), apart)

    config["head_dim"] = 5
    assert "should be 20" in refusal(write_model(tmp_path, apart, **config), "fuse-qkv")
    assert "the sum of [20, " in refusal(write_model(tmp_path, fused, **config), "unfuse-qkv")
    (tmp_path / "in/config.json").unlink()
    assert "config.json, and the source has none" in refusal(tmp_path / "in", "unfuse-qkv")


def test_gate_and_up_are_fused_in_dense_layers_and_experts(tmp_path):
    config = {"intermediate_size": 7, "moe_intermediate_size": 2, "n_shared_experts": 3}
    rows = {"0.mlp": 7, "1.mlp.experts.10": 2, "1.mlp.shared_experts": 6}
    apart = distinct(
        {f"{m}.{x}_proj.weight": (n, 4) for m, n in rows.items() for x in ("up", "gate")}
    )
    fused = {
        f"{m}.gate_up_proj.weight": np.vstack(
            [apart[f"{m}.{x}_proj.weight"] for x in ("gate", "up")]
        )
        for m in rows
    }
    assert_same(applied(write_model(tmp_path, apart, **config), "fuse-gate-up"), fused)
    assert_same(applied(write_model(tmp_path, fused, **config), "unfuse-gate-up"), apart)
    del apart["0.mlp.up_proj.weight"]
    message = refusal(write_model(tmp_path, apart, **config), "fuse-gate-up")
    assert "'0.mlp.up_proj.weight' is missing" in message


def experts(count=13):
    """In the order of their names, which puts expert 10 before expert 2."""
    names = [
        f"{layer}.experts.{i}.{w}" for layer in "01" for i in range(count) for w in ("w1", "w2")
    ]
    return distinct(dict.fromkeys(sorted(names), (4, 4)))


def test_experts_are_stacked_in_numeric_order(tmp_path):
    apart = experts()
    stacked = {
        f"{layer}.experts.{w}": np.stack([apart[f"{layer}.experts.{i}.{w}"] for i in range(13)])
        for layer in "01"
        for w in ("w1", "w2")
    }
    assert_same(applied(write_model(tmp_path, apart), "stack-experts"), stacked)
    assert "matches no tensor" in refusal(tmp_path / "in", "unstack-experts")
    assert_same(applied(write_model(tmp_path, stacked), "unstack-experts"), apart)


@pytest.mark.parametrize("hidden", [3, 6])
def test_experts_that_are_stored_transposed_are_not_unfused(tmp_path, hidden):
    """Either of the two tensors can be square, but never both."""
    shapes = {"m.experts.gate_up_proj": (2, hidden, 6), "m.experts.down_proj": (2, 3, hidden)}
    source = write_model(tmp_path, distinct(shapes), hidden_size=hidden, intermediate_size=3)
    assert "axis 0 should be" in refusal(source, "unfuse-experts")


@pytest.mark.parametrize("lost", ["0.experts.0.w1", "1.experts.7.w2", "1.experts.12.w1"])
def test_a_gap_in_a_stack_is_an_error(tmp_path, lost):
    source = write_model(tmp_path, {name: t for name, t in experts().items() if name != lost})
    assert f"gap: tensor '{lost}' is missing" in refusal(source, "stack-experts")


@pytest.mark.parametrize(("count", "message"), [(14, "experts.13.w1' is missing"), (12, "be 12")])
def test_the_config_counts_the_experts(tmp_path, count, message):
    assert message in refusal(write_model(tmp_path, experts(), num_experts=count), "stack-experts")


EACH_OPERATION = [
    {"rename": "^0", "to": "x"},
    {"transpose": "*"},
    {"join": ["0", "1"], "to": "x", "axis": 1},
    {"split": "1", "to": ["x", "y"], "sizes": [5, 7]},
    {"stack": "#", "to": "x"},
    {"unstack": "1", "to": "x#"},
    {"interleave": "*", "groups": 2},
    {"deinterleave": "*", "axis": 1},
]


@pytest.mark.parametrize("rule", EACH_OPERATION, ids=lambda rule: next(iter(rule)))
def test_damage_is_still_found(tmp_path, rule):
    tensors = distinct({"0": (12, 8), "1": (12, 8)})
    ranks = split_into_ranks(write_model(tmp_path, tensors))
    first = ranks / "rank-00000-of-00012.safetensors"
    flip_byte(first, -1)
    words = [*options(tmp_path, [rule]), "--replicas", "first"]
    assert "checksum failed" in refused(ranks, tmp_path / "out", *words)

    loose = tmp_path / "loose"
    loose.mkdir()
    save(loose / "0.safetensors", tensors)
    save(loose / "1.safetensors", tensors | {"1": tensors["1"] + (tensors["1"] == 10050)})
    copies = write_json(tmp_path / "copies.json", {"mesh": {"dp": 2}, "tensors": []})
    words = [*options(tmp_path, [rule]), "--src-layout", copies]
    assert "replicas differ" in refused(loose, tmp_path / "out", *words)


@pytest.mark.parametrize("rule", EACH_OPERATION, ids=lambda rule: next(iter(rule)))
def test_a_gap_in_the_source_is_still_found(tmp_path, rule):
    folder = tmp_path / "in"
    folder.mkdir()
    for file, (start, rows) in enumerate([(0, 4), (5, 7)], 1):
        offsets = json.dumps({name: {"saved_offsets": [start, 0]} for name in "01"})
        metadata = {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0", "format": "pt"}
        name = f"shard-0000{file}-model-00001-of-00001.safetensors"
        save(folder / name, distinct({"0": (rows, 8), "1": (rows, 8)}), metadata)
    assert "has a gap" in refusal(folder, rule)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"tranpose": "a"}, "did you mean 'transpose'?"),
        ({"transpose": "a", "axis": 1}, "unknown key 'axis'"),
        ({"transpose": "a", "axes": [0, 0]}, "'axes' must be"),
        ({"transpose": "c"}, "give their new order in 'axes'"),
        ({"transpose": "*", "except": ["a", "b", "c"]}, "matches no tensor"),
        ({"transpose": 1}, "'transpose' must be a string"),
        ({"drop": "a", "optional": 1}, "'optional' must be"),
        ({"drop": "*"}, "leaves no tensor"),
        ({"expect": ["a", "b"]}, "tensor 'c'"),
        ({"config": "other"}, "'config' must be"),
        ({"rename": "(", "to": ""}, "regular expression"),
        ({"rename": "a"}, "'to' must be"),
        ({"join": ["a", "b"], "to": "c", "axis": 1}, "collision"),
        ({"join": ["a", "b"], "to": "x"}, "does not fit beside 'a'"),
        ({"join": ["a", "b"], "to": "x", "axis": 2}, "axis 2 is out of range"),
        ({"join": ["a*", "b"], "to": "x*"}, "'b' must have 1 *"),
        ({"stack": "a", "to": "x"}, "one #"),
        ({"split": "a", "to": ["x", "y"]}, "'sizes' must be"),
        ({"split": "a", "to": ["x", "y"], "sizes": [1, 3], "groups": 2}, "into 2 groups"),
        ({"interleave": "a", "groups": 4}, "does not divide 2 ways"),
        ({"interleave": "a", "groups": 3}, "does not divide into 3 groups"),
        ({"interleave": "a", "groups": 0}, "'groups' must be"),
        ({"interleave": "a", "groups": "any"}, "'any' cannot serve"),
        ({"interleave": "a", "size": "width * 2"}, "config.json has no 'width'"),
        ({"interleave": "a", "size": "heads / 2"}, "3 / 2 is not a whole number"),
        ({"interleave": "a", "size": "heads + 1"}, "expected at '+ 1'"),
        ({"interleave": "a", "size": "heads * 9000000000000000000"}, "too large"),
        ({"interleave": "a", "size": "name"}, "'name' is not a positive integer"),
    ],
)
def test_a_bad_rule_is_named(tmp_path, rule, message):
    tensors = distinct({"a": (4, 2), "b": (4, 3), "c": (2, 2, 2), "d": (1,)})
    text = refusal(write_model(tmp_path, tensors, heads=3, name="x"), {"drop": "d"}, rule)
    assert "rules.json: rules[1]" in text
    assert message in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rules": [\n{"drop": "a"},\n]}', "line 3"),
        ('{"version": 2, "steps": []}', "needs a newer retensor"),
        ('{"rule": []}', "did you mean 'rules'?"),
        ("[]", "'rules' must be a list"),
        ('{"define": {"n": "n"}, "rules": [{"interleave": "a", "size": "n"}]}', "for itself"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    got = refusal(write_model(tmp_path, distinct({"a": (2,)})), tmp_path / "bad.json")
    assert "bad.json" in got
    assert message in got


def test_an_unknown_name_lists_the_shipped_rules_which_are_all_documented(tmp_path):
    message = refusal(write_model(tmp_path, distinct({"a": (2,)})), "fuse")
    for path in (ROOT / "data/rules").iterdir():
        assert path.stem in message
        assert f"`{path.stem}`" in (ROOT / "docs/rules.md").read_text()
