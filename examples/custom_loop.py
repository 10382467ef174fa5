"""GRPO as a loop of your own, from LightRFT's parts. At a constant learning rate it trains as `lightrft train` does.

Usage: python custom_loop.py CONFIG WEIGHTS.safetensors [key=value ...]
"""

import argparse
from statistics import fmean

import torch
from safetensors.torch import save_file

import lightrft


def train(config: lightrft.Config) -> dict[str, torch.Tensor]:
    """Run `train.steps` steps, and return the weights that trained."""
    policy = lightrft.load_policy(config)
    optimizer = lightrft.make_optimizer(policy, config)
    dataset = lightrft.PromptDataset(policy, config)
    score = lightrft.make_scorer(config)
    experience_maker = lightrft.ExperienceMaker(policy, optimizer, config)
    compute_loss = lightrft.make_loss(config)

    for step in range(1, (config.train.steps or 1) + 1):
        prompts = dataset.for_step(step)
        groups = lightrft.generate(policy, prompts, config, step)
        score(groups)  # sets each completion's reward; change it here to shape it

        for micro_batches in experience_maker.make(groups):
            for micro_batch in micro_batches:
                # Each prompt and its media (micro_batch.model_kwargs) run once for all of its completions.
                logprobs, entropy = policy(micro_batch.groups, config.rollout.temperature)  # each [tokens]
                # For a loss of your own, the experience has advantages, old_logprobs, ref_logprobs and loss_weight.
                loss = compute_loss(logprobs, entropy, micro_batch.experience)
                optimizer.backward(loss)
            optimizer.step()

        rewards = [completion.reward or 0.0 for group in groups for completion in group.completions]
        print(f"step {step}  reward {fmean(rewards):.3f}")
    return {name: weight.detach().cpu() for name, weight in policy.named_parameters() if weight.requires_grad}


def main() -> None:
    """Train, and save the weights that changed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("weights", help="the file to write")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    save_file(train(lightrft.Config.load(args.config, args.overrides)), args.weights)


if __name__ == "__main__":
    main()
