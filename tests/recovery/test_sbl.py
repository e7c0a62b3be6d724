import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import betaln, softmax
from synthetic import (
    add_noise,
    compute_failure_rate,
    compute_median_snr,
    make_gaussian_matrix,
    make_random_walks,
    make_sparse_rows,
)

from skcsen import OMPRecovery, SBLRecovery
from skcsen._kernels import powers
from skcsen._solvers import sbl
from skcsen._solvers.basis import SingularBasis
from skcsen._solvers.gaussian import ScaledGaussian
from skcsen.operators._sensing import MeasurementModel


def sample_normal(rng, is_complex, *shape):
    return rng.normal(size=(*shape, 1 + is_complex)) @ [1, 1j][: 1 + is_complex]


@given(st.integers(0, 1000), st.booleans())
def test_active_set_updates_match_explicit_covariance(seed, is_complex):
    rng = np.random.default_rng(seed)
    atoms = sample_normal(rng, is_complex, 12, 7)
    x = sample_normal(rng, is_complex, 7)
    model = powers.ActiveSetModel.allocate_arrays(12, 12, 7, x.dtype)
    model.powers[:] = rng.uniform(0.1, 3, 12)
    model.precisions[:] = rng.uniform(1, 30, 7)
    powers.clear_active_set(model, x, atoms, np.abs(atoms) ** 2)
    for j in rng.integers(12, size=15):
        if model.slots[j] >= 0:
            powers.remove_atom(model, j)
        else:
            powers.add_atom(model, j, atoms)

    def compute_covariance(active):
        signal_covariance = (atoms.T * active * model.powers) @ atoms.conj()
        return signal_covariance + np.diag(1 / model.precisions)

    for j in range(12):
        is_other_active = (model.slots >= 0) & (np.arange(12) != j)
        weighted_atom = np.linalg.solve(compute_covariance(is_other_active), atoms[j])
        expected = weighted_atom.conj() @ x, (weighted_atom.conj() @ atoms[j]).real
        assert_allclose(powers.compute_leave_one_out_factors(model, j), expected, rtol=1e-7)
    C = compute_covariance(model.slots >= 0)
    expected = np.linalg.slogdet(C)[1] + (x.conj() @ np.linalg.solve(C, x)).real
    assert powers.compute_deviance(model, x, atoms) == pytest.approx(expected)


@pytest.mark.parametrize("is_complex", [False, True])
def test_maximize_evidence_converges_to_local_maximum(is_complex):
    rng = np.random.default_rng(0)
    atoms = sample_normal(rng, is_complex, 20, 8)
    X = 3 * sample_normal(rng, is_complex, 1, 8)
    atom_powers = np.ones((1, 20))
    for _ in range(300):
        inverse = np.linalg.inv((atoms.T * atom_powers) @ atoms.conj() + np.eye(8))
        powers.maximize_evidence(
            X, atoms, inverse.conj()[None].copy(), atom_powers, X[0].copy()
        )
    weighted_atoms = atoms.conj() @ inverse
    gradients = (
        np.abs(weighted_atoms @ X[0]) ** 2 - (weighted_atoms * atoms).sum(axis=1).real
    )
    assert 0 < np.count_nonzero(atom_powers) < 20
    assert gradients.max() < 1e-6
    assert_allclose(gradients[atom_powers[0] > 0], 0, atol=1e-6)


def test_predict_proba_matches_support_enumeration(monkeypatch):
    """Enumerate supports at a known `noise_variance`, sampling powers from the prior."""
    monkeypatch.setattr(sbl, "MAX_SWEEPS", 4000)
    monkeypatch.setattr(sbl, "HIGH_CONTRAST_SWEEPS", 4000)
    rng = np.random.default_rng(0)
    A = make_gaussian_matrix(7, 8, seed=3)
    A[:, 1] = A[:, 0] + 0.1 * A[:, 1]
    x = add_noise(A @ [2, 0, 0, 0, 1, 0, 0, 0], 0.1)
    variance = 0.01
    probabilities = SBLRecovery(A, noise_variance=variance).fit([x]).predict_proba([x])[0]

    prior_beta = 4 * 8 / 7
    power_scale = (x @ x) / np.sum(A**2)
    scales = power_scale * rng.exponential(1 / (1 / 8 + 1 / (1 + prior_beta)), (3000, 1))
    sampled_powers = scales / rng.gamma(2, size=(3000, 8))
    masks = np.array([m for m in itertools.product([0, 1], repeat=8) if sum(m) <= 5])
    log_likelihoods = []
    for mask in masks:
        C = (A * (sampled_powers * mask)[:, None]) @ A.T + variance * np.eye(7)
        deviances = np.linalg.slogdet(C)[1] + np.linalg.solve(C, x) @ x
        log_likelihoods.append(np.log(np.exp(-deviances / 2).mean() + 1e-300))
    k = masks.sum(axis=1)
    expected = softmax(log_likelihoods + betaln(k + 1, 8 - k + prior_beta)) @ masks
    assert 0.05 < expected[1] < 0.95
    assert_allclose(probabilities, expected, atol=0.06)


@pytest.mark.parametrize("shrinkage", [0.05, 1.0])
def test_scaled_gaussian_posterior_matches_ridge_regression(shrinkage):
    rng = np.random.default_rng(0)
    A = sample_normal(rng, True, 6, 9)
    factor = sample_normal(rng, True, 3, 9)
    X = sample_normal(rng, True, 4, 6)
    basis = SingularBasis(MeasurementModel.from_operators(A, None))
    model = ScaledGaussian(basis, factor, shrinkage)
    rows = basis.transform(X)
    hyperparameters = model.fit(rows, 0.5, 3)
    means, variances = model.compute_posterior(rows, hyperparameters)
    K = factor.conj().T @ factor
    atoms = basis.atoms
    measurement_power = np.trace(atoms.conj().T @ K @ atoms)
    K = (1 - shrinkage) * K * 6 / measurement_power + shrinkage * np.eye(9)
    for i, (x, (_, scale, noise)) in enumerate(
        zip(rows.values, np.transpose(hyperparameters), strict=True)
    ):
        cross_covariance = scale * atoms.conj().T @ K
        gain = np.linalg.solve(
            cross_covariance @ atoms + noise * np.eye(6), cross_covariance
        )
        assert_allclose(means[i], x @ gain)
        assert_allclose(
            variances[i],
            np.diag(scale * K - cross_covariance.conj().T @ gain).real,
            rtol=1e-6,
        )


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("is_noise_known", [False, True])
def test_sbl_outperforms_omp_under_noise(is_complex, is_noise_known):
    rng = np.random.default_rng(0)
    A = sample_normal(rng, is_complex, 20 - 6 * is_complex, 64)
    y = (make_sparse_rows(60) != 0) * sample_normal(rng, is_complex, 60, 64)
    X = y @ A.T + 0.05 * sample_normal(rng, is_complex, 60, len(A))
    variance = 0.05**2 * (1 + is_complex) if is_noise_known else None
    sbl_estimates = SBLRecovery(A, noise_variance=variance).fit(X).predict(X)
    omp_estimates = OMPRecovery(A, noise_variance=variance).fit(X).predict(X)
    assert (
        compute_failure_rate(y, sbl_estimates)
        < compute_failure_rate(y, omp_estimates) - 0.08
    )
    assert compute_median_snr(y, sbl_estimates) > 30


def test_sbl_resolves_closely_spaced_spikes_under_blur():
    A = np.exp(-0.5 * ((np.arange(0, 64, 2)[:, None] - np.arange(64)) / 2) ** 2)
    y = np.zeros((20, 64))
    for row, start in zip(y, range(10, 50, 2), strict=True):
        row[[start, start + 2, start + 5]] = 1, 0.7, -1.2
    X = y @ A.T
    assert compute_failure_rate(y, SBLRecovery(A).fit(X).predict(X)) <= 0.05
    omp_estimates = OMPRecovery(A, n_nonzero_coefs=3).fit(X).predict(X)
    assert compute_failure_rate(y, omp_estimates) > 0.3


def test_sbl_outperforms_pseudoinverse_on_dense_signals():
    A = make_gaussian_matrix(32)
    y = make_random_walks(40)
    X = y @ A.T
    sbl_snr = compute_median_snr(y, SBLRecovery(A).fit(X).predict(X))
    assert sbl_snr > compute_median_snr(y, X @ np.linalg.pinv(A).T) + 10
