"""Takes the fp32 weights out of ZeRO checkpoints, against `cp` of just those bytes."""

import shutil
import subprocess

from harness import RETENSOR, Bench, Command, size_of
from runs import run_ranks

IMPORTS = """
import os
os.environ["DS_ACCELERATOR"] = "cpu"
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
"""


def run(bench: Bench) -> None:
    source, weights = bench.scratch / "run", bench.scratch / "weights.safetensors"
    for stage in (2, 3):
        run_ranks(2, "runs.write_zero", source, stage)
        command: Command = [RETENSOR, "convert", source, weights, "--quiet", "--no-sync", "--force"]
        subprocess.run(command, check=True)
        print(f"source: {size_of(source) / 1e6:.1f} MB; weights {size_of(weights) / 1e6:.1f} MB")

        ours = bench.convert(f"ZeRO-{stage} to safetensors", source, "model", needed=[weights])
        work = f"convert('{source}', OUT, safe_serialization=True)"
        bench.peer("zero_to_fp32.py", ours, IMPORTS, work)
        shutil.rmtree(source)
