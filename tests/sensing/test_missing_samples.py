"""Missing samples in a record or an image, and missing windows of measurements."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import skcsen

WINDOW_LENGTH = 16


def make_sensor(**parameters):
    sensor = skcsen.CompressiveSensor(measurement_rate=0.5, random_state=0, **parameters)
    return sensor.fit(np.eye(WINDOW_LENGTH))


def make_solver(sensor, X):
    return skcsen.OMPRecovery(sensor.components_, skcsen.dct_dictionary(16)).fit(X)


@pytest.mark.parametrize("kind", ["gaussian", "fourier"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_missing_sample_invalidates_only_windows_that_contain_it(kind, is_masked):
    sensor = make_sensor(kind=kind, snr=20)
    record = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
    expected = skcsen.sense_record(sensor, record, step=8)
    # Sample 20 is in the windows that start at 8 and 16. Rows alternate between channels.
    expected[[3, 5]] = np.nan
    record[20, 1] = np.nan
    record = np.ma.masked_invalid(record) if is_masked else record
    assert_array_equal(skcsen.sense_record(sensor, record, step=8), expected, strict=True)


def test_all_nan_record_gives_all_nan_measurements():
    X = skcsen.sense_record(make_sensor(), np.full(32, np.nan))
    assert_array_equal(X, np.full((2, 8), np.nan), strict=True)


def test_overlap_add_ignores_nan():
    windows = [[1, 2, 3, np.nan], [np.nan, np.nan, 5, np.nan], [5, 6, 7, 8]]
    record = skcsen.windows_to_record(windows, 8, step=2)
    assert_allclose(record, [1, 2, 3, np.nan, 5, 6, 7, 8])


@pytest.mark.parametrize("shape", [(-1, 8), (-1, 2, 8)], ids=["rows", "snapshots"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_missing_window_has_no_weight_where_others_overlap(shape, is_masked):
    sensor = make_sensor()
    record = np.tile([10.0, -3.0], (64, 1))
    X = skcsen.sense_record(sensor, record, step=8)
    solver = make_solver(sensor, X.reshape(shape))
    X[[6, 7, 10]] = np.nan
    X = np.ma.masked_invalid(X) if is_masked else X
    recovered = skcsen.recover_record(solver, X.reshape(shape), record.shape, step=8)
    assert_allclose(recovered, record, atol=1e-6)


def test_samples_without_observed_window_equal_training_mean():
    sensor = make_sensor()
    training_windows = np.outer(np.linspace(2, 4, 21), np.ones(WINDOW_LENGTH))
    solver = skcsen.OMPRecovery(sensor.components_, skcsen.dct_dictionary(16))
    solver.fit(sensor.transform(training_windows), training_windows)
    expected = np.full(64, 10.0)
    X = skcsen.sense_record(sensor, expected, step=8)
    X[[2, 3]] = np.nan
    expected[24:32] = 3
    assert_allclose(skcsen.recover_record(solver, X, 64, step=8), expected, atol=1e-6)


def test_missing_pixel_invalidates_only_its_block():
    sensor = make_sensor()
    image = np.full((8, 12), 7.0)
    expected = skcsen.sense_image(sensor, image)
    expected[4] = np.nan
    image[5, 6] = np.nan
    X = skcsen.sense_image(sensor, image)
    assert_array_equal(X, expected)
    blocks = skcsen.image_to_blocks(image, 4)
    assert_array_equal(skcsen.blocks_to_image(blocks, image.shape, 4), image)
    recovered = skcsen.recover_image(make_solver(sensor, X), X, image.shape)
    image[4:, 4:8] = 0
    assert_allclose(recovered, image, atol=1e-6)
