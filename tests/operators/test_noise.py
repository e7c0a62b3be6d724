import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skcsen.operators._noise import (
    estimate_lattice_step,
    estimate_offset,
    estimate_whitener,
)


@given(st.integers(0, 1000), st.integers(4, 300), st.integers(1, 60))
def test_white_noise_has_no_offset_whitener_or_lattice_step(seed, n_rows, n_measurements):
    rows = np.random.default_rng(seed).normal(size=(n_rows, n_measurements))
    assert estimate_offset(rows) is None
    assert estimate_whitener(rows) is None
    assert estimate_lattice_step(rows) == 0


@pytest.mark.parametrize("complex_basis", [[1], [1, 1j]])
def test_estimated_whitener_whitens_true_covariance(complex_basis):
    rng = np.random.default_rng(0)
    mixing = np.vstack(
        [
            np.diag(np.geomspace(1, 30, 16)),
            50 * rng.normal(size=(2, 16, len(complex_basis))) @ complex_basis,
        ]
    )
    rows = rng.normal(size=(2000, 18, len(complex_basis))) @ complex_basis @ mixing
    singular_values = np.linalg.svd(mixing @ estimate_whitener(rows), compute_uv=False)
    assert singular_values.max() < 2 * singular_values.min()


def test_estimate_offset_detects_offset_in_single_measurement():
    offset = 3.0 * (np.arange(200) == 7)
    rows = np.random.default_rng(0).normal(size=(100, 200)) + offset
    assert_allclose(estimate_offset(rows), offset, atol=0.3)


def test_estimate_lattice_step_recovers_quantisation_step():
    rows = np.random.default_rng(0).normal(size=(50, 20))
    assert estimate_lattice_step(np.round(rows / 0.07) * 0.07 + 0.3) == pytest.approx(0.07)
