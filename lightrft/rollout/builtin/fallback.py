"""The sampler of the per-sample fallback."""

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from lightrft.config.rollout import Sampling
from lightrft.models.policy import Policy
from lightrft.models.speech import detect_languages
from lightrft.rollout.builtin.sampler import Sampler, sample_seeds
from lightrft.rollout.engine import Engine
from lightrft.types import Completion, Group, Prompt


class FallbackEngine(Engine):
    """Calls Hugging Face `generate` on one sample at a time, and samples tokens as the built-in engine does."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @torch.no_grad()
    def sample(self, prompts: list[Prompt], seeds: list[int], sampling: Sampling) -> list[Group]:
        detect_languages(self.policy, prompts)
        training = self.policy.training
        self.policy.eval()  # gradient checkpointing would turn the cache off
        try:
            groups = [Group(prompt, []) for prompt in prompts]
            for group, group_seed in zip(groups, seeds, strict=True):
                for seed in sample_seeds(group_seed, sampling.samples):
                    group.completions.append(self._sample_one(group.prompt, seed, sampling))
            return groups
        finally:
            self.policy.train(training)

    def _sample_one(self, prompt: Prompt, seed: int, sampling: Sampling) -> Completion:
        policy, stops, completion = self.policy, self.policy.family.stop_ids, Completion([])
        sampler, seeds = Sampler.for_policy(policy, sampling), torch.tensor([seed], device=policy.device)

        def force_sampled_token(_: Tensor, logits: Tensor) -> Tensor:
            num_actions = torch.tensor([len(completion.token_ids)], device=policy.device)
            usable = logits if policy.speech_ids is None else logits[:, policy.speech_ids]
            token, logprob = sampler.sample(usable, seeds, num_actions, is_first=not completion.token_ids)
            completion.append_action(int(token), float(logprob))
            return torch.full_like(logits, -torch.inf).scatter_(1, token[:, None], 0.0)

        greedy = GenerationConfig(
            do_sample=False, max_new_tokens=sampling.max_new_tokens, eos_token_id=stops, pad_token_id=stops[0]
        )
        inputs = policy.hf_inputs(prompt)
        greedy.decoder_start_token_id = prompt.token_ids[0]
        # An encoder-decoder's own `generate` may choose its start tokens, and cut them from its output.
        generate = GenerationMixin.generate if prompt.encoder_tokens else type(policy.model).generate
        forcing = LogitsProcessorList([force_sampled_token])
        # Sharded weights are gathered while ranks sample, so `generate` must not keep them in step.
        output = generate(policy.model, **inputs, generation_config=greedy, logits_processor=forcing, synced_gpus=False)
        count = output.shape[1] - len(prompt.token_ids)  # `generate` may look one token past its stop
        ids = completion.token_ids[:count]
        return Completion(ids, completion.logprobs[:count], "stop" if ids[-1] in stops else "length")
