"""`make test-gpu`: the bfloat16 path on a GPU. LIGHTRFT_TEST_DEVICE=cpu runs the same checks without one."""

import os

import pytest
import torch
from helpers import audio_rows, gradients, make_policy, nudge, prompts_for, sample, tone_or_noise
from stock import Stock

DEVICE = os.environ.get("LIGHTRFT_TEST_DEVICE", "cuda")


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_samples_scores_and_gradients_are_near_stock_float32(audio_model, lora, checkpointing):
    policy = nudge(make_policy(audio_model, checkpointing, device=DEVICE, dtype="bfloat16", lora=lora))
    groups, stock = sample(policy, prompts_for(policy.family, audio_rows(3)), max_new_tokens=24), Stock(policy)
    expected = torch.cat([own for group in groups for own in stock.logprobs(group)])
    sampled = torch.tensor([value for group in groups for own in group.completions for value in own.logprobs])
    scored = policy(groups).logprobs
    assert (sampled - expected).abs().mean() < 0.05
    assert (scored.cpu() - expected).abs().mean() < 0.05
    (scored.sum().cpu() + expected.sum()).backward()
    ours, theirs = (
        torch.cat([own.cpu().flatten() for own in gradients(m).values()]) for m in (policy.model, stock.model)
    )
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_a_small_model_learns(audio_model, tmp_path):
    before, after = tone_or_noise(audio_model, tmp_path, f"model.device={DEVICE}", "model.dtype=bfloat16")
    assert before <= 0.5
    assert after >= 0.9
