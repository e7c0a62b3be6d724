import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from skcsen import KSVD, CompressiveSensor, OMPRecovery
from skcsen._kernels.ksvd import update_atoms
from skcsen.datasets import make_sparse_signals


def make_dictionary_and_signals():
    atoms = np.random.default_rng(0).normal(size=(50, 20))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    return atoms, make_sparse_signals(1500, 50, n_nonzero_coefs=3, random_state=0) @ atoms


@given(st.integers(0, 2**32 - 1))
def test_update_atoms_matches_reference_power_iteration(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(12, 5))
    atoms = np.linalg.qr(rng.normal(size=(5, 4)))[0].T.copy()
    codes = rng.normal(size=(12, 4)) * (rng.random((12, 4)) < 0.5)
    csc_codes = sparse.csc_array(codes)
    residuals = X - codes @ atoms
    updated_atoms = atoms.copy()
    update_atoms(
        updated_atoms, csc_codes.indptr, csc_codes.indices, csc_codes.data, residuals
    )
    for j in np.flatnonzero(codes.any(axis=0)):
        active_rows = codes[:, j] != 0
        target = (X - codes @ atoms + np.outer(codes[:, j], atoms[j]))[active_rows]
        atoms[j] = (
            codes[active_rows, j] @ target / np.linalg.norm(codes[active_rows, j] @ target)
        )
        codes[active_rows, j] = target @ atoms[j]
    assert_allclose(updated_atoms, atoms, atol=1e-10)
    assert_allclose(residuals, X - codes @ atoms, atol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float64", 1), ("float32", 1e-12), ("float32", 1e12)]
)
def test_ksvd_recovers_ground_truth_dictionary(dtype, scale):
    atoms, signals = make_dictionary_and_signals()
    signals = (scale * signals).astype(dtype)
    ksvd = KSVD(50, n_nonzero_coefs=3, random_state=0).fit(signals)
    assert np.mean(np.abs(atoms @ ksvd.components_.T).max(axis=1) > 0.99) >= 0.85
    residuals = (signals - ksvd.inverse_transform(ksvd.transform(signals))) / scale
    error = np.linalg.norm(residuals) / np.linalg.norm(signals / scale)
    assert error == pytest.approx(ksvd.error_.min(), rel=0.15)


@pytest.mark.parametrize("rows", [np.zeros((5, 6)), np.tile(np.eye(6)[:2], (20, 1))])
def test_ksvd_atoms_are_distinct_and_unit_norm_on_degenerate_data(rows):
    ksvd = KSVD(60, n_nonzero_coefs=2, random_state=0).fit(rows)
    assert_allclose(np.linalg.norm(ksvd.components_, axis=1), 1)
    assert len(np.unique(ksvd.components_.round(6), axis=0)) == 60
    assert_allclose(ksvd.inverse_transform(ksvd.transform(rows)), rows, atol=1e-10)


def test_omp_accepts_ksvd_as_dictionary():
    _, y = make_dictionary_and_signals()
    sensor = CompressiveSensor(measurement_rate=0.8, random_state=0).fit(y)
    X = sensor.transform(y)
    ksvd = KSVD(50, n_nonzero_coefs=3, random_state=0)
    solver = OMPRecovery(sensor.components_, ksvd, n_nonzero_coefs=3)
    assert solver.fit(X, y).score(X, y) > 0.85


def test_n_nonzero_coefs_above_atom_count_raises():
    with pytest.raises(ValueError, match="n_nonzero_coefs"):
        KSVD(3, n_nonzero_coefs=5).fit(np.eye(8))
