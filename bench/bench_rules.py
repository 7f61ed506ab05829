"""The shipped rules, and dequantising, on a little over 1 GB each."""

import json
import shutil
import subprocess
from pathlib import Path

import torch
from harness import RETENSOR, Bench, Command, size_of
from safetensors.torch import save_file

DIM, HIDDEN, KEYS, VOCABULARY, EXPERTS = 4096, 14336, 1024, 8192, 64
PARAMS = {"dim": DIM, "n_layers": 2, "n_heads": 32, "n_kv_heads": 8, "vocab_size": VOCABULARY}
LAYER = {
    "attention.wq": (DIM, DIM),
    "attention.wk": (KEYS, DIM),
    "attention.wv": (KEYS, DIM),
    "attention.wo": (DIM, DIM),
    "feed_forward.w1": (HIDDEN, DIM),
    "feed_forward.w2": (DIM, HIDDEN),
    "feed_forward.w3": (HIDDEN, DIM),
}


def random_bits(shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    """Much faster than random values. The mask rules out NaNs."""
    words = torch.empty(shape[0], shape[1] * dtype.itemsize // 8, dtype=torch.int64).random_()
    return words.bitwise_and_(~0x1010101010101010).view(dtype)


def write_meta(folder: Path, ranks: int) -> Path:
    """Two layers of Llama 3 8B."""
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(PARAMS))
    shapes = {"tok_embeddings": (VOCABULARY, DIM), "output": (VOCABULARY, DIM)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER.items()}
    norms = [
        "norm",
        *(f"layers.{i}.{name}_norm" for i in range(2) for name in ("attention", "ffn")),
    ]
    for rank in range(ranks):
        state = {f"{name}.weight": torch.ones(DIM, dtype=torch.bfloat16) for name in norms}
        for name, (rows, columns) in shapes.items():
            by_columns = name.endswith(("wo", "w2"))
            part = (rows, columns // ranks) if by_columns else (rows // ranks, columns)
            state[f"{name}.weight"] = random_bits(part, torch.bfloat16)
        torch.save(state, folder / f"consolidated.{rank:02}.pth")
    return folder


def write_folder(folder: Path, weights: dict[str, torch.Tensor], config: object) -> Path:
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_experts(folder: Path) -> Path:
    weights = {
        f"module.layers.0.mlp.experts.{i}.{name}.weight": random_bits((1408, 2048), torch.bfloat16)
        for i in range(EXPERTS)
        for name in ("w1", "w2", "w3")
    }
    return write_folder(folder, weights, {"num_experts": EXPERTS})


def write_fp8(folder: Path) -> Path:
    """The shapes of DeepSeek-V3's experts, and of its one weight with partial blocks."""
    weights = {}
    for i, shape in enumerate([(2048, 7168), (7168, 2048), (576, 7168)] * 31):
        weights[f"{i}.weight"] = random_bits(shape, torch.float8_e4m3fn)
        weights[f"{i}.weight_scale_inv"] = torch.rand([-(-size // 128) for size in shape]) / 448
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return write_folder(folder, weights, {"quantization_config": settings})


def measure(bench: Bench, name: str, source: Path, *options: str) -> Path:
    """Times a conversion against `cp`, and gives its result in place of the source."""
    result = source.with_name(source.name + "+")
    words = [*options, "--no-sync", "--quiet"]
    subprocess.run([RETENSOR, "convert", source, result, *words], check=True)
    copied, target = (result, 1.0) if "--dtype" in options else (source, 1.1)
    ours: Command = [RETENSOR, "convert", source, bench.out / "result", *words]
    copy: Command = ["cp", "-r", "--reflink=never", copied, bench.out]
    bench.compare(f"{name}, {size_of(result) / 1e9:.2f} GB", ours, "cp", copy, target)
    shutil.rmtree(source)
    return result


def run_rules(bench: Bench, source: Path, *steps: str) -> None:
    for step in steps:
        source = measure(bench, step, source, *(f"--rules={name}" for name in step.split()))
    shutil.rmtree(source)


def run(bench: Bench) -> None:
    torch.manual_seed(0)
    fp8 = write_fp8(bench.scratch / "fp8")
    shutil.rmtree(measure(bench, "fp8 to bf16", fp8, "--dtype", "bf16"))
    meta = write_meta(bench.scratch / "meta", ranks=4)
    run_rules(bench, meta, "meta-llama", "fuse-qkv fuse-gate-up", "unfuse-qkv unfuse-gate-up")
    experts = write_experts(bench.scratch / "experts")
    run_rules(bench, experts, "unwrap stack-experts", "unstack-experts")
