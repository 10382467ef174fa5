from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import random_group

from lightrft.models.attention import MicroBatchLayout
from lightrft.models.micro_batches import count_tokens, fed_tokens, lay_out, make_micro_batches
from lightrft.types import Completion, Group, completions_of


def prompt_of(length):
    return SimpleNamespace(token_ids=[-1] * length)


@pytest.mark.parametrize("seed", range(50))
def test_micro_batches_hold_each_completion_once_within_the_budget(seed):
    random = np.random.default_rng(seed)
    budget = random.integers(1, 300)
    groups = [
        random_group(prompt_of(random.integers(1, 80)), random.integers(1, 60, random.integers(1, 9)), random)
        for _ in range(random.integers(1, 8))
    ]
    micro_batches = make_micro_batches(groups, budget)
    pieces = [piece for micro_batch in micro_batches for piece in micro_batch]
    for group in groups:
        of_group = [piece for piece in pieces if piece.prompt is group.prompt]
        assert sorted(map(id, completions_of(of_group))) == sorted(map(id, group.completions))
        assert len(of_group) == 1 or count_tokens(group) > budget
    for micro_batch in micro_batches:
        is_one_sample = len(micro_batch) == 1 and sum(bool(fed_tokens(c)) for c in micro_batch[0].completions) <= 1
        assert sum(map(count_tokens, micro_batch)) <= budget or is_one_sample
    assert sum(sum(map(count_tokens, micro_batch)) <= budget / 2 for micro_batch in micro_batches) <= 1


@pytest.mark.parametrize("seed", range(20))
def test_each_token_is_predicted_from_the_one_before_it(seed):
    random = np.random.default_rng(seed)
    micro_batch = [
        Group(
            prompt_of(length), [Completion(random.integers(2, size=random.integers(1, 4)).tolist()) for _ in range(9)]
        )
        for length in random.integers(1, 5, 3)
    ]
    fed, rows = lay_out(micro_batch)
    histories = []  # for each row, its group and the completion's tokens up to it
    for number, group in enumerate(fed):
        histories += [None] * (len(group.prompt.token_ids) - 1) + [(number, [])]
        histories += [(number, ids[: end + 1]) for ids in map(fed_tokens, group.completions) for end in range(len(ids))]
    assert [histories[row] for row in rows] == [
        (number, completion.token_ids[:end])
        for number, group in enumerate(micro_batch)
        for completion in group.completions
        for end in range(len(completion.token_ids))
    ]
    assert all(len(group.completions) <= 7 for group in fed)


def test_no_mask_spans_the_micro_batch():
    layout = MicroBatchLayout([(300, [100] * 64)] * 8, torch.device("cpu"))
    assert max(mask.numel() for mask in layout.masks if mask is not None) <= 512 * (300 + 512)
