"""DFT and steering dictionaries, spectral peak detection, and windowing of records."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from skcsen import CompressiveSensor, OMPRecovery, VAMPRecovery, dct_dictionary
from skcsen.datasets import make_channels
from skcsen.sensing import (
    dft_dictionary,
    record_to_windows,
    recover_record,
    sense_record,
    spectrum_peaks,
    steering_dictionary,
    windows_to_record,
)


@pytest.mark.parametrize(("shape", "oversampling"), [((7,), 1), ((6,), 3), ((3, 4), 2)])
def test_dft_dictionary_correlations_match_zero_padded_fft(shape, oversampling):
    signal = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]
    padded_fft = np.fft.fftn(signal, np.multiply(shape, oversampling), range(len(shape)))
    result = dft_dictionary(shape, oversampling).conj() @ signal.ravel()
    assert_allclose(result, padded_fft.ravel() / np.sqrt(signal.size), atol=1e-12)


def test_steering_vector_matches_far_field_phase():
    positions = np.random.default_rng(0).normal(size=(5, 3))
    # Azimuth 30 degrees from the y axis towards the x axis; elevation 60 degrees.
    source = 1e7 * np.array([0.25, np.sqrt(3) / 4, np.sqrt(3) / 2])
    path_differences = 1e7 - np.linalg.norm(source - positions, axis=1)
    result = steering_dictionary(positions, [[30, 60]], wavelength=0.7)
    assert_allclose(result[0], np.exp(2j * np.pi * path_differences / 0.7), atol=1e-4)
    assert_allclose(
        steering_dictionary(4, [20], wavelength=3),
        steering_dictionary(np.arange(4) / 2, [20]),
    )


@given(st.floats(-4, 4), st.floats(-2, 2))
def test_spectrum_peaks_interpolates_gaussian_peak_exactly(x, y):
    # The first axis is non-uniform and the second is descending.
    axes = np.linspace(-6, 6, 13) ** 3 / 36, np.arange(3.0, -4, -1)
    spectrum = np.exp(-np.add.outer((axes[0] - x * 0.6) ** 2, (axes[1] - y) ** 2) / 8)
    assert_allclose(spectrum_peaks(spectrum.ravel(), axes)[0], [[x * 0.6, y]], atol=1e-6)


def test_spectrum_peaks_handles_sparse_spectra_plateaus_and_periodic_grid():
    spectra = [[1, 0, 0, 5, 5, 0, 0, 3], [0] * 8]
    grid = np.arange(8) * 45
    locations, powers = spectrum_peaks(spectra, grid, 3, period=360)
    assert_allclose(locations, [[157.5, 326.25, np.nan], [np.nan] * 3])
    assert_array_equal(powers, [[10, 4, 0], [0, 0, 0]])
    assert_allclose(spectrum_peaks(spectra[0], grid)[0], [157.5, 315, 0])
    assert len(spectrum_peaks([1, 0, 0.02, 0, 0.005], range(5))[0]) == 2


@given(
    st.integers(1, 60),
    st.integers(1, 12),
    st.integers(0, 11),
    st.sampled_from([(), (1,), (3,)]),
)
def test_windows_to_record_inverts_record_to_windows(
    n_times, window_length, overlap, channel_shape
):
    record = (
        np.random.default_rng(0)
        .normal(size=(n_times + 2, *channel_shape))
        .astype("float32")
    )
    step = max(1, window_length - overlap)
    windows = record_to_windows(record, window_length, step)
    sample_count = min(window_length, len(record))
    assert_array_equal(
        windows[0, :sample_count], record.reshape(len(record), -1)[:sample_count, 0]
    )
    reconstructed = windows_to_record(windows, record.shape, step)
    assert reconstructed.dtype == "float32"
    assert_allclose(reconstructed, record, atol=1e-5)


def test_windows_to_record_crossfades_overlapping_windows():
    record = windows_to_record([[0] * 16, [1] * 16], 24, step=8)
    assert_allclose(record[[7, 16]], [0, 1])
    assert np.abs(np.diff(record)).max() < 0.2


def test_recover_record_accepts_channels_as_snapshots():
    record = np.tile(dct_dictionary(32)[5], 3)[:, None] * [1, -2]
    sensor = CompressiveSensor(n_measurements=10, random_state=0).fit(np.ones((1, 32)))
    X = sense_record(sensor, record).reshape(3, 2, 10)
    X[1, 0, 3] = np.nan
    solver = OMPRecovery(sensor.components_, dct_dictionary(32)).fit(X)
    assert_allclose(recover_record(solver, X, record.shape), record, atol=1e-9)


@pytest.mark.parametrize(
    ("make_invalid_call", "message"),
    [
        (lambda: dft_dictionary(8, 0), "oversampling"),
        (lambda: steering_dictionary(np.ones((2, 16)), [0]), "positions must have one row"),
        (lambda: spectrum_peaks([1, 2], [0, 1, 2]), "one column for each"),
        (lambda: spectrum_peaks([-3, -9], [0, 1]), "dB"),
        (lambda: spectrum_peaks([1j, 2], [0, 1]), "Pass powers"),
        (lambda: spectrum_peaks([1, 2], [0, 360], period=360), "period"),
        (lambda: record_to_windows(np.ones((2, 100)), 8), "Pass its transpose"),
        (lambda: record_to_windows(np.ones(100), 8, 9), "step"),
        (lambda: windows_to_record(np.ones((3, 8)), 100), "13 windows"),
    ],
)
def test_invalid_argument_raises_descriptive_error(make_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        make_invalid_call()


def test_vamp_selects_dft_dictionary_for_channels_but_not_random_walks():
    rng = np.random.default_rng(0)
    y = make_channels(210, 24, max_clusters=1, random_state=0)
    A = rng.normal(size=(10, 24, 2)) @ [1, 1j]
    X = y @ A.T + rng.normal(0, 0.1, (210, 10))
    solver = VAMPRecovery(A, random_state=0).fit(X[10:], y[10:])
    assert_allclose(solver.with_dictionary_.dictionary_, dft_dictionary(24, 2))
    assert solver.dictionary_ is None
    assert_array_equal(solver.transform(X[:10]), solver.predict(X[:10]))
    assert solver.predict_proba(X[:2]).shape == (2, 24)
    assert solver.score(np.where(np.eye(10) > 0, np.nan, X[:10]), y[:10]) > 0.97
    assert_allclose(
        solver.predict(y[:2] @ A[::-1].T, sensing_matrix=A[::-1]), y[:2], atol=0.5
    )
    walks = rng.normal(size=(200, 24)).cumsum(axis=1)
    walk_solver = VAMPRecovery(A.real, random_state=0).fit(walks @ A.real.T, walks)
    assert walk_solver.with_dictionary_ is None
