"""`make test-gpu`: the report's equality and learning checks under pytest. LIGHTRFT_TEST_DEVICE=cpu needs no GPU."""

import os

import checks
import pytest
from stand_ins import FAMILIES

DEVICE = os.environ.get("LIGHTRFT_TEST_DEVICE", "cuda")


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_scores_and_gradients_are_near_transformers_in_float32(tmp_path, family):
    assert list(checks.equality(DEVICE, tmp_path, family))


def test_a_small_model_learns(tmp_path):
    assert list(checks.learning(DEVICE, tmp_path))
