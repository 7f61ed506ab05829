"""Block-scaled fp8 against PyTorch, and the refusal of other quantised forms."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support import flip_byte, read_raw, refused, run, write_json

FP8 = torch.float8_e4m3fn
SCALE = "_scale_inv"
BF16 = ("--dtype", "bf16")


def quantised(shape, block, dtype=FP8, scale_dtype=torch.float32, seed=0):
    """Random codes, NaN aside, and one scale for each block."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    codes[codes.view(dtype).float().isnan()] = 1
    blocks = [-(-size // length) for size, length in zip(shape[-2:], block, strict=True)]
    scale = torch.rand(*shape[:-2], *blocks, generator=generator) + 1e-3
    return codes.view(dtype), scale.to(scale_dtype)


def model(shapes, block, **options):
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        tensors[name], tensors[name + SCALE] = quantised(shape, block, seed=seed, **options)
    return tensors


def dequantised(tensors, block, dtype=torch.bfloat16):
    result = {}
    for name, tensor in tensors.items():
        if name + SCALE in tensors:
            scale = tensors[name + SCALE].float()
            scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            tensor = tensor.float() * scale[..., : tensor.shape[-2], : tensor.shape[-1]]
        if not name.endswith(SCALE):
            result[name] = tensor.to(dtype)
    return result


def settings(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}


def write_model(folder, tensors, block, **config):
    """Every scale goes to another file than its weight."""
    folder.mkdir()
    files = {n: f"model-0000{1 + n.endswith(SCALE)}-of-00002.safetensors" for n in tensors}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    write_json(folder / "config.json", {"quantization_config": settings(block), **config})
    return folder


def convert(source, *options, **environment):
    out = source.parent / "out"
    run("convert", source, out, "--force", "--no-sync", *options, env=os.environ | environment)
    return load_file(out / "model.safetensors")


def rules(folder, *steps):
    return "--rules", write_json(folder / "rules.json", {"rules": steps})


def assert_bits(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(got[name].view(torch.uint8), tensor.contiguous().view(torch.uint8)), name


@pytest.mark.parametrize("block", [(128, 128), (1, 32), (7, 5), (1, 1), (64, 4096)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_dequantising_gives_pytorchs_bits(tmp_path, block, dtype):
    shapes = {"a.weight": (576, 1300), "b.weight": (3, 5), "experts": (3, 130, 200)}
    tensors = model(shapes, block) | {"norm.weight": torch.rand(7)}
    source = write_model(tmp_path / "in", tensors, block)
    wanted = dequantised(tensors, block, dtype)
    assert_bits(convert(source, "--dtype", dtype), wanted)
    small = ("--memory", "48KiB", "--threads", "3")
    assert_bits(convert(source, "--dtype", dtype, *small, RETENSOR_ISA="scalar"), wanted)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_other_types_of_weights_and_scales(tmp_path, dtype, scale_dtype):
    tensors = model({"a.weight": (70, 90)}, (32, 32), dtype=dtype, scale_dtype=scale_dtype)
    source = write_model(tmp_path / "in", tensors, (32, 32))
    assert_bits(convert(source, *BF16), dequantised(tensors, (32, 32)))


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("indent", [None, 2])
def test_the_config_loses_its_quantisation_and_nothing_else(tmp_path, place, indent):
    source = write_model(tmp_path / "in", model({"a.weight": (4, 4)}, (2, 2)), (2, 2))
    kept = [("limit", [float("inf")]), ("note", '"quantization_config": {')]
    members = [*kept[:place], ("quantization_config", settings((2, 2))), *kept[place:]]
    (source / "config.json").write_text(json.dumps(dict(members), indent=indent))
    convert(source, *BF16)
    text = (tmp_path / "out/config.json").read_text()
    assert text.replace("{ ", "{") == json.dumps(dict(kept), indent=indent)


def test_kept_weights_keep_their_scales_and_the_config(tmp_path):
    tensors = model({"a.weight": (9, 9), "b.weight": (9, 9)}, (4, 4))
    source = write_model(tmp_path / "in", tensors, (4, 4))
    wanted = dequantised(tensors, (4, 4)) | {n: t for n, t in tensors.items() if n[0] == "b"}
    assert_bits(convert(source, *BF16, "--keep-dtype", "b.weight"), wanted)
    assert "quantization_config" in (tmp_path / "out/config.json").read_text()
    assert_bits(convert(source), tensors)


@pytest.mark.parametrize(
    "options",
    [["--exclude", f"*{SCALE}"], ["--include", "*.weight"], ["--rename", f"^a(.*{SCALE})=>c\\1"]],
)
def test_a_dropped_or_renamed_scale_still_scales_its_weight(tmp_path, options):
    tensors = model({"a.weight": (9, 9), "b.weight": (9, 9)}, (4, 4))
    source = write_model(tmp_path / "in", tensors, (4, 4))
    assert_bits(convert(source, *BF16, *options), dequantised(tensors, (4, 4)))


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("a.weight" + SCALE, None, "its scale 'a.weight_scale_inv' is missing"),
        ("a.weight", None, "is a scale whose weight is missing"),
        ("a.weight" + SCALE, torch.ones(2, 2), "not one scale for each block of 4 x 4"),
        ("a.weight" + SCALE, torch.ones(3, 3, dtype=torch.uint8), "block scale in U8"),
        ("a.weight", torch.ones(9, 9, dtype=torch.bfloat16), "is BF16 with a block scale"),
    ],
)
def test_a_missing_or_unfit_scale_is_refused(tmp_path, name, replacement, message):
    tensors = model({"a.weight": (9, 9), "b.weight": (9, 9)}, (4, 4)) | {name: replacement}
    tensors = {n: t for n, t in tensors.items() if t is not None}
    source = write_model(tmp_path / "in", tensors, (4, 4))
    assert message in refused(source, tmp_path / "out", *BF16)


def test_the_block_size_is_never_guessed(tmp_path):
    source = write_model(tmp_path / "in", model({"a.weight": (256, 256)}, (128, 128)), (128, 128))
    assert "not to F8_E5M2" in refused(source, tmp_path / "out", "--dtype", "e5m2")
    (source / "config.json").unlink()
    assert "weight_block_size" in refused(source, tmp_path / "out", *BF16)
    assert "scale" in refused(source, tmp_path / "out", *BF16, "--include", "a.weight")


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 1e3), (torch.float32, 1e37)])
def test_overflow_is_found(tmp_path, dtype, scale):
    weight, scales = torch.ones(40, 70), torch.ones(2, 3)
    weight[33, 65], scales[1, 2] = -448, scale
    tensors = {"a.weight": weight.to(FP8), "a.weight" + SCALE: scales}
    source = write_model(tmp_path / "in", tensors, (32, 32))
    message = refused(source, tmp_path / "out", "--dtype", dtype)
    assert "'a.weight': at index [33, 65], the value -4" in message
    got = convert(source, "--dtype", dtype, "--allow-overflow")
    assert_bits(got, dequantised(tensors, (32, 32), dtype))


@pytest.mark.parametrize("name", ["a.weight", "a.weight" + SCALE])
def test_ranks_are_dequantised_and_their_checksums_checked(tmp_path, name):
    tensors = model({"a.weight": (64, 40)}, (16, 16))
    source, ranks = write_model(tmp_path / "in", tensors, (16, 16)), tmp_path / "ranks"
    layout = {"mesh": {"dp": 2, "tp": 2}, "tensors": [{"match": "a.weight", "split": ["tp"]}]}
    run("convert", source, ranks, "--layout", write_json(tmp_path / "layout.json", layout))
    assert_bits(convert(ranks, *BF16), dequantised(tensors, (16, 16)))

    file = ranks / "rank-00003-of-00004.safetensors"
    header, data = read_raw(file)
    flip_byte(file, header[name]["data_offsets"][0] + 3 - len(data))
    message = refused(ranks, tmp_path / "damaged", *BF16)
    assert f"{file}: tensor '{name}': checksum failed" in message


def interleaved(tensor):
    return tensor.view(-1, 2, 4, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"transpose": "0.w"}, lambda a, b: {"0.w": a.T, "1.w": b}),
        ({"join": ["0.*", "1.*"], "to": "*"}, lambda a, b: {"w": torch.cat([a, b])}),
        ({"stack": "#.w", "to": "all"}, lambda a, b: {"all": torch.stack([a, b])}),
        ({"interleave": "0.w", "groups": 4}, lambda a, b: {"0.w": interleaved(a), "1.w": b}),
        ({"rename": "w$", "to": "k"}, lambda a, b: {"0.k": a, "1.k": b}),
        ({"drop": "0.w"}, lambda a, b: {"1.w": b}),
        (
            {"split": "0.w", "to": ["x", "y"], "sizes": [16, 5], "axis": 1},
            lambda a, b: {"x": a[:, :16], "y": a[:, 16:], "1.w": b},
        ),
        (
            {"split": "0.w", "to": ["x", "y"], "sizes": [16, 16], "groups": 2},
            lambda a, b: {
                "x": torch.cat([a[:8], a[16:24]]),
                "y": torch.cat([a[8:16], a[24:]]),
                "1.w": b,
            },
        ),
    ],
)
def test_rules_move_scales_with_their_weights(tmp_path, step, expected):
    tensors = model({"0.w": (32, 21), "1.w": (32, 21)}, (8, 8))
    source = write_model(tmp_path / "in", tensors, (8, 8))
    wanted = expected(*dequantised(tensors, (8, 8)).values())
    assert_bits(dequantised(convert(source, *rules(tmp_path, step)), (8, 8)), wanted)
    assert_bits(convert(source, *rules(tmp_path, step), *BF16), wanted)


@pytest.mark.parametrize(
    "step",
    [
        {"split": "0.w", "to": ["x", "y"], "sizes": [12, 20]},
        {"join": ["0.w", "1.w"], "to": "w", "axis": 1},
        {"deinterleave": "0.w", "groups": 2},
        {"unstack": "0.w", "to": "row.#"},
        {"stack": "#.w", "to": "all", "axis": -1},
        {"transpose": "0.w"},
    ],
)
def test_rules_that_scales_cannot_follow_are_refused(tmp_path, step):
    source = write_model(tmp_path / "in", model({"0.w": (32, 21), "1.w": (32, 21)}, (8, 4)), (8, 4))
    assert "fp8 blocks" in refused(source, tmp_path / "out", *rules(tmp_path, step))


def test_a_scale_of_unknown_form_stops_rules(tmp_path):
    source = tmp_path / "in.safetensors"
    save_file({"a.weight": torch.ones(4, 4).to(FP8), "a.weight_scale": torch.ones(4, 1)}, source)
    out = tmp_path / "out"
    assert "'a.weight_scale'" in refused(source, out, *rules(tmp_path, {"transpose": "a.weight"}))
    assert "'a.weight_scale'" in refused(source, out, *rules(tmp_path, {"drop": "*scale"}), *BF16)


@pytest.mark.parametrize(
    ("name", "method", "telltale"),
    [
        ("GPTQ", "gptq", "a.other"),
        ("AWQ", "awq", "a.other"),
        ("bitsandbytes", "bitsandbytes", "a.other"),
        ("GPTQ", None, "a.g_idx"),
        ("AWQ", None, "a.qweight"),
        ("bitsandbytes", None, "a.weight.quant_state.bitsandbytes__nf4"),
    ],
)
def test_other_forms_are_copied_but_not_cast_or_rearranged(tmp_path, name, method, telltale):
    tensors = {telltale: torch.arange(8, dtype=torch.int32), "a.scales": torch.rand(2, 2).half()}
    source, out = tmp_path / "in", tmp_path / "refused"
    source.mkdir()
    save_file(tensors, source / "model.safetensors")
    write_json(source / "config.json", {"quantization_config": method and {"quant_method": method}})
    assert_bits(convert(source), tensors)
    assert name in refused(source, out, *BF16)
    assert name in refused(source, out, *BF16, "--exclude", telltale)
    assert name in refused(source, out, *rules(tmp_path, {"transpose": "a.scales"}))


@pytest.mark.parametrize("option", [("--exclude", "a.*_inv"), ("--rename", r"a\.weight$=>a.w")])
def test_a_weight_that_is_parted_from_its_scale_is_reported(tmp_path, option):
    tensors = model({"a.weight": (4, 4), "b.weight": (4, 4)}, (2, 2))
    source = write_model(tmp_path / "in", tensors, (2, 2))
    [note, _] = run("convert", source, tmp_path / "parted", *option).stderr.splitlines()
    assert "no longer beside their scales: a.w" in note
    assert "b.weight" not in note
    assert "note" not in run("convert", source, tmp_path / "together", "--rename", "^a=>c").stderr


def test_a_config_that_names_an_8_bit_type_gets_a_note(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", {"dtype": "float32"})
    assert "from_pretrained" in run("convert", tmp_path, tmp_path / "8", "--dtype", "e4m3fn").stderr
    assert "from_pretrained" not in run("convert", tmp_path, tmp_path / "16", *BF16).stderr


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_scales_go_to_and_from_dcp(tmp_path):
    """Padding and a partial last block give ranks scales that are no part of the whole."""
    block = (4, 8)
    tensors = model({"rows.weight": (18, 20), "columns.weight": (6, 32)}, block)
    cuts = [
        {"match": "rows.weight", "split": ["tp"], "pad_to": 16},
        {"match": "columns.weight", "split": [None, "tp"]},
    ]
    layout = write_json(tmp_path / "layout.json", {"mesh": {"tp": 4}, "tensors": cuts})
    source, ours = write_model(tmp_path / "in", tensors, block), tmp_path / "ours"
    run("convert", source, ours, "--to", "dcp", "--layout", layout)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    dcp.load(loaded, checkpoint_id=ours)
    assert_bits(loaded, tensors)
    assert_bits(convert(ours, *BF16), dequantised(tensors, block))

    theirs = tmp_path / "theirs"
    dcp.save({"model": tensors, "step": 3}, checkpoint_id=theirs)
    assert "weight_block_size" in refused(theirs, tmp_path / "none", "--select", "model", *BF16)
    shutil.copy(source / "config.json", theirs)
    assert_bits(convert(theirs, "--select", "model", *BF16), dequantised(tensors, block))
