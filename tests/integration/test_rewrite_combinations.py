"""Whole models give one device's gradients under random combinations of rewrites."""

import itertools

import pytest
from rewrite_combinations import EXCLUSIVE_PAIRS, REWRITES, check_combination

# Together these reach every pair of rewrites. If a change to the draws breaks that, select others
# from the output of `python tests/rewrite_combinations.py`.
COVERING_SEEDS = [261, 262, 263, 274, 341, 1167]


def test_sample_matches_one_device_and_reaches_every_pair_of_rewrites():
    pairs, splits = set(), set()
    for seed in COVERING_SEEDS:
        rewrites, attention_splits = check_combination(seed, uses_xla=False)
        pairs.update(itertools.combinations(rewrites, 2))
        splits.update(attention_splits)
    assert pairs == set(itertools.combinations(REWRITES, 2)) - EXCLUSIVE_PAIRS
    assert splits == {"batch", "heads", "queries", "a ring of keys"}


@pytest.mark.parametrize("model_seed", [0, 29])
def test_model_with_a_scan_of_its_own_matches_one_device_under_many_plans(model_seed):
    reached = [check_combination(10 * model_seed + i, uses_xla=False)[0] for i in range(4)]
    assert any({"user scan", "microbatches", "stages"} <= set(rewrites) for rewrites in reached)


@pytest.mark.parametrize("seed", [2, 7])
def test_compiled_plan_matches_one_device(seed):
    rewrites, _ = check_combination(seed, uses_xla=True)
    assert {"attention", "microbatches"} <= set(rewrites)
