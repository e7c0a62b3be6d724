"""Input in an undocumented format is accepted, or its error message states the fix."""

import io

import numpy as np
import pytest
from discovery import (
    compute_output,
    fit_and_compute_output,
    get_fit_arguments,
    has_attributes,
    make_estimator,
    parametrize_estimators,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat, savemat
from sklearn import config_context

from skcsen import (
    CompressiveSensor,
    CRCClassifier,
    LassoRecovery,
    OMPRecovery,
    dct_dictionary,
    metrics,
)
from skcsen.datasets import make_block_sparse

has_sensing_matrix = has_attributes("sensing_matrix")


@pytest.fixture(scope="module")
def data():
    y = make_block_sparse(40, 24, n_blocks=1, block_length=2, random_state=0)
    A = np.random.default_rng(0).normal(size=(14, 24))
    return A, y @ A.T, y


def mask_one_entry(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == 1)


@parametrize_estimators()
def test_column_input_after_fit_suggests_transpose(cls, data):
    A, X, y = data
    estimator = make_estimator(cls, A)
    rows = get_fit_arguments(estimator, X, y)[0]
    fit_and_compute_output(estimator, X, y)
    for sample_count in (1, 3):
        with pytest.raises(ValueError, match=r"columns, pass X\.T"):
            compute_output(estimator, rows[:sample_count].T)


@parametrize_estimators(has_sensing_matrix)
def test_column_input_to_fit_suggests_transpose(cls, data):
    A, X, y = data
    with pytest.raises(ValueError, match=r"columns, pass (X\.T|the transpose)"):
        make_estimator(cls, A).fit(X[:1].T, y[:1].T)


def test_column_input_without_y_suggests_transpose(data):
    A, X, y = data
    for call in [
        lambda: OMPRecovery(A).fit(X[:1].T),
        lambda: OMPRecovery(dictionary=A).fit(y[:1].T),
        lambda: metrics.oracle_estimate(X[:1].T, y[0], A),
    ]:
        with pytest.raises(ValueError, match=r"X has shape \(\d+, 1\).*pass X\.T"):
            call()
    with pytest.raises(ValueError, match="columns, pass the transpose"):
        metrics.prd(y[:1].T, y[:1])


@parametrize_estimators(has_sensing_matrix)
def test_indices_or_mask_as_sensing_matrix_raises(cls, data):
    y = data[2]
    mask = np.arange(24) % 3 > 0
    indices = np.flatnonzero(mask)
    for selection in (indices, indices[None], mask, mask.reshape(4, 6)):
        with pytest.raises(ValueError, match=r"sensing_matrix.*np\.eye") as error:
            make_estimator(cls, selection).fit(y[:, mask], y)
        assert "transpose" not in str(error.value)
        assert_array_equal(y @ np.eye(24)[selection.ravel()].T, y[:, mask])


def test_index_column_error_names_sensing_matrix():
    with pytest.raises(ValueError, match=r"sensing_matrix.*np\.eye"):
        OMPRecovery([[0], [2], [5]]).fit(np.ones((1, 3)), np.ones((1, 8)))
    with pytest.raises(ValueError, match=r"sensing_matrix.*np\.eye"):
        OMPRecovery([[0], [2], [5]], dct_dictionary(8)).fit(np.ones((1, 3)))


def to_hdf5_complex(values):
    return values.view([("real", "f8"), ("imag", "f8")])


def to_matlab_struct(values):
    file = io.BytesIO()
    savemat(file, {"z": {"real": values.real, "imag": values.imag}})
    return loadmat(file)["z"]


@pytest.mark.parametrize("convert", [to_hdf5_complex, to_matlab_struct])
def test_matlab_complex_formats_are_accepted(convert, data):
    A = data[0] + 1j * data[0][::-1]
    y = data[2] * np.exp(1j)
    X = convert(y @ A.T)
    result = OMPRecovery(convert(A)).fit(X, convert(y)).predict(X)
    assert_allclose(result, OMPRecovery(A).fit(y @ A.T, y).predict(y @ A.T))
    assert np.median(metrics.prd(convert(y), result, average=False)) < 1e-6


def test_structured_array_error_lists_fields():
    with pytest.raises(ValueError, match=r"X must have the fields.*\('time', 'volts'\)"):
        OMPRecovery(np.eye(2)).fit(np.zeros((1, 2), [("time", "f8"), ("volts", "f8")]))


@parametrize_estimators(has_sensing_matrix)
def test_masked_sensing_matrix_or_y_raises(cls, data):
    A, X, y = data
    with pytest.raises(ValueError, match="sensing_matrix must have no masked"):
        make_estimator(cls, mask_one_entry(A)).fit(X, y)
    with pytest.raises(ValueError, match="y must have no masked entries"):
        make_estimator(cls, A).fit(X, list(mask_one_entry(y)))


def test_classifier_rejects_masked_samples_and_labels(data):
    X = data[1]
    labels = np.arange(40) % 2
    for rows in (
        mask_one_entry(X),
        list(mask_one_entry(X)),
        mask_one_entry(X.reshape(40, 2, 7)),
    ):
        with pytest.raises(ValueError, match="X must have no masked entries"):
            CRCClassifier().fit(rows, labels)
    with pytest.raises(ValueError, match="y must have no masked entries"):
        CRCClassifier().fit(X, mask_one_entry(labels))


@pytest.mark.parametrize("phase", [1, 1j])
def test_masked_array_without_masked_entries_is_accepted(phase, data):
    A = np.ma.array(data[0] * phase, mask=False)
    X = np.ma.array(data[1] * phase, mask=False)
    y = np.ma.array(data[2], mask=False)
    result = OMPRecovery(A).fit(X, y).predict(X)
    assert type(result) is np.ndarray
    assert metrics.prd(y, result, average=False).min() < 1e-6


@parametrize_estimators(has_sensing_matrix)
def test_multidimensional_sample_error_suggests_reshape(cls, data):
    A, X, y = data
    fitted = make_estimator(cls, A).fit(X, y)
    for invalid_X, message in [
        (X[0].reshape(2, 7), r"\(n_samples, 14\).*X\.reshape\(1, -1\)\.$"),
        (X[:1].reshape(1, 2, 7), r"\(1, 2, 7\).*Flatten each sample.*, -1\)\.$"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_estimator(cls, A).fit(invalid_X, y[:1])
        with pytest.raises(ValueError, match=message):
            compute_output(fitted, invalid_X)


@pytest.mark.parametrize("image_shape", [(4, 6), (2, 4, 3)])
def test_single_image_error_suggests_reshape(image_shape, data):
    _, _, y = data
    images = y.reshape(-1, *image_shape)
    sensor = CompressiveSensor(random_state=0).fit(images)
    classifier = CRCClassifier().fit(images, np.arange(40) % 2)
    for method in (sensor.transform, classifier.predict):
        with pytest.raises(ValueError, match=r"one image, pass X\.reshape\(1, -1\)"):
            method(images[0])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 3, 32, 32), r"got \(3, 32, 32\).*np\.moveaxis\(images, 1, -1\)"),
        ((32, 32, 3), r"got \(32, 3\).*image\[None\]"),
        ((2, 10, 32), r"got \(10, 32\) in y_true of shape \(2, 10, 32\)\.$"),
        ((2, 32, 6, 3), r"got \(32, 6\) in y_true of shape \(2, 32, 6, 3\)\.$"),
        ((2, 16, 16, 8), r"got \(16, 16, 8\) in y_true of shape \(2, 16, 16, 8\)\.$"),
    ],
)
def test_ssim_error_reports_undersized_axes(shape, message):
    with pytest.raises(ValueError, match=f"at least 11 pixels.*{message}"):
        metrics.ssim(np.ones(shape), np.ones(shape))


@pytest.mark.parametrize("shape", [(1, 11, 11), (1, 11, 11, 3), (1, 11, 11, 11)])
def test_ssim_accepts_the_minimum_size(shape):
    images = np.random.default_rng(0).random(shape)
    assert metrics.ssim(images, images / 2) == pytest.approx(0.64, abs=0.01)


@pytest.mark.parametrize("cls", [OMPRecovery, LassoRecovery])
def test_dataframe_output_raises_only_for_snapshots(cls, data):
    A, X, _ = data
    snapshots = X[:6].reshape(2, 3, 14)
    solver = cls(A).fit(X)
    message = r"shape \(2, 3, 14\).*'pandas'.*set_output\(transform='default'\)"
    with config_context(transform_output="pandas"):
        assert solver.transform(X[:2]).columns.size == 24
        with pytest.raises(ValueError, match=message):
            solver.transform(snapshots)
        solver.set_output(transform="default")
        assert solver.transform(snapshots).shape == (2, 3, 24)
    with pytest.raises(ValueError, match=message):
        solver.set_output(transform="pandas").transform(snapshots)
