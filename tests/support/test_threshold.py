import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skcsen.metrics import support_f1_score
from skcsen.support._threshold import compute_f1_curve, find_best_threshold


@settings(max_examples=5)
@given(st.integers(0, 2**32 - 1))
def test_f1_curve_matches_score_at_each_threshold(seed):
    rng = np.random.default_rng(seed)
    thresholds = np.linspace(0, 1, 11)
    probabilities = rng.choice(thresholds, (6, 5))
    masks = rng.random(probabilities.shape) < probabilities
    expected = [
        support_f1_score(masks, probabilities > threshold) for threshold in thresholds
    ]
    assert_allclose(compute_f1_curve(probabilities, masks, thresholds), expected)


def test_best_threshold_is_half_of_f1_for_calibrated_probabilities():
    rng = np.random.default_rng(0)
    probabilities = rng.beta(0.3, 1.5, (500, 1000))
    masks = rng.random(probabilities.shape) < probabilities
    threshold = find_best_threshold(probabilities, masks)
    assert abs(threshold - support_f1_score(masks, probabilities > threshold) / 2) < 0.02


def test_best_threshold_is_one_half_for_separable_probabilities():
    masks = np.eye(30, dtype=bool)
    assert abs(find_best_threshold(np.where(masks, 0.999, 0.001), masks) - 0.5) < 0.05
