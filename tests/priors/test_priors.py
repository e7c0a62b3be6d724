import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, logit, logsumexp
from sklearn.model_selection import GridSearchCV

from skcsen import (
    BoltzmannSupportPrior,
    DBNSupportPrior,
    IndependentSupportPrior,
    LassoRecovery,
    Pipeline,
    RBMSupportPrior,
)
from skcsen.datasets import fetch_mnist, make_block_sparse, make_sparse_signals
from skcsen.priors._binary import aggregate_masks

PRIORS = [IndependentSupportPrior, BoltzmannSupportPrior, RBMSupportPrior, DBNSupportPrior]
parametrize_priors = pytest.mark.parametrize("Prior", PRIORS)


def enumerate_states(n):
    return np.array(list(itertools.product([0.0, 1.0], repeat=n)))


def compute_conditional_table(lower_states, log_odds):
    """Return p(lower state | upper state), given the `log_odds` of each upper state."""
    p = expit(log_odds)[None]
    return np.where(lower_states[:, None] == 1, p, 1 - p).prod(axis=2)


def compute_rbm_marginal(W, b, c):
    v = enumerate_states(len(b))
    h = enumerate_states(len(c))
    joint = np.exp(v @ W.T @ h.T + (v @ b)[:, None] + h @ c)
    return joint.sum(axis=1) / joint.sum()


def make_enumerable_prior(kind):
    """Return a prior on 5 atoms, and the exact probability of each of the 32 masks."""
    rng = np.random.default_rng(0)
    masks = enumerate_states(5)
    b, c, d, e = (rng.normal(size=n) for n in (5, 3, 4, 2))
    W1, W2, W3 = (rng.normal(size=shape) for shape in [(3, 5), (4, 3), (2, 4)])
    if kind == "independent":
        prior = IndependentSupportPrior.from_parameters(expit(b), random_state=0)
        return prior, compute_conditional_table(masks, b[None])[:, 0]
    if kind == "boltzmann":
        J = np.triu(rng.normal(size=(5, 5)), 1)
        weights = np.exp([mask @ b + mask @ J @ mask for mask in masks])
        prior = BoltzmannSupportPrior.from_parameters(J + J.T, b, random_state=0)
        return prior, weights / weights.sum()
    if kind == "rbm":
        prior = RBMSupportPrior.from_parameters(W1, b, c, random_state=0)
        return prior, compute_rbm_marginal(W1, b, c)
    if kind == "dbn1":
        prior = DBNSupportPrior.from_parameters([W1], [b, c], random_state=0)
        return prior, compute_rbm_marginal(W1, b, c)
    visible_table = compute_conditional_table(masks, enumerate_states(3) @ W1 + b)
    if kind == "dbn3":
        hidden_table = compute_conditional_table(
            enumerate_states(3), enumerate_states(4) @ W2 + c
        )
        prior = DBNSupportPrior.from_parameters([W1, W2, W3], [b, c, d, e], random_state=0)
        return prior, visible_table @ hidden_table @ compute_rbm_marginal(W3, d, e)
    options = {"estimate": "top_down", "n_passes": 20_000} if kind == "top-down" else {}
    prior = DBNSupportPrior.from_parameters([W1, W2], [b, c, d], random_state=0, **options)
    return prior, visible_table @ compute_rbm_marginal(W2, c, d)


TOLERANCES = {"independent": 1e-9, "boltzmann": 1e-9, "rbm": 1e-9, "dbn1": 1e-9}
TOLERANCES |= {"dbn2": 0.15, "dbn3": 0.15, "top-down": 0.05}  # Monte Carlo estimates


@pytest.mark.parametrize("kind", TOLERANCES)
def test_score_samples_and_marginals_match_enumeration(kind):
    prior, exact = make_enumerable_prior(kind)
    assert_allclose(
        prior.score_samples(enumerate_states(5)), np.log(exact), atol=TOLERANCES[kind]
    )
    assert_allclose(prior.marginals_, exact @ enumerate_states(5), atol=0.07)


@pytest.mark.parametrize("kind", TOLERANCES)
def test_sample_frequencies_match_enumeration(kind):
    prior, exact = make_enumerable_prior(kind)
    counts = np.bincount(prior.sample(8000) @ 2 ** np.arange(4, -1, -1), minlength=32)
    assert np.abs(counts / 8000 - exact).sum() < 0.08


@pytest.mark.parametrize("Prior", [BoltzmannSupportPrior, RBMSupportPrior])
def test_annealed_probabilities_sum_to_one(Prior):
    y = make_block_sparse(400, 16, n_blocks=1, block_length=4, random_state=0)
    prior = Prior(random_state=0).fit(y)  # 16 atoms exceed the enumeration limit
    assert abs(logsumexp(prior.score_samples(enumerate_states(16)))) < 0.05


@pytest.mark.parametrize(
    "learner",
    [
        BoltzmannSupportPrior(),
        RBMSupportPrior(),
        RBMSupportPrior(method="cd"),
        DBNSupportPrior(max_iter=30),
    ],
    ids=repr,
)
def test_fit_reaches_low_kl_divergence(learner):
    W = np.array([[4.0, 4, 4, 0, 0], [0, 0, -4, 4, 4]])
    exact = compute_rbm_marginal(W, -W.sum(axis=0) / 2, -W.sum(axis=1) / 2)
    masks = enumerate_states(5)[np.random.default_rng(0).choice(32, 4000, p=exact)]

    def compute_kl_divergence(prior):
        scores = (
            prior.set_params(random_state=0).fit(masks).score_samples(enumerate_states(5))
        )
        return exact @ (np.log(exact) - scores + logsumexp(scores))

    assert (
        compute_kl_divergence(learner)
        < 0.03
        < 0.3
        < compute_kl_divergence(IndependentSupportPrior())
    )


def test_pseudo_likelihood_gradient_vanishes_after_fit(monkeypatch):
    monkeypatch.setattr("skcsen.priors._boltzmann.N_STEPS", 0)
    masks = 1.0 * (
        make_block_sparse(300, 12, n_blocks=1, block_length=3, random_state=0) != 0
    )
    prior = BoltzmannSupportPrior(weight_decay=2, max_iter=500).fit(masks)
    residuals = masks - expit(masks @ prior.couplings_ + prior.intercept_)
    centred = masks - prior.marginals_
    gradient = centred.T @ residuals + residuals.T @ centred - 2 * prior.couplings_
    assert np.abs(np.triu(gradient, 1)).max() < 0.05 < 1 < np.abs(prior.couplings_).max()


def test_boltzmann_fits_density_and_likelihood_of_clustered_supports():
    rng = np.random.default_rng(0)
    cluster_masks = (rng.random((1200, 30)) < 0.08).repeat(4, axis=1)
    masks = cluster_masks & (rng.random((1200, 120)) < 0.7)
    prior = BoltzmannSupportPrior(random_state=0).fit(masks[200:])
    assert prior.sample(500).mean() == pytest.approx(masks.mean(), rel=0.15)
    baseline = IndependentSupportPrior().fit(masks)
    assert prior.score(masks[:200]) > baseline.score(masks[:200]) + 7


def test_boltzmann_samples_match_mnist_density_and_likelihood(real_data):
    masks = real_data(fetch_mnist).data[:1200].reshape(-1, 28, 28)[:, ::2, ::2] > 0
    prior = BoltzmannSupportPrior(random_state=0).fit(masks[200:])
    samples = prior.sample(300)
    assert samples.mean() == pytest.approx(masks.mean(), rel=0.1)
    # A spurious mode would give the samples a much higher log-likelihood than the data.
    assert prior.score(samples) == pytest.approx(prior.score(masks[:200]), abs=3)


@pytest.mark.parametrize(
    "prior",
    [
        BoltzmannSupportPrior(weight_decay=1),
        RBMSupportPrior(),
        RBMSupportPrior(method="cd", batch_size=128, max_iter=300),
        DBNSupportPrior((None,), method="cd", batch_size=128, max_iter=300),
    ],
    ids=repr,
)
def test_gibbs_chains_do_not_leak_atypical_training_mask(prior):
    rng = np.random.default_rng(0)
    masks = rng.random((128, 80)) < 0.02
    atypical_mask = rng.random(80) < 0.4
    masks[:2] = atypical_mask
    chains = prior.set_params(random_state=0).fit(masks).chains_.astype(float)
    norms = np.linalg.norm(chains, axis=1).clip(1e-9) * np.linalg.norm(atypical_mask)
    # A constant vector has a cosine of sqrt(0.4) = 0.63.
    assert (chains @ atypical_mask / norms).max() < 0.7


@pytest.mark.parametrize("copy_count", [1, 5, 10, 15])
def test_group_means_exclude_a_repeated_atypical_mask(copy_count):
    masks = np.random.default_rng(0).random((300, 80)) < 0.1
    masks[:, :40] = False
    masks[:copy_count] = np.arange(80) < 40
    means = aggregate_masks(masks, max_group_count=64)
    assert len(means) >= 300 // 16 - 1
    assert not means[:, :40].any()
    assert means[:, 40:].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    "prior", [BoltzmannSupportPrior(), RBMSupportPrior(8, method="cd")], ids=repr
)
def test_samples_preserve_mode_proportions(prior):
    rng = np.random.default_rng(0)
    centres = rng.random((3, 48)) < 0.4
    labels = rng.choice(3, size=600, p=[0.6, 0.3, 0.1])
    masks = centres[labels] ^ (rng.random((600, 48)) < 0.01)
    samples = prior.set_params(random_state=0).fit(masks).sample(1000)
    distances = (samples[:, None] != centres).sum(axis=2)
    assert distances.min(axis=1).mean() < 1.5
    proportions = np.bincount(distances.argmin(axis=1), minlength=3) / 1000
    assert_allclose(proportions, np.bincount(labels) / 600, atol=0.06)


def test_structured_priors_outscore_independent_prior_in_grid_search():
    y = make_block_sparse(600, 24, n_blocks=1, block_length=5, random_state=0)
    grid = {"prior": [Prior(random_state=0) for Prior in PRIORS]}
    search = GridSearchCV(
        Pipeline([("prior", None)]), grid, cv=2, scoring=lambda p, X: p.score(X)
    ).fit(y)
    independent_score, *structured_scores = search.cv_results_["mean_test_score"]
    assert min(structured_scores) > independent_score + 2


@parametrize_priors
def test_prior_does_not_overfit_independent_masks(Prior):
    y = np.random.default_rng(0).random((700, 40)) < 0.1
    baseline = IndependentSupportPrior().fit(y[:200]).score(y[200:])
    assert Prior(random_state=0).fit(y[:200]).score(y[200:]) > baseline - 0.5


@parametrize_priors
def test_sparse_mask_fit_is_independent_of_input_format(Prior):
    masks = np.random.default_rng(0).random((300, 63)) < 0.01
    masks[:, 0] = False
    masks[:, 1] = True
    prior = Prior(random_state=0).fit(masks)
    samples = prior.sample(500)
    assert np.isfinite(prior.score_samples(np.vstack([masks[:3], ~masks[:3]]))).all()
    assert samples[:, 2:].mean() == pytest.approx(0.01, abs=0.004)
    assert samples[:, 0].mean() < 0.02 < 0.98 < samples[:, 1].mean()
    for converted_masks in (
        255 * masks.astype("uint8").reshape(-1, 7, 9),
        sparse.csr_array(-1e-12 * masks),
    ):
        assert_array_equal(Prior(random_state=0).fit(converted_masks).sample(500), samples)


@parametrize_priors
def test_samples_are_diverse_and_reproducible(Prior):
    prior = Prior(random_state=0).fit(make_sparse_signals(100, 40, random_state=0))
    samples = prior.sample(200)
    assert len(np.unique(samples, axis=0)) > 150
    assert_array_equal(prior.sample(200), samples)
    assert not np.array_equal(prior.sample(200, random_state=1), samples)


@parametrize_priors
def test_dense_codes_warn_unless_n_nonzero_coefs_is_set(Prior):
    codes = np.random.default_rng(0).normal(size=(50, 10))
    with pytest.warns(UserWarning, match="no zero coefficients.*n_nonzero_coefs"):
        Prior().fit(codes)
    prior = Prior(n_nonzero_coefs=2).fit(codes)
    assert prior.marginals_.mean() == pytest.approx(0.2, abs=0.01)


@parametrize_priors
def test_refit_invalidates_cached_partition_function(Prior):
    first, second = (make_sparse_signals(60, n, random_state=0) for n in (10, 12))
    prior = Prior(random_state=0).fit(first)
    prior.score(first)
    expected = Prior(random_state=0).fit(second).score(second)
    assert prior.fit(second).score(second) == expected


@parametrize_priors
@pytest.mark.parametrize("phase", [1, 1j])
def test_prior_weighted_lasso_recovers_signals(Prior, phase):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(14, 60)) * phase
    y = np.zeros((100, 60)) * phase
    y[:, :12] = make_sparse_signals(100, 12, n_nonzero_coefs=8, random_state=0) * phase
    solver = LassoRecovery(A, prior=Prior()).fit(y @ A.T, y)
    assert solver.score(y[:10] @ A.T, y[:10]) > 0.999


def test_from_parameters_validates_arguments():
    with pytest.raises(ValueError, match="intercept_visible"):
        RBMSupportPrior.from_parameters(np.ones((2, 3)), np.ones(2), np.ones(2))
    with pytest.raises(ValueError, match="symmetric"):
        BoltzmannSupportPrior.from_parameters([[0, 1], [2, 0]], [0, 0])
    with pytest.raises(ValueError, match="one more array"):
        DBNSupportPrior.from_parameters([np.ones((2, 3))], [np.ones(3)])


MESSAGE_PASSING_KINDS = ["independent", "boltzmann", "rbm", "dbn1", "dbn2", "dbn3"]


@pytest.mark.parametrize("kind", MESSAGE_PASSING_KINDS)
def test_conditionals_equal_log_probability_ratios(kind):
    prior = make_enumerable_prior(kind)[0]
    masks = enumerate_states(5) != 0
    if kind.startswith("dbn"):
        prior.set_params(estimate="top_down")
    expected = [
        prior.score_samples(masks | atom) - prior.score_samples(masks & ~atom)
        for atom in np.eye(5, dtype=bool)
    ]
    assert_allclose(prior.make_conditionals()(masks), np.transpose(expected), atol=1e-9)


@pytest.mark.parametrize("kind", MESSAGE_PASSING_KINDS)
def test_messages_converge_to_exact_posterior(kind):
    (prior, probabilities) = make_enumerable_prior(kind)
    masks = enumerate_states(5)
    evidence = np.random.default_rng(0).normal(0, 2, (50, 5))
    state = None
    update_messages = prior.make_messages(float)
    for _ in range(50):
        log_odds, state = update_messages(evidence, state)
    weights = probabilities * np.exp(evidence @ masks.T)
    exact = weights @ masks / weights.sum(axis=1, keepdims=True)
    independent_posterior = expit(evidence + logit(probabilities @ masks))
    error = np.abs(expit(evidence + log_odds) - exact).mean()
    assert error < min(0.02, 0.7 * np.abs(independent_posterior - exact).mean() + 1e-9)
