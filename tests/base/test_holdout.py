import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from skcsen._base.holdout import (
    group_rows,
    has_lower_loss,
    make_folds,
    select_best_candidate,
    split_validation_rows,
)


@given(st.integers(1, 300), st.none() | st.floats(0, 0.99))
def test_split_partitions_rows_with_expected_validation_size(n_rows, fraction):
    validation_indices, train_indices = split_validation_rows(
        n_rows, np.random.default_rng(0), fraction, max_count=40
    )
    assert sorted([*validation_indices, *train_indices]) == list(range(n_rows))
    expected = min(n_rows / 5, 40) if fraction is None else fraction * n_rows
    assert abs(len(validation_indices) - expected) < 1 + 1e-6
    assert len(train_indices)


@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 3]))
def test_has_lower_loss_matches_paired_t_test(seed, n_standard_errors):
    rng = np.random.default_rng(seed)
    baseline_losses = rng.normal(0, 3, 400)
    losses = baseline_losses + rng.normal(-0.1, 1, 400)
    t_statistic = ttest_rel(baseline_losses, losses).statistic
    assert (
        has_lower_loss(losses, baseline_losses, n_standard_errors)
        == (t_statistic > n_standard_errors)
        or abs(t_statistic - n_standard_errors) < 0.02
    )
    assert not has_lower_loss(baseline_losses - 1e-7, baseline_losses, n_standard_errors)


@pytest.mark.parametrize(("gain", "expected"), [(0.0, "simple"), (0.5, "complex")])
def test_selection_prunes_worst_candidate_early_and_prefers_first_on_tie(gain, expected):
    noise = np.random.default_rng(1).normal(size=(3, 200))
    evaluated_rows = {}

    def make_loss_function(name, losses):
        def compute_losses(rows):
            evaluated_rows.setdefault(name, []).extend(rows)
            return losses[rows]

        return compute_losses

    noise -= noise.mean(axis=1, keepdims=True)
    candidate_losses = noise + np.c_[[9, 0, -gain - 0.01]]
    candidates = {
        name: make_loss_function(name, losses)
        for name, losses in zip(
            ["worst", "simple", "complex"], candidate_losses, strict=True
        )
    }
    assert select_best_candidate(candidates, np.arange(200), 6) == expected
    assert len(evaluated_rows["worst"]) == 6 < len(evaluated_rows["complex"])


def test_group_rows_merges_duplicates_and_groups_but_not_zero_rows():
    y = np.array([[1, 2], [3, 4], [1, 2], [0, 0], [0, 0], [5, 6], [7, 8.0]])
    assert group_rows(y, y).tolist() == [0, 1, 0, 2, 3, 4, 5]
    assert group_rows(y, y, list("abcdecf")).tolist() == [0, 1, 0, 2, 3, 0, 4]


def test_group_rows_merges_equal_masks_only_if_measurements_are_near_duplicates():
    X = np.random.default_rng(0).normal(size=(40, 30))
    X[1] = X[0] + 0.01
    assert group_rows(X, np.ones((40, 3))).tolist() == [0, *range(39)]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60), st.integers(2, 6))
def test_split_and_folds_keep_groups_disjoint(labels, n_folds):
    groups = np.array(labels)
    rng = np.random.default_rng(0)
    validation_indices, train_indices = split_validation_rows(groups, rng)
    assert len(train_indices)
    assert len(validation_indices) or len(groups) < 5 or len(set(labels)) == 1
    for partition in (
        [validation_indices, train_indices],
        make_folds(groups, np.r_[validation_indices, train_indices], n_folds),
    ):
        assert sorted(np.concatenate(partition)) == list(range(len(groups)))
        assert sum(len(set(groups[indices])) for indices in partition) == len(set(labels))
