import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skcsen import MixturePrior, MixtureRecovery
from skcsen._mixture.disclosure import (
    RIDGE_FRACTION,
    ZERO_LABEL,
    _compute_influences,
    label_distinct_signals,
    merge_small_clusters,
    select_typical_rows,
)
from skcsen.metrics import reconstruction_snr


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(30, 5), (12, 40)])
def test_influence_equals_leave_one_out_mahalanobis_distance(rng, shape):
    rows = rng.normal(size=shape)
    centred = rows - np.median(rows, axis=0)
    energies = (centred**2).sum(axis=1)
    reference = np.sort(energies)[-min(8, len(rows) // 4 + 1)]
    expected = []
    for index, row in enumerate(centred):
        others = np.delete(centred, index, axis=0)
        penalty = RIDGE_FRACTION * min(energies[index], reference) * np.eye(len(row))
        expected.append(row @ np.linalg.solve(others.T @ others + penalty, row))
    assert_allclose(_compute_influences(rows), expected)


@pytest.mark.parametrize("n_samples", [50, 10_000])
@pytest.mark.parametrize("phase", [-1, 1j])
def test_exact_rescaled_and_noisy_copies_share_a_label(rng, n_samples, phase):
    rows = phase * rng.normal(size=(n_samples, 40))
    rows[1] = rows[0]
    rows[2] = 1000 * phase * rows[0]
    rows[3] = rows[0] + 0.01 * rng.normal(size=40)
    rows[4] = 0
    labels = label_distinct_signals(rows)
    assert_array_equal(labels[:5], [*[labels[0]] * 4, ZERO_LABEL])
    assert len(np.unique(labels)) == n_samples - 3


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("n_features", [20, 600])
def test_selection_excludes_only_the_atypical_signal(rng, offset, n_features):
    rows = rng.normal(size=(200, 10)) @ rng.normal(size=(10, n_features)) + offset
    assert len(select_typical_rows(rows)) == 200
    rows[:20] = offset + 3 * rng.normal(size=n_features)  # typical in norm only
    assert_array_equal(select_typical_rows(rows), np.arange(20, 200))


def test_selection_limits_copies_and_keeps_zeros(rng):
    signals = rng.normal(size=(100, 20))
    rows = np.vstack([np.zeros((40, 20)), signals, signals, signals[[0] * 50]])
    selected = rows[select_typical_rows(rows)]
    assert len(selected) == 240
    assert (selected == signals[0]).all(axis=1).sum() == 2


def test_selection_keeps_rare_high_power_rows(rng):
    rows = 1e-3 * rng.normal(size=(500, 20))
    rows[:30] = rng.normal(size=(30, 20))
    assert len(select_typical_rows(rows)) == 500


def test_merging_counts_distinct_signals():
    points = np.repeat([0.0, 10.0, 11.0, 20.0], [4, 4, 6, 3])[:, None]
    clusters = np.repeat([0, 1, 2, 3], [4, 4, 6, 3])
    signal_labels = np.r_[np.arange(8), [8] * 6, [ZERO_LABEL] * 3]
    norms = np.r_[np.ones(8), np.full(6, 0.1), np.zeros(3)]
    merged = merge_small_clusters(points, clusters, signal_labels, norms)
    assert_array_equal(merged, np.repeat([0, 1, 3], [4, 10, 3]))


@pytest.mark.parametrize(("n_signals", "n_copies"), [(3, 1), (7, 10), (40, 1), (40, 3)])
def test_n_components_is_limited_by_distinct_signals(rng, n_signals, n_copies):
    y = rng.normal(size=(n_signals, 16)).repeat(n_copies, axis=0)
    prior = MixturePrior(n_components=len(y), random_state=0).fit(y)
    assert 1 <= prior.n_components_ <= max(1, n_signals // 4)
    counts = [component.count for component in prior.mixture_.components]
    assert min(counts) >= min(4, n_signals) * n_copies


def test_large_signal_does_not_reduce_accuracy(rng):
    y = rng.normal(size=(400, 32)).cumsum(axis=1)
    A = rng.normal(size=(8, 32))
    scores = []
    for scale in (1, 1000):
        y[-1] *= scale
        solver = MixtureRecovery(random_state=0).fit(y[100:] @ A.T, y[100:])
        scores.append(reconstruction_snr(y[:100], solver.predict(y[:100] @ A.T)))
    assert scores[0] > 8
    assert scores[1] == pytest.approx(scores[0], abs=0.2)
