import matplotlib.pyplot as plt
import numpy as np
import pytest
from discovery import has_attributes, make_estimator, parametrize_estimators
from numpy.testing import assert_allclose, assert_array_equal

from skcsen import CSENSupportEstimator, OMPRecovery, Pipeline, ProxyTransformer
from skcsen.datasets import make_activity_frames
from skcsen.plotting import (
    DetectionCurveDisplay,
    PhaseTransitionDisplay,
    PriorDisplay,
    ReconstructionDisplay,
    SupportDisplay,
    TrainingHistoryDisplay,
)


@pytest.fixture(autouse=True)
def agg_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_support_display_plots_1d_and_2d_supports(blocks):
    A, X, y = blocks
    solver = OMPRecovery(A, n_nonzero_coefs=3).fit(X)
    (_, ax) = plt.subplots()
    expected = 2 * (y[:2] != 0) + solver.predict_support(X[:2])
    display = SupportDisplay.from_estimator(solver, X[:2], y[:2], ax=ax)
    assert display.ax_ is ax
    assert_array_equal(display.image_.get_array(), expected)
    assert [t.get_text() for t in ax.get_legend().texts] == ["hit", "miss", "false alarm"]
    grid_display = SupportDisplay.from_estimator(solver, X[:2], y[:2].reshape(2, 4, 16))
    assert_array_equal(grid_display.image_.get_array()[:, 17:], expected[1].reshape(4, 16))


def test_reconstruction_display_plots_signals_and_images(blocks):
    y = blocks[2][:2]
    ax = ReconstructionDisplay(y, {"a": 0.9 * y}).plot().ax_
    assert [t.get_text() for t in ax.get_yticklabels()] == ["true", "a\n20.0 dB"]
    assert_allclose(np.diff(ax.lines[1].get_ydata()), np.diff(0.9 * y.ravel()), atol=1e-12)
    solver = OMPRecovery(np.eye(64) + 0j).fit(y)
    grid_display = ReconstructionDisplay.from_estimator(
        solver, 1j * y, 1j * y, grid_shape=(8, 8)
    )
    assert_allclose(
        grid_display.ax_.images[0].get_array()[9:, :8], np.abs(y[0]).reshape(8, 8)
    )
    with pytest.raises(ValueError, match="grid_shape"):
        ReconstructionDisplay(y, y, grid_shape=(3, 3))


def test_phase_transition_display_plots_transition_curve():
    display = PhaseTransitionDisplay.from_estimator(
        OMPRecovery(),
        [0.3, 0.6],
        [0.02, 0.2, 0.5],
        n_features=64,
        shade=True,
        random_state=0,
    )
    assert_array_equal(display.line_.get_ydata(), display.result.transition)
    assert display.line_.get_label() == "OMPRecovery"


def test_training_history_display_plots_validation_loss(blocks):
    _, X, y = blocks
    pipeline = Pipeline([ProxyTransformer(), make_estimator(CSENSupportEstimator)])
    pipeline.fit(X, y)
    lines = TrainingHistoryDisplay.from_estimator(pipeline).ax_.lines
    assert_array_equal(lines[1].get_ydata(), pipeline[-1].history_["val_loss"])
    with pytest.raises(TypeError, match="not trained by epochs"):
        TrainingHistoryDisplay.from_estimator(pipeline[0])


@parametrize_estimators(has_attributes("sample"))
def test_prior_display_plots_samples_and_filters(cls, blocks):
    prior = make_estimator(cls).fit(blocks[2][:100, :16])
    samples = PriorDisplay.from_estimator(prior, n_rows=5).image_.get_array()
    assert_array_equal(samples, prior.sample(5))
    filters = PriorDisplay.from_estimator(prior, "filters", n_rows=1, grid_shape=(4, 4))
    assert filters.image_.get_array().shape == (4, 4)


def test_displays_accept_snapshots():
    X, y, A = make_activity_frames(
        4, 20, n_measurements=8, n_antennas=3, activity=0.2, random_state=0
    )
    solver = OMPRecovery(A, n_nonzero_coefs=2).fit(X)
    masks = y.any(axis=1)
    predicted_masks = solver.predict_support(X)
    assert_array_equal(
        SupportDisplay.from_estimator(solver, X, y).outcomes, 2 * masks + predicted_masks
    )
    lines = ReconstructionDisplay.from_estimator(solver, X, y).ax_.lines
    assert_allclose(lines[0].get_ydata(), np.abs(y).ravel())
    curve = DetectionCurveDisplay.from_estimator(solver, X, y).ax_.lines[0].get_xydata()
    assert_allclose(
        curve[-1], [predicted_masks[~masks].mean(), 1 - predicted_masks[masks].mean()]
    )
