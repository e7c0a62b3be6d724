import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import halfnorm, norm

from skcsen._mixture.slab import SlabDistribution, fit_slab


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 1j]))
def test_posterior_matches_numerical_integration(seed, imaginary_unit):
    rng = np.random.default_rng(seed)
    centres, observation = (
        rng.normal(size=size) + imaginary_unit * rng.normal(size=size) for size in (3, 1)
    )
    slab = SlabDistribution(rng.dirichlet(np.ones(3)), centres, rng.uniform(0.2, 1, 3))
    noise_variance = rng.uniform(0.2, 1)
    scale = rng.uniform(0.7, 2)
    axis_points = np.linspace(-12, 12, 301)
    grid = (
        (axis_points + 1j * axis_points[:, None]).ravel() if imaginary_unit else axis_points
    )

    def compute_gaussian_density(residual, variance):
        if imaginary_unit:
            return np.exp(-(np.abs(residual) ** 2) / variance) / (np.pi * variance)
        return norm.pdf(residual, scale=np.sqrt(variance))

    prior = (
        compute_gaussian_density(
            grid[:, None] - scale * centres, scale**2 * slab.component_variances
        )
        @ slab.weights
    )
    weights = (
        prior
        * compute_gaussian_density(observation - grid, noise_variance)
        * 0.08 ** (2 if imaginary_unit else 1)
    )
    mean = np.average(grid, weights=weights)
    expected = (
        np.log(weights.sum() / compute_gaussian_density(observation[0], noise_variance)),
        mean,
        np.average(np.abs(grid - mean) ** 2, weights=weights),
    )
    assert_allclose(
        np.ravel(slab.compute_posterior(observation[None], noise_variance, scale)),
        expected,
        atol=1e-6,
    )


def test_default_positive_slab_approximates_half_normal():
    slab = SlabDistribution.make_default_slab(False, True)
    points = np.linspace(0, 3, 50)[:, None]
    cdf = norm.cdf(points, slab.centres, np.sqrt(slab.component_variances)) @ slab.weights
    assert_allclose(cdf, halfnorm.cdf(points[:, 0]), atol=0.035)


@pytest.mark.parametrize("has_per_atom_scales", [False, True])
def test_fit_slab_uses_common_scale_unless_atom_scales_differ(has_per_atom_scales):
    rng = np.random.default_rng(0)
    expected_scales = np.logspace(0, 2 * has_per_atom_scales, 20)
    codes = rng.choice([-1, 0, 0, 1], (600, 20)) * expected_scales
    slab, scales = fit_slab(codes, rng.uniform(0.5, 2, 20))
    assert_allclose(scales, expected_scales, rtol=0.6 if has_per_atom_scales else 1e-9)
    assert np.abs(slab.centres[slab.weights > 0.1]).min() > 0.6
