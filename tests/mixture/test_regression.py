import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import multivariate_t

from skcsen._mixture.regression import ComponentRegressions, JointMoments

NOISE_VARIANCES = np.array([1e-6, 0.01, 0.3, 5])
seeds = st.integers(0, 2**32 - 1)


@given(seeds)
def test_moments_match_numpy(seed):
    joint_rows = np.random.default_rng(seed).normal(3, size=(20, 7))
    moments = JointMoments.from_rows(
        joint_rows[:, :3], joint_rows[:, 3:], np.arange(0, 20, 2), 3
    )
    assert_allclose(np.r_[moments.mean_x, moments.mean_y], joint_rows[::2].mean(axis=0))
    assert_allclose(
        np.c_[moments.cov_x, moments.cov_xy], np.cov(joint_rows[::2].T, bias=True)[:3]
    )


def compute_reference_posterior(x, components, inverse_temperature):
    log_densities = []
    estimates = []
    variances = []
    for component in components:
        for noise_variance in NOISE_VARIANCES:
            covariance = component.cov_x + noise_variance * np.eye(len(x))
            density = multivariate_t(component.mean_x, covariance, df=5)
            log_densities.append(density.logpdf(x) + np.log(component.n_pairs))
            estimates.append(
                component.mean_y
                + np.linalg.solve(covariance, x - component.mean_x) @ component.cov_xy
            )
            explained_covariance = component.cov_xy.T @ np.linalg.solve(
                covariance, component.cov_xy
            )
            variances.append(component.var_y - explained_covariance.diagonal())
    weights = softmax(inverse_temperature * np.array(log_densities)).reshape(
        len(components), -1
    )
    responsibilities = weights.sum(axis=1)
    weights *= (
        np.maximum(responsibilities - 0.02 * responsibilities.max(), 0) / responsibilities
    )[:, None]
    mean = np.average(estimates, axis=0, weights=weights.ravel())
    # The between-component variance uses each component's mean over the noise variances.
    weighted_estimates = weights[:, :, None] * np.reshape(estimates, (*weights.shape, -1))
    component_means = weighted_estimates.sum(axis=1) / weights.sum(
        axis=1, keepdims=True
    ).clip(1e-300)
    total_variances = (
        variances + np.repeat(component_means - mean, len(NOISE_VARIANCES), axis=0) ** 2
    )
    return mean, np.average(total_variances, axis=0, weights=weights.ravel())


@given(seeds, st.sampled_from([0.25, 1.0]))
def test_posterior_matches_reference_implementation(seed, inverse_temperature):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 4))
    Y = rng.normal(size=(60, 6))
    components = [
        JointMoments.from_rows(X, Y, rows, 4) for rows in np.split(np.arange(60), [10, 30])
    ]
    mixture = ComponentRegressions.from_moments(components, 3, NOISE_VARIANCES, float)
    mixture.inverse_temperature = inverse_temperature
    expected = [
        compute_reference_posterior(x, components, inverse_temperature) for x in X[:2]
    ]
    assert_allclose(
        np.stack(mixture.compute_posterior(X[:2], True), axis=1), expected, atol=1e-9
    )
