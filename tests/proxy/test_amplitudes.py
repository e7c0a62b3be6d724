import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skcsen.proxy._amplitudes import fill_amplitudes


@given(st.integers(0, 2**32 - 1))
def test_fill_amplitudes_matches_least_squares(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(12, 20)) + 1j * rng.normal(size=(12, 20))
    X = rng.normal(size=(3, 12))
    masks = np.zeros((3, 20), bool)
    masks[0, [1, 5, 7]] = True
    masks[1, 2] = True
    for x, mask, signal in zip(X, masks, fill_amplitudes(X, masks, A), strict=True):
        assert not signal[~mask].any()
        assert_allclose(signal[mask], np.linalg.pinv(A[:, mask]) @ x, atol=1e-8)
