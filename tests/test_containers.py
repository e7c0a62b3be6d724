"""Array containers other than ndarray give the same results, and iterators are rejected."""

import io
from collections import deque

import dask.array
import h5py
import numpy as np
import pytest
import xarray
from discovery import (
    compute_output,
    fit_and_compute_output,
    get_fit_arguments,
    make_estimator,
    parametrize_estimators,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

import skcsen
from skcsen import metrics, plotting
from skcsen.datasets import make_activity_frames, make_block_sparse


class MinimalArray:
    """A container with the array protocol only: no shape, ndim or reshape."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return np.array(self._array, dtype=dtype)


def make_data_array(array):
    # A dimension named "columns" must not trigger the DataFrame code path.
    return xarray.DataArray(array, dims=["images", "rows", "columns"][-array.ndim :])


CONTAINERS = [make_data_array, MinimalArray, deque]


@pytest.fixture(scope="module")
def image_data():
    y = make_block_sparse(40, 24, n_blocks=1, block_length=2, random_state=0)
    A = np.random.default_rng(0).normal(size=(14, 24))
    return A, y @ A.T, y.reshape(40, 4, 6)


@pytest.mark.broad
@parametrize_estimators()
def test_estimators_accept_image_stack_containers(cls, image_data):
    A, X, y = image_data
    if is_classifier(cls()):
        X = y
    expected = fit_and_compute_output(make_estimator(cls, A), X, y)
    inputs = get_fit_arguments(cls(), X, y)
    for wrap in CONTAINERS[:2]:
        estimator = make_estimator(cls, wrap(A)).fit(*map(wrap, inputs))
        assert_allclose(compute_output(estimator, wrap(inputs[0])), expected, atol=1e-10)


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_solver_accepts_snapshot_containers(wrap):
    X, gains, pilots = make_activity_frames(
        8, 24, n_measurements=12, n_antennas=3, random_state=0
    )
    expected = skcsen.OMPRecovery(pilots).fit(X, gains)
    solver = skcsen.OMPRecovery(wrap(pilots)).fit(wrap(X), wrap(gains))
    assert_array_equal(solver.predict(wrap(X)), expected.predict(X))
    assert solver.score(wrap(X), wrap(gains)) == expected.score(X, gains) > 0


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_functions_accept_containers(wrap):
    rng = np.random.default_rng(0)
    images = rng.random((3, 12, 12))
    masks = images > 0.5
    A = rng.normal(size=(12, 12))
    sensor = skcsen.CompressiveSensor(n_measurements=2, random_state=0).fit(A[:, :4])
    solver = skcsen.OMPRecovery(sensor.components_).fit(A[:, :2])
    calls = [
        (sensor.transform, images[:, :2, :2]),
        (lambda image: skcsen.sense_image(sensor, image), images[0]),
        (lambda X: skcsen.recover_image(solver, X, (6, 8)), A[:, :2]),
        (lambda record: skcsen.sense_record(sensor, record), images[0]),
        (lambda X: skcsen.recover_record(solver, X, 48), A[:, :2]),
        (skcsen.spectrum_peaks, images[0], np.arange(12)),
        (skcsen.steering_dictionary, A[:, :3], 10 * A[:, :2]),
        (metrics.ssim, images, images**2),
        (metrics.psnr, images, images**2),
        (metrics.support_f1_score, masks, images > 0.6),
        (metrics.support_calibration_error, masks, images),
        (metrics.equal_error_rate, masks, images[::-1]),
        (metrics.oracle_estimate, images, masks[:, 0], A),
        (lambda *pair: plotting.SupportDisplay(*pair).outcomes, masks, masks[::-1]),
        (lambda y: plotting.ReconstructionDisplay(y, y).truth, images),
    ]
    for function, *arrays in calls:
        assert_array_equal(function(*map(wrap, arrays)), function(*arrays))


def test_parameters_accept_lazy_containers(image_data):
    A, X, y = image_data
    groups = np.arange(24) // 2
    with h5py.File(io.BytesIO(), "w") as file:
        file["groups"] = groups
        solver = skcsen.LassoRecovery(A, alpha=0.1, groups=file["groups"]).fit(X)
    assert_array_equal(solver.groups_, groups)
    forbidden = dask.array.from_array(np.arange(24).reshape(4, 6) >= 6)
    sensor = skcsen.CompressiveSensor("pixels", forbidden=forbidden, random_state=0).fit(y)
    assert sorted(sensor.indices_) == list(range(6))


@parametrize_estimators()
def test_fit_rejects_generator(cls, image_data):
    A, X, y = image_data
    estimator = make_estimator(cls, A)
    rows, *targets = get_fit_arguments(estimator, X, y)
    with pytest.raises(TypeError, match=r"X must be an array.*'generator'.*list\(X\)"):
        estimator.fit((row for row in rows), *targets)


def test_iterator_errors_name_the_parameter(image_data):
    A, X, y = image_data
    solver = skcsen.OMPRecovery(A).fit(X)
    calls = {
        "X": lambda: solver.predict(iter(X)),
        "y": lambda: solver.score(X, iter(y)),
        "sample_weight": lambda: solver.score(X, y, sample_weight=iter(X[:, 0])),
        "sensing_matrix": lambda: skcsen.OMPRecovery(map(list, A)).fit(X),
        "y_pred": lambda: metrics.psnr(y, iter(y)),
        "record": lambda: skcsen.record_to_windows(iter(X[0]), 4),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=rf"^{name} must be an array or a sequence"):
            call()
