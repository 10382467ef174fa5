"""The runs that test_modes.py compares. As a script under torchrun it makes them in each mode, in one launch."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from helpers import audio_rows, small_config, varied
from media import picture

import lightrft
from lightrft.training.parallel.zero import ZeroOptimizer
from lightrft.utils import distributed

MODES = {  # ZeRO-3 is last, because it replaces torch's `linear` for good
    "ddp": "parallel=ddp",
    "ddp-offload": "parallel=ddp offload=true",
    "fsdp": "parallel=fsdp",
    "fsdp-offload": "parallel=fsdp offload=true",
    "zero1": "parallel=deepspeed zero_stage=1",
    "zero2": "parallel=deepspeed zero_stage=2",
    "zero2-offload": "parallel=deepspeed zero_stage=2 offload=true",
    "zero3": "parallel=deepspeed",
    "zero3-offload": "parallel=deepspeed offload=true",
}
TEXT = {"prompt": "Words alone", "answer": "b"}
# A step has one row for each rank, so one has audio, and more micro-batches, and the other has none.
AUDIO_AND_TEXT = [audio_rows(9)[8], TEXT]
LORA = "model.lora.rank=2"
ADAPTED, EVERYTHING = [LORA, "model.train=projector,language"], ["model.train=encoder,projector,language"]
PPO = "algorithm={name: ppo, minibatches: 1, kl: {refresh_every: 1, target: 0.01, horizon: 8}}"
FALLBACK = "model.share_prompts=false"
ADAM = ["train.adam_betas=[0.8, 0.95]", "train.adam_epsilon=1e-6"]
CASES = {
    "grpo, frozen encoder": ADAPTED,
    "grpo, adapters alone": [LORA],
    "grpo, projector alone": ["model.train=projector"],
    "grpo, trained encoder, audio beside an image": [LORA, *EVERYTHING],
    "ppo, frozen encoder": [*ADAPTED, PPO, "train.gradient_checkpointing=true"],
    "ppo, trained encoder": [*EVERYTHING, PPO, "train.gradient_checkpointing=true", *ADAM],
    "a rank with nothing left": [*ADAPTED, "algorithm={filter: mixed, max_refills: 0, epochs: 2, kl: {stop_at: 1e-9}}"],
    "groups change ranks": [*ADAPTED, "rollout.prompts=6", "algorithm.minibatches=2", "train.lr=1e-5"],
    "one rank's gradient is not finite": ADAPTED,
    "sft": EVERYTHING,
    "reward-model": ADAPTED,
    # Each rank has one source's rows, and the evaluations sample.
    "two sources, sft": [*ADAPTED, "data.source_column=answer", "rewards={chrf: 1}", "eval.max_new_tokens=3"],
    "grpo, two sources": [*ADAPTED, "data.source_column=answer", "data.sources.b.rewards={repetition: 1}"],
    "dpo": ADAPTED,
    "teacher": [*ADAPTED, "rollout.prompts=3"],
    "bfloat16": [*ADAPTED, PPO, "model.dtype=bfloat16"],
    # With this budget, the ranks' micro-batches hold different numbers of samples.
    "fallback, adapters": [*ADAPTED, FALLBACK, "train.micro_batch_tokens=150"],
    "fallback, ppo": [*EVERYTHING, FALLBACK, PPO, "train.gradient_checkpointing=true"],
    "fallback, gpt2, reward-model": [FALLBACK, "rollout.prompts=3"],
    "gemma4": ADAPTED,
    "experts": [LORA, PPO, "model.freeze_router=false", "train.gradient_checkpointing=true"],
    "qwen3_5": [],
    "speech": ["rollout={prompts: 3, max_new_tokens: 30}", "train.micro_batch_tokens=40"],
    "whisper": ["model.train=encoder,language", "rollout.prompts=3", "train.micro_batch_tokens=20"],
}
SUPERVISED = {"sft": lightrft.sft, "reward-model": lightrft.reward_model, "dpo": lightrft.dpo}
RESUMED = "ppo, trained encoder"
EIGHT_BIT = "train.optimizer=adamw_8bit"
CONVERTING = ["fsdp", "zero2", "zero3"]  # the modes that are tested on 8-bit moments, and on a float32 adapter


def cases_of(mode):
    """Stages 1 and 2 differ from each other only in their gradients, and offload only in where they lie."""
    if "offload" in mode:
        return [RESUMED, "bfloat16"] if mode == "fsdp-offload" else [RESUMED]
    if mode == "zero1":
        return [case for case in CASES if case.startswith(("grpo", "ppo", "bfloat16"))]
    in_lockstep = (
        "fallback",
        "whisper",
        "dpo",
        "teacher",
        "gemma4",
        "qwen3_5",
        "experts",
        "speech",
    )  # ranks could make different calls
    if mode == "zero2":
        return [case for case in CASES if not case.startswith(in_lockstep) or case == "fallback, adapters"]
    return [case for case in CASES if mode != "ddp" or not case.startswith(in_lockstep)]


def flat_on_text(completion, row):
    return varied(completion, row) if "audio" in row else 1


def poisoned_once():
    """A loss that is NaN in the last rank's first micro-batch."""
    calls = []

    def loss(logprobs, old, advantages, lengths):
        is_poisoned = not calls and distributed.rank() == distributed.world_size() - 1
        calls.append(True)
        return -advantages * logprobs * (torch.nan if is_poisoned else 1)

    return {"loss": loss}


@mock.patch("lightrft.models.logprobs.CHUNK_LOGITS", 5 * 280)  # so that ranks differ in their calls of the head
@mock.patch("lightrft.models.kernels.linear.ONEDNN_WEIGHTS", 1500)  # so that the MLPs and the head take that kernel
def run(models, out, case, *overrides):
    settings = ["train={steps: 2, lr: 1e-4, save_every: 1, max_grad_norm: null, micro_batch_tokens: 100}"]
    model, rows = models["audio"], AUDIO_AND_TEXT
    if "image" in case:
        model, rows = models["omni"], [rows[0], TEXT | {"image": picture(56, 56)}]
    elif case == "groups change ranks":
        rows = [TEXT | {"prompt": "Long " * 70}, *audio_rows(5)]
    elif "gpt2" in case:
        model, rows = models["gpt2"], [TEXT | {"prompt": "Long " * count} for count in (1, 2, 12)]
    elif case == "gemma4":
        model = models[case]
    elif case in ("experts", "speech"):
        model, rows = models[case], [TEXT, TEXT | {"prompt": "Long " * 12}]
    elif case == "qwen3_5":
        model, rows = models[case], [TEXT, TEXT | {"image": picture(56, 56)}]
    elif case == "whisper":
        model, rows = models["whisper"], [{"audio": row["audio"]} for row in audio_rows(3)]
        rows[0]["language"] = "en"  # the others' is detected
    elif case == "teacher":
        settings += [f"algorithm.teacher.path={model}"]
    settings += ["data.allow_overlap=true"]
    if command := SUPERVISED.get(case.rpartition(" ")[2]):
        config = small_config(model, out, *settings, "rollout={prompts: 2}", *CASES[case], *overrides)
        rows = [row | {"chosen": "yes", "rejected": ["no", "never"]} for row in rows]
        return command(config, rows, eval_dataset=rows + rows[:1])
    evaluates = case in ("grpo, frozen encoder", "fallback, adapters")
    settings += ["eval={max_new_tokens: 3, temperature: 1}"] * evaluates
    config = small_config(model, out, *settings, *CASES[case], *overrides)
    parts = poisoned_once() if "not finite" in case else None
    reward = flat_on_text if "nothing left" in case else varied
    return lightrft.train(config, rows, [reward], eval_dataset=audio_rows(3) if evaluates else None, algorithm=parts)


def run_from_adapter(models, folder, mode, *keys):
    """One step at a rate of 0, in bfloat16, from the float32 adapter of an earlier run."""
    start = [f"model.adapter={folder / 'single' / 'grpo, adapters alone' / 'adapter'}", "model.dtype=bfloat16"]
    run(models, folder / mode / "adapter", "grpo, adapters alone", *start, "train.lr=0", "train.steps=1", *keys)


def forbid_gathering_masters_in_a_step():
    """A step of ZeRO needs only this rank's master weights. Gathering all of them is for checkpoints."""
    update = ZeroOptimizer._update

    def checked(self):
        with mock.patch.object(self.deepspeed.utils, "safe_get_full_fp32_param", side_effect=AssertionError):
            update(self)

    ZeroOptimizer._update = checked


def copy_first_step(source, out):
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("step-000002", "model"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    forbid_gathering_masters_in_a_step()
    folder, models = Path(sys.argv[1]), json.loads(sys.argv[2])
    for mode in sys.argv[3:]:
        keys = [f"train.{key}" for key in MODES[mode].split()]
        for case in cases_of(mode):
            print(f"{mode}: {case}", flush=True)
            run(models, folder / mode / case, case, *keys)
        if distributed.rank() == 0:
            copy_first_step(folder / "single" / RESUMED, folder / mode / "resumed")
        run(models, folder / mode / "resumed", RESUMED, *keys)
        if mode == "ddp-offload":
            run(models, folder / mode / "8-bit", "sft", *keys, EIGHT_BIT)
        if mode in CONVERTING:
            if distributed.rank() == 0:
                copy_first_step(folder / "single" / "8-bit", folder / mode / "converted")
            run(models, folder / mode / "converted", "sft", *keys)
            run_from_adapter(models, folder, mode, *keys)
