import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import bernoulli, multivariate_normal

from skcsen import OMPRecovery, TreeBCSRecovery, wavelet_dictionary
from skcsen.datasets import make_tree_sparse
from skcsen.metrics import reconstruction_snr, support_f1_score


@pytest.mark.parametrize("wavelet", ["haar", "sym8"])
@pytest.mark.parametrize("shape", [(64,), (8, 8), (4, 16), (16, 8)])
def test_grid_shape_is_inferred_from_dictionary(wavelet, shape):
    D = wavelet_dictionary(shape, wavelet)
    assert TreeBCSRecovery(dictionary=D).fit(D[:1]).grid_shape_ == shape


@pytest.mark.parametrize("wavelet", ["haar", "sym8"])
@pytest.mark.parametrize(
    ("shape", "level", "grid", "n_coarse"),
    [
        (100, None, (112,), 7),
        (250, None, (256,), 16),
        (256, 3, (256,), 32),
        (100, 7, (128,), 1),
        ((18, 22), None, (20, 24), 30),
        ((7, 9), None, (8, 16), 2),
    ],
)
def test_padded_grid_shape_and_depth_are_inferred_from_dictionary(
    wavelet, shape, level, grid, n_coarse
):
    D = wavelet_dictionary(shape, wavelet, level)
    solver = TreeBCSRecovery(dictionary=D).fit(D[:1])
    assert (solver.grid_shape_, np.sum(solver.levels_ == 0)) == (grid, n_coarse)


@pytest.mark.parametrize("shape", [150, (14, 18)])
def test_step_signals_are_recovered_for_non_dyadic_shapes(shape):
    y = 1.0 + (np.indices(np.atleast_1d(shape))[-1].reshape(1, -1) > [[5], [8], [10]])
    A = np.random.default_rng(0).normal(size=(y.shape[1] // 3, y.shape[1]))
    solver = TreeBCSRecovery(A, wavelet_dictionary(shape, "haar"), random_state=0)
    assert reconstruction_snr(y, solver.fit(y @ A.T).predict(y @ A.T)) > 30


@pytest.mark.parametrize("level", [None, 2])
@pytest.mark.parametrize("shape", [(16,), (8, 8), (8, 16)])
def test_haar_child_support_is_nested_in_parent_support(shape, level):
    D = wavelet_dictionary(shape, "haar", level)
    solver = TreeBCSRecovery(dictionary=D, level=level).fit(D[:1])
    children = np.flatnonzero(solver.parents_ >= 0)
    child_supports = D[children] != 0
    parent_supports = D[solver.parents_[children]] != 0
    assert (child_supports <= parent_supports).all()
    assert_array_equal(
        parent_supports.sum(axis=1), 2 ** len(shape) * child_supports.sum(axis=1)
    )
    bands = pywt.wavedecn(np.zeros(shape), "haar", level=level)
    sizes = [bands[0].size] + [sum(b.size for b in band.values()) for band in bands[1:]]
    assert_array_equal(np.bincount(solver.levels_), sizes)


def test_tree_prior_outperforms_permuted_tree_and_omp():
    y = make_tree_sparse(40, 128, n_nonzero_coefs=16, random_state=0)
    rng = np.random.default_rng(0)
    A = rng.normal(size=(44, 128))
    permutation = rng.permutation(128)
    X = y @ A.T + rng.normal(0, 0.1, (40, 44))
    solver = TreeBCSRecovery(A, random_state=0).fit(X)
    permuted_estimates = (
        TreeBCSRecovery(A[:, permutation], random_state=0).fit(X).predict(X)
    )
    tree_snr = reconstruction_snr(y, solver.predict(X))
    assert tree_snr > reconstruction_snr(y[:, permutation], permuted_estimates) + 6
    assert tree_snr > reconstruction_snr(y, OMPRecovery(A).fit(X).predict(X)) + 6
    assert support_f1_score(y, solver.predict_support(X)) > 0.8
    assert_array_equal(solver.predict_proba(X) > 0.5, solver.predict_support(X))


def compute_pseudo_counts(levels):
    """Return He and Carin's Beta priors (inactive, active) by level and parent state."""
    n = len(levels)
    counts = []
    for level, size in enumerate(np.bincount(levels)):
        probabilities = [[1 - 1e-6] * 2, [0.9] * 2, [1 / (n + 1), 0.5]][min(level, 2)]
        counts.append([[size * (1 - p), size * p] for p in probabilities])
    return np.array(counts)


def run_reference_sampler(x, A, parents, levels, n_sweeps, rng):
    """Return the posterior mean by Gibbs sampling, with explicit joint densities."""
    m, n = A.shape
    counts = compute_pseudo_counts(levels)
    probabilities = counts[:, :, 1] / counts.sum(axis=2)
    code = np.zeros(n)
    active = np.zeros(n, int)
    noise_variance = x @ x / m / 10
    slab_variances = np.full(len(counts), 10 * x @ x / np.sum(A**2))
    mean = np.zeros(n)

    def get_parent_states():
        return np.where(parents < 0, 1, active[parents])

    for _ in range(n_sweeps):
        for i, atom in enumerate(A.T):
            code[i] = 0
            log_densities = []
            slab_variance = slab_variances[levels[i]]
            for state in (0, 1):
                active[i] = state
                atom_covariance = state * slab_variance * np.outer(atom, atom)
                covariance = noise_variance * np.eye(m) + atom_covariance
                log_prior = bernoulli.logpmf(
                    active, probabilities[levels, get_parent_states()]
                ).sum()
                log_likelihood = multivariate_normal(A @ code, covariance).logpdf(x)
                log_densities.append(log_prior + log_likelihood)
            gain = slab_variance * np.linalg.solve(covariance, atom)
            conditional_mean = gain @ (x - A @ code)
            variance = slab_variance * (1 - gain @ atom)
            active[i] = rng.random() < softmax(log_densities)[1]
            code[i] = active[i] * rng.normal(conditional_mean, np.sqrt(variance))
            mean[i] += softmax(log_densities)[1] * conditional_mean / n_sweeps
        for level in range(len(counts)):
            values = code[(levels == level) & (active == 1)]
            if len(values):
                rate = 1e-6 + values @ values / 2
                slab_variances[level] = rate / rng.gamma(1e-6 + len(values) / 2)
            for state in (0, 1):
                is_selected = (levels == level) & (get_parent_states() == state)
                observed_counts = np.bincount(active[is_selected], minlength=2)
                inactive_count, active_count = counts[level, state] + observed_counts
                probability = rng.beta(active_count, inactive_count)
                probabilities[level, state] = np.clip(probability, 1e-12, 1 - 1e-12)
        residual_energy = np.sum((x - A @ code) ** 2)
        noise_variance = (1e-6 + residual_energy / 2) / rng.gamma(1e-6 + m / 2)
    return mean


def test_gibbs_sampler_matches_reference_implementation():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(6, 8))
    x = rng.normal(size=6)
    A = A / np.sqrt(np.sum(A**2) / 8)
    x = x / np.sqrt(np.mean(x**2))
    solver = TreeBCSRecovery(A, n_burn_in=0, n_draws=6, random_state=0).fit([x])
    sampler_rng = np.random.default_rng(solver.seed_)
    expected = run_reference_sampler(
        x, A, solver.parents_, solver.levels_, n_sweeps=6, rng=sampler_rng
    )
    assert_allclose(solver.predict([x])[0], expected, atol=1e-6)
