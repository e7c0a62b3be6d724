import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from synthetic import compute_snr_gain_bound

from skcsen import (
    KSVD,
    BoltzmannSupportPrior,
    CSENSupportEstimator,
    DBNSupportPrior,
    IndependentSupportPrior,
    MapOMPRecovery,
    OMPRecovery,
    Pipeline,
    ProxyTransformer,
    RBMSupportPrior,
    dct_dictionary,
)
from skcsen.datasets import make_block_sparse
from skcsen.metrics import reconstruction_snr

N_ATOMS = 10
N_MEASUREMENTS = 7
NOISE_VARIANCE = 0.05


def make_prior(kind, rng):
    W = rng.normal(size=(4, N_ATOMS))
    U = rng.normal(size=(3, 4))
    J = np.triu(rng.normal(size=(N_ATOMS, N_ATOMS)), 1)
    b = rng.normal(-1, size=N_ATOMS)
    c = rng.normal(size=4)
    d = rng.normal(size=3)
    if kind == "independent":
        return IndependentSupportPrior.from_parameters(rng.uniform(0.05, 0.5, N_ATOMS))
    if kind == "boltzmann":
        return BoltzmannSupportPrior.from_parameters(J + J.T, b, random_state=0)
    if kind == "rbm":
        return RBMSupportPrior.from_parameters(W, b, c, random_state=0)
    return DBNSupportPrior.from_parameters(
        [W, U], [b, c, d], estimate="top_down", random_state=0
    )


def compute_log_posterior(x, A, mask, variances, noise_covariance, prior):
    """Return the log posterior of the support `mask`, from the full covariance of `x`."""
    covariance = (A * (variances * mask)) @ A.conj().T + noise_covariance
    squared_distance = (x.conj() @ np.linalg.solve(covariance, x)).real
    deviance = squared_distance + np.linalg.slogdet(covariance)[1]
    return prior.score([1.0 * mask]) - deviance * (1 if np.iscomplexobj(A) else 0.5)


def compute_posterior_mean(x, A, mask, variances, noise_covariance):
    cross_covariance = A * (variances * mask)
    return cross_covariance.conj().T @ np.linalg.solve(
        cross_covariance @ A.conj().T + noise_covariance, x
    )


def iterate_reference_supports(x, A, variances, noise_covariance, prior):
    """Yield the support after each greedy step that increases the log posterior."""
    mask = np.zeros(A.shape[1], bool)
    while mask.sum() < len(A):
        candidates = [mask] + [mask | row for row in np.eye(len(mask), dtype=bool)[~mask]]
        best_index = np.argmax(
            [
                compute_log_posterior(x, A, candidate, variances, noise_covariance, prior)
                for candidate in candidates
            ]
        )
        if not best_index:
            return
        mask = candidates[best_index]
        yield mask


@pytest.mark.parametrize("kind", ["independent", "boltzmann", "rbm", "dbn"])
@pytest.mark.parametrize("imaginary_unit", [0, 1j], ids=["real", "complex"])
def test_paper_variant_matches_reference_greedy_search_at_each_step(kind, imaginary_unit):
    rng = np.random.default_rng(1)
    prior = make_prior(kind, rng)
    variances = rng.uniform(0.5, 3, N_ATOMS)
    A = (
        rng.normal(size=(N_MEASUREMENTS, N_ATOMS))
        + imaginary_unit * rng.normal(size=(N_MEASUREMENTS, N_ATOMS))
    ) * rng.uniform(0.2, 2, N_ATOMS)
    X = (rng.normal(size=(3, N_ATOMS)) * (rng.random((3, N_ATOMS)) < 0.4)) @ A.T
    X += np.sqrt(NOISE_VARIANCE) * rng.normal(size=X.shape)
    solver = MapOMPRecovery(
        A,
        prior=FrozenEstimator(prior),
        variant="paper",
        noise_variance=NOISE_VARIANCE,
        coef_variance=variances,
    )
    noise_covariance = NOISE_VARIANCE * np.eye(N_MEASUREMENTS)
    n_steps = 0
    for x, final_code in zip(X, solver.fit_transform(X), strict=True):
        expected = np.zeros(N_ATOMS)
        for k, mask in enumerate(
            iterate_reference_supports(x, A, variances, noise_covariance, prior), start=1
        ):
            expected = compute_posterior_mean(x, A, mask, variances, noise_covariance)
            n_steps += 1
            code = solver.set_params(n_nonzero_coefs=k).fit_transform([x])[0]
            assert_allclose(code, expected, atol=1e-9)
        assert_allclose(final_code, expected, atol=1e-9)
    assert n_steps > 5


RBM_PRIOR = make_prior("rbm", np.random.default_rng(0))


@given(st.integers(0, 2**32 - 1))
def test_single_atom_support_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(N_MEASUREMENTS, N_ATOMS))
    x = rng.normal(size=N_MEASUREMENTS)
    noise_covariance = 0.5 * np.eye(N_MEASUREMENTS)
    masks = np.vstack([np.zeros(N_ATOMS), np.eye(N_ATOMS)]) != 0
    best_mask = masks[
        np.argmax(
            [
                compute_log_posterior(x, A, mask, 2, noise_covariance, RBM_PRIOR)
                for mask in masks
            ]
        )
    ]
    solver = MapOMPRecovery(
        A,
        prior=FrozenEstimator(RBM_PRIOR),
        variant="paper",
        n_nonzero_coefs=1,
        noise_variance=0.5,
        coef_variance=2,
    )
    assert_array_equal(solver.fit([x]).predict_support([x])[0], best_mask)


def test_paper_variant_fit_matches_reference_estimators():
    rng = np.random.default_rng(0)
    D = dct_dictionary(N_ATOMS)
    A = rng.normal(size=(N_MEASUREMENTS, N_ATOMS))
    dense_codes = rng.normal(size=(300, N_ATOMS)) * np.linspace(2, 1, N_ATOMS)
    y = dense_codes @ D
    solver = MapOMPRecovery(
        A,
        D,
        prior=IndependentSupportPrior(),
        variant="paper",
        n_nonzero_coefs=3,
        noise_variance=NOISE_VARIANCE,
    ).fit(y @ A.T, y)
    codes = dense_codes * (np.abs(dense_codes) >= np.sort(np.abs(dense_codes))[:, [-3]])
    variances = (codes**2).sum(axis=0) / (codes != 0).sum(axis=0)
    errors = np.mean((y - codes @ D) ** 2, axis=0)
    assert_allclose(solver.coef_variances_, variances)
    assert_allclose(solver.error_variances_, errors)
    assert_allclose(solver.prior_.marginals_, (codes != 0).mean(axis=0), atol=0.005)
    noise_covariance = (A * errors) @ A.T + NOISE_VARIANCE * np.eye(N_MEASUREMENTS)
    prior = solver.prior_
    for x in y[:5] @ A.T:
        supports = list(
            iterate_reference_supports(x, A @ D.T, variances, noise_covariance, prior)
        )[:3]
        expected = compute_posterior_mean(
            x, A @ D.T, supports[-1] if supports else 0, variances, noise_covariance
        )
        assert_allclose(solver.predict([x])[0], expected @ D, atol=1e-8)


@pytest.fixture(scope="module")
def evaluate_solver():
    """A function that returns a solver's SNR on undersampled block-sparse signals.

    20 measurements are too few to recover 10 nonzeros without a structured prior.
    """
    y = make_block_sparse(1700, 64, n_blocks=1, block_length=10, random_state=0)
    A = np.random.default_rng(0).normal(size=(20, 64))
    X = y @ A.T + np.random.default_rng(1).normal(0, 0.03, (1700, 20))

    def fit_and_compute_snr(solver):
        estimates = (
            solver.set_params(sensing_matrix=A).fit(X[200:], y[200:]).predict(X[:200])
        )
        return reconstruction_snr(y[:200], estimates)

    return fit_and_compute_snr


@pytest.mark.parametrize(
    "prior",
    [
        BoltzmannSupportPrior(random_state=0),
        RBMSupportPrior(max_iter=40, random_state=0),
        DBNSupportPrior(max_iter=40, random_state=0),
        Pipeline(
            [
                ProxyTransformer(random_state=0),
                CSENSupportEstimator(max_iter=3, random_state=0),
            ]
        ),
    ],
    ids=["boltzmann", "rbm", "dbn", "csen"],
)
def test_structured_prior_outperforms_default_prior(evaluate_solver, prior):
    assert (
        evaluate_solver(MapOMPRecovery(prior=prior))
        > evaluate_solver(MapOMPRecovery()) + 10
    )


def test_default_variant_outperforms_paper_variant(evaluate_solver):
    prior = RBMSupportPrior(max_iter=40, random_state=0)
    default_snr = evaluate_solver(MapOMPRecovery(prior=prior))
    paper_snr = evaluate_solver(MapOMPRecovery(prior=prior, variant="paper"))
    assert default_snr > paper_snr + 3


@pytest.mark.parametrize("variant", ["guided", "paper"])
def test_positive_constraint_gives_nonnegative_codes(blocks, variant):
    A, X, y = blocks
    solver = MapOMPRecovery(A, variant=variant, positive=True, noise_variance=1e-4)
    codes = solver.fit(np.abs(y) @ A.T, np.abs(y)).transform(X[:40])
    assert codes.min() == 0 < codes.max()


@pytest.mark.parametrize(
    "dictionary", [dct_dictionary(32), KSVD(48, max_iter=5, random_state=0)]
)
def test_predict_outperforms_omp_and_code_synthesis_on_compressible_signals(dictionary):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(700, 32)).cumsum(axis=1)
    A = rng.normal(size=(12, 32))
    solver = MapOMPRecovery(A, dictionary).fit(y[:600] @ A.T, y[:600])
    y = rng.normal(size=(2000, 32)).cumsum(axis=1)
    X = y @ A.T
    D = solver.dictionary_
    signals = solver.predict(X)
    for baseline in (OMPRecovery(A, D).fit(X).predict(X), solver.transform(X) @ D):
        assert compute_snr_gain_bound(y, signals, baseline=baseline) > 1


def test_positive_constraint_gives_real_codes_for_compressible_complex_signals():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(12, 20, 2)) @ [1, 1j]
    D = rng.normal(size=(20, 20, 2)) @ [1, 1j]
    errors = rng.normal(size=(300, 20, 2)) @ [1, 1j]
    y = (rng.random((300, 20)) < 0.1) * rng.uniform(1, 2, (300, 20)) @ D + 0.1 * errors
    solver = MapOMPRecovery(A, D, positive=True).fit(y @ A.T, y)
    codes = solver.transform(y @ A.T)
    assert codes.dtype == float
    assert codes.min() == 0
    prediction_snr = reconstruction_snr(y, solver.predict(y @ A.T))
    assert prediction_snr > reconstruction_snr(y, codes @ D) + 1
    assert solver.score(y @ A.T, y) > 0.99
