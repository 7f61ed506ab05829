"""Merges what four ranks of FSDP2 save, in each of three forms, and writes DCP."""

import subprocess

from harness import RETENSOR, Bench, size_of
from models import write_layout
from runs import run_ranks

TO_TORCH_SAVE = "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save"
CONSOLIDATE = """
import glob
from safetensors import safe_open
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
"""


def run(bench: Bench) -> None:
    run_ranks(4, "runs.write_fsdp2", bench.scratch)
    dcp, pieces, ranks = (bench.scratch / name for name in ("dcp", "pieces", "ranks"))
    print(f"source: {size_of(dcp) / 1e6:.1f} MB from 4 ranks")

    ours = bench.convert("DCP to torch.save", dcp, "model.pt")
    bench.peer("dcp_to_torch_save", ours, TO_TORCH_SAVE, f"dcp_to_torch_save('{dcp}', OUT + '/m')")
    bench.convert("DCP to safetensors", dcp, "model")
    bench.convert("DCP to safetensors in bf16", dcp, "model", "--dtype", "bf16")

    ours = bench.convert("DCP's safetensors pieces to one file", pieces, "model")
    names = f"safe_open(glob.glob('{pieces}/*')[0], 'pt').keys()"
    work = f"consolidate_safetensors_files('{pieces}', OUT, dict.fromkeys({names}, 1))"
    bench.peer("consolidate_safetensors_files", ours, CONSOLIDATE, work)

    bench.convert("per-rank DTensor files to safetensors", ranks, "model")

    model = bench.scratch / "model.safetensors"
    subprocess.run([RETENSOR, "convert", dcp, model, "--quiet", "--no-sync"], check=True)
    layout = write_layout(bench.scratch, 2)
    bench.convert("safetensors to DCP on 2 ranks", model, "dcp", "--to", "dcp", "--layout", layout)
