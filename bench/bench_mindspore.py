"""MindSpore rank folders: reshard and merge, beside MindSpore's transform_checkpoints."""

import json
import os
import subprocess
from pathlib import Path

from harness import RETENSOR, Bench, size_of
from models import llama_weights
from safetensors.torch import save_file

CACHE = Path(os.environ.get("RETENSOR_CACHE", Path.home() / ".cache" / "retensor"))


def write_strategy(folder: Path, names: list[str], ranks: int) -> Path:
    def tensor_map(name: str) -> list[int]:
        if "norm" in name:
            return [-1]
        return [-1, 0] if "o_proj" in name or "down_proj" in name else [0, -1]

    off = dict.fromkeys(["field", "opt_weight_shard_step", "opt_weight_shard_size"], 0)
    items = {name: {"dev_matrix": [ranks], "tensor_map": tensor_map(name)} | off for name in names}
    path = folder / f"strategy{ranks}.json"
    path.write_text(json.dumps({"parallel_layout_item": items}))
    return path


def run(bench: Bench) -> None:
    model, ranks = bench.scratch / "model.safetensors", bench.scratch / "ranks"
    weights = llama_weights()
    save_file(weights, model)
    train, predict = (write_strategy(bench.scratch, list(weights), count) for count in (4, 2))
    del weights
    split = ["--layout", str(train), "--to", "mindspore", "--no-sync", "--quiet"]
    subprocess.run([RETENSOR, "convert", model, ranks, *split], check=True)
    model.unlink()
    print(f"source: {size_of(ranks) / 1e6:.1f} MB in 4 ranks")

    for name, target in [("MindSpore, 4 ranks to 2", predict), ("MindSpore, merge 4 ranks", None)]:
        options = ["--src-layout", str(train), "--to", "mindspore"]
        options += ["--layout", str(target)] if target else []
        ours = bench.convert(name, ranks, "model", *options)
        paths = f"{str(ranks)!r}, OUT, 'c', {str(train)!r}, {target and str(target)!r}"
        bench.peer(
            "transform_checkpoints",
            ours,
            "import mindspore",
            f"mindspore.parallel.transform_checkpoints({paths})",
            CACHE / "mindspore" / "bin" / "python",
        )
