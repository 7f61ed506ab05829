"""torch.save files, read and written, and a transposed tensor against a contiguous one."""

import torch
from harness import RETENSOR, Bench, Command, size_of
from models import llama_weights
from safetensors.torch import save_file

IMPORTS = "import torch\nfrom safetensors.torch import load_file, save_file"


def conversion(bench: Bench, name: str) -> Command:
    return [RETENSOR, "convert", bench.scratch / name, bench.out / "m.safetensors", "--no-sync"]


def run(bench: Bench) -> None:
    saved, plain = bench.scratch / "model.pt", bench.scratch / "model.safetensors"
    weights = llama_weights()
    torch.save(weights, saved)
    save_file(weights, plain)
    del weights
    print(f"source: {size_of(saved) / 1e6:.1f} MB")

    loaded = f"torch.load('{saved}')"
    narrowed = f"{{k: v.bfloat16() for k, v in {loaded}.items()}}"
    ours = bench.convert("torch.save to safetensors", saved, "m.safetensors")
    bench.peer("torch.load and save_file", ours, IMPORTS, f"save_file({loaded}, OUT + '/m')")
    ours = bench.convert("torch.save to bf16", saved, "m.safetensors", "--dtype", "bf16")
    bench.peer("torch.load and save_file", ours, IMPORTS, f"save_file({narrowed}, OUT + '/m')")
    ours = bench.convert("safetensors to torch.save", plain, "m.pt")
    bench.peer(
        "load_file and torch.save", ours, IMPORTS, f"torch.save(load_file('{plain}'), OUT + '/m')"
    )
    saved.unlink()
    plain.unlink()

    for dtype, shape in (torch.float32, (16384, 16384)), (torch.bfloat16, (16384, 32768)):
        tensor = torch.rand(shape, dtype=dtype)
        torch.save({"w": tensor}, bench.scratch / "contiguous.pt")
        torch.save({"w": tensor.t()}, bench.scratch / "transposed.pt")
        del tensor
        bench.compare(
            f"a transposed 1 GiB {dtype} tensor",
            conversion(bench, "transposed.pt"),
            "contiguous",
            conversion(bench, "contiguous.pt"),
            2.0,
        )
