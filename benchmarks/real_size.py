"""`run_qwen2_audio_lora.sh` at its real size, on a Linux CPU with 24 GB of memory and 40 GB of disk.

It checks, trains a step, resumes for another, and loads the adapter with PEFT. See docs/performance.md.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import peft
import psutil
import torch
import transformers
from random_7b import write_random_7b
from safetensors.torch import load_file

from lightrft import write_rows
from lightrft.utils.run_files import read_environment, read_metrics

ROOT = Path(__file__).resolve().parent.parent
# glibc would keep freed blocks of up to 32 MiB, which would count as if they were in use.
_ENVIRONMENT = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1048576"}
_ENVIRONMENT["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def write_questions(esc: Path, file: Path) -> None:
    """Each clip's sound and another one as the options, in R1-AQA's words."""
    with (esc / "labels.csv").open(newline="") as table:
        clips = list(csv.DictReader(table))[::10]
    labels, rows = sorted({clip["label"] for clip in clips}), []
    for number, clip in enumerate(clips):
        choices = [clip["label"], labels[labels.index(clip["label"]) - 1]][:: 1 if number % 2 else -1]
        prompt = f"What is this sound? Please choose the answer from the following options: {choices}. "
        prompt += "Output the final answer in <answer> </answer>."
        audio = str((esc / clip["file"]).resolve())
        rows.append({"audio": audio, "prompt": prompt, "choices": choices, "answer": clip["label"]})
    write_rows(file, rows)


def launch(overrides: list[str], run: Path) -> dict[str, float]:
    """Run the launcher. Returns its peak private memory in GiB, until the last step and while it exports."""
    peaks, started = {"training": 0.0, "export": 0.0}, time.time()
    command = [str(ROOT / "examples/audio/run_qwen2_audio_lora.sh"), *overrides]
    with psutil.Popen(command, env=_ENVIRONMENT) as process:
        while process.poll() is None:
            is_exporting = (run / "adapter").exists() and (run / "adapter").stat().st_mtime > started
            memory, phase = process.memory_info(), "export" if is_exporting else "training"
            peaks[phase] = max(peaks[phase], (memory.rss - memory.shared) / 2**30)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"The launcher ended with {process.returncode}.")
    return peaks


def load_with_peft(model: Path, run: Path) -> str:
    """Require that unmodified PEFT ends up with every tensor of the checkpoint, and that training moved them."""
    transformers.utils.logging.disable_progress_bar()
    base = transformers.Qwen2AudioForConditionalGeneration.from_pretrained(model, dtype=torch.bfloat16)
    loaded = peft.PeftModel.from_pretrained(base, run / "adapter")
    theirs = {name: weight for name, weight in loaded.named_parameters() if ".lora_" in name}
    saved = load_file(max(run.glob("checkpoints/step-*")) / "weights.safetensors")
    assert len(theirs) == len(saved)
    for name, weight in theirs.items():
        assert weight.equal(saved["language_model.model." + name.split("language_model.")[1].split(".default")[0]])
    moved = sum(bool(weight.any()) for name, weight in theirs.items() if ".lora_B" in name)
    assert moved
    return f"PEFT loads all {len(theirs)} tensors, and {moved} of {len(theirs) // 2} layers have moved"


def main() -> None:
    """Write the model and the rows if they are missing, then run and report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model, the rows and the run")
    parser.add_argument("--files", type=Path, nargs="+", required=True, help="folders of the model's small files")
    parser.add_argument("--esc", type=Path, required=True, help="ESC-10's folder")
    parser.add_argument("--nf4", action="store_true")
    args = parser.parse_args()
    model, rows, run = args.folder / "model", args.folder / "rows.jsonl", args.folder / ("nf4" if args.nf4 else "plain")
    if not model.exists():
        write_random_7b(args.files, model)
    write_questions(args.esc, rows)
    overrides = [f"model.path={model}", f"data.train={rows}", f"output={run}", "model.dtype=bfloat16"]
    overrides += ["rollout.prompts=1", *(["model.quantize=nf4"] if args.nf4 else [])]

    check = ["lightrft", "check", str(ROOT / "configs/r1_aqa_lora.yaml"), *overrides]
    subprocess.run(check, check=True, env=_ENVIRONMENT)
    for steps in (1, 2):
        shutil.rmtree(run / "model", ignore_errors=True)  # or the disk would hold three copies of the model
        peaks = launch([*overrides, f"train.steps={steps}"], run)
        print(f"Peak private memory in GiB: {json.dumps(peaks)}", flush=True)
    print(f"Planned: {json.dumps(read_environment(run)['memory'])}")
    for line in read_metrics(run):
        print({name: line[name] for name in ("step", "seconds", "tokens", "reward", "grad_norm", "kl", "logprob_gap")})
    print(load_with_peft(model, run))


if __name__ == "__main__":
    main()
