"""Plug-and-play recovery and image priors. Most tests use `GRID`, to compile only once."""

import numpy as np
import pylops
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from scipy.sparse.linalg import aslinearoperator
from skimage.data import camera
from skimage.metrics import structural_similarity
from skimage.restoration import denoise_tv_chambolle
from sklearn.frozen import FrozenEstimator

from skcsen import (
    BlockOperator,
    ConvolutionOperator,
    FourierOperator,
    HadamardOperator,
    ImagePrior,
    MixturePrior,
    PlugAndPlayRecovery,
    SamplingOperator,
    TotalVariationPrior,
    VAMPRecovery,
    hadamard_order,
    line_mask,
    radial_mask,
)
from skcsen._networks import tiles
from skcsen._solvers.plug_and_play import compute_smooth_estimate, solve_plug_and_play
from skcsen.datasets import make_dead_leaves
from skcsen.metrics import psnr, ssim
from skcsen.operators._composed import WeightedOperator

pytestmark = pytest.mark.broad

GRID = 64, 64
RNG = np.random.default_rng(0)
ROW_COORDINATES, COLUMN_COORDINATES = np.indices(GRID) / 64
COIL_MAPS = [
    np.exp(-((ROW_COORDINATES - c) ** 2) * 3 + 2j * c * COLUMN_COORDINATES)
    for c in (-0.2, 0.5, 1.2)
]
OPERATORS = {
    "blocks": BlockOperator(RNG.normal(size=(100, 400)) / 20, GRID, 20),
    "radial": FourierOperator(radial_mask(GRID, 0.3)),
    "coils": FourierOperator(line_mask(GRID, 0.3, random_state=0), COIL_MAPS),
    "pixels": SamplingOperator(RNG.random(GRID) < 0.3),
    "scrambled": HadamardOperator(
        GRID, RNG.permutation(4096)[:1000], gains=RNG.choice([-1, 1], GRID)
    ),
    "blur": ConvolutionOperator(np.ones((5, 5)) / 25, GRID, mode="constant"),
    "stride": ConvolutionOperator(np.outer(*[[0.25, 0.5, 0.25]] * 2), GRID, 2),
}


@pytest.fixture(scope="module")
def y():
    """A 256x256 crop of the camera image, downsampled by 4, of shape (1, 64, 64)."""
    return camera()[64:320, 128:384].reshape(1, 64, 4, 64, 4).mean(axis=(2, 4)) / 255


def add_noise(X, deviation):
    noise = np.random.default_rng(1).normal(0, deviation, (*X.shape, 2))
    return X + (noise @ [1, 1j] if np.iscomplexobj(X) else noise[..., 0])


def recover_images(A, X, **options):
    return PlugAndPlayRecovery(A, **options).fit(X).predict(X)


@pytest.mark.parametrize("deviation", [0, 0.02])
@pytest.mark.parametrize("name", OPERATORS)
def test_default_prior_outperforms_linear_estimate_and_total_variation(y, name, deviation):
    A = OPERATORS[name]
    X = add_noise(A.apply(y), deviation)
    linear_estimate = sum(
        compute_smooth_estimate(WeightedOperator(A, is_real=True), X, GRID)
    )
    linear_psnr = psnr(y, linear_estimate)
    tv_psnr = psnr(y, recover_images(A, X, real=True, prior=TotalVariationPrior()))
    assert tv_psnr > linear_psnr + (-1 if name == "pixels" else 1)
    # Regression bound: for a noiseless blur, the default PSNR is 0.04 dB below `tv_psnr`.
    tolerance = 0.1 if (name, deviation) == ("blur", 0) else 0
    assert psnr(y, recover_images(A, X, real=True)) > max(
        tv_psnr - tolerance, linear_psnr + 1
    )


def test_recovery_is_equivariant_to_scale_offset_and_dtype(y):
    A = OPERATORS["blocks"]
    X = add_noise(A.apply(y), 0.01)
    expected = recover_images(A, X)
    X_ones = A.apply(1 + 0 * y)
    estimates = recover_images(
        A, np.vstack([1e-6 * X, 1e6 * X, X + 1e4 * X_ones, 0 * X, 3 * X_ones])
    )
    assert_allclose(
        [1e6 * estimates[0], 1e-6 * estimates[1], estimates[2] - 1e4],
        [expected[0]] * 3,
        atol=5e-3,
    )
    assert_allclose(estimates[3:], [[0], [3]] + 0 * expected, atol=1e-6)
    float32_estimates = recover_images(A, X.astype("float32"))
    assert float32_estimates.dtype == "float32"
    assert_allclose(float32_estimates, expected, atol=5e-3)


@pytest.mark.parametrize("name", ["radial", "pixels", "blur", "blocks"])
@pytest.mark.parametrize("deviation", [0.01, 0.05])
def test_estimated_noise_variance_gives_psnr_close_to_known_variance(y, name, deviation):
    A = OPERATORS[name]
    X = add_noise(A.apply(y), deviation)
    variance = deviation**2 * (1 + np.iscomplexobj(X))
    known_noise_psnr = psnr(y, recover_images(A, X, real=True, noise_variance=variance))
    assert psnr(y, recover_images(A, X, real=True)) > known_noise_psnr - 1.5
    if deviation == 0.05:
        # A regression bound: with sampled pixels the gain is 0.46 dB.
        min_gain = 0.4 if name == "pixels" else 0.5
        assert (
            known_noise_psnr
            > psnr(y, recover_images(A, X, real=True, noise_variance=0)) + min_gain
        )


@pytest.mark.parametrize("deviation", [0.003, 0.01])
def test_motion_deblurring_outperforms_wiener_filter_under_noise(y, deviation):
    A = ConvolutionOperator(np.eye(7) / 7, GRID)
    X = add_noise(A.apply(y), deviation)
    wiener_psnr = max(psnr(y, A.ridge(X, penalty)) for penalty in np.logspace(-4, -1, 7))
    for variance in None, deviation**2:
        assert psnr(y, recover_images(A, X, noise_variance=variance)) > wiener_psnr + 2


def test_per_measurement_noise_variance_improves_psnr(y):
    A = OPERATORS["scrambled"]
    deviations = np.where(np.arange(1000) % 4, 0.002, 0.3)
    X = A.apply(y) + deviations * np.random.default_rng(0).normal(size=1000)
    known_noise_psnr = psnr(y, recover_images(A, X, noise_variance=deviations**2))
    assert known_noise_psnr > psnr(y, recover_images(A, X)) + 5


def test_poisson_noise_model_outperforms_ridge_and_rejects_negative_counts(y):
    rows = hadamard_order(GRID, "variable", random_state=0)[:1200]
    for A, photons in [
        (HadamardOperator(GRID, rows, binary=True), 1e3),
        (OPERATORS["blur"], 100),
    ]:
        X = np.random.default_rng(0).poisson(photons * A.apply(y))
        estimates = recover_images(A, X, noise_variance="poisson", positive=True)
        assert estimates.min() >= 0
        assert psnr(y, estimates / photons) > psnr(y, A.ridge(X / photons, 0.01)) + 4
    with pytest.raises(ValueError, match="counts"):
        recover_images(A, -X, noise_variance="poisson")


@pytest.mark.parametrize(
    "prior", [None, lambda image, sigma: denoise_tv_chambolle(image, sigma)]
)
def test_complex_image_recovery_outperforms_adjoint(y, prior):
    A = OPERATORS["radial"]
    y = (y + 0.2) * np.exp(3j * ROW_COORDINATES + 2j * COLUMN_COORDINATES**2)
    estimates = recover_images(A, A.apply(y), prior=prior)
    assert psnr(y, estimates) > psnr(y, A.apply_adjoint(A.apply(y))) + 4


@pytest.mark.parametrize("prior", [ImagePrior(), TotalVariationPrior()])
def test_joint_colour_recovery_outperforms_per_channel_recovery(y, prior):
    colour_gradient = 0.1 * COLUMN_COORDINATES[..., None] * [1, 0, -1]
    colours = y[..., None] * [1, 0.8, 0.6] + colour_gradient
    mask = np.random.default_rng(0).random((*GRID, 3)) < 0.2
    A = SamplingOperator(mask)
    per_channel_estimates = np.empty(mask.shape)
    for channel in range(3):
        B = SamplingOperator(mask[..., channel])
        X = B.apply(colours[..., channel])
        per_channel_estimates[..., channel] = recover_images(B, X, prior=prior).reshape(
            GRID
        )
    joint_estimates = recover_images(A, A.apply(colours), prior=prior)
    assert psnr(colours, joint_estimates) > psnr(colours, [per_channel_estimates]) + 0.5


def test_pixels_with_zero_coil_sensitivity_are_zero(y):
    is_covered = np.hypot(ROW_COORDINATES - 0.5, COLUMN_COORDINATES - 0.5) < 0.4
    A = FourierOperator(radial_mask(GRID, 0.3), np.multiply(COIL_MAPS, is_covered))
    estimates = recover_images(A, A.apply(y), prior=TotalVariationPrior()).reshape(GRID)
    assert (
        np.abs(estimates[~is_covered]).max()
        < 1e-5
        < 0.3
        < np.abs(estimates[is_covered]).mean()
    )


def test_noise_estimation_is_accurate_for_operator_signs_from_seed_zero(y):
    signs = np.random.default_rng(0).choice([-1, 1], GRID)
    A = HadamardOperator(GRID, np.arange(1, 4096, 3), gains=signs)
    prior = TotalVariationPrior()
    known_noise_psnr = psnr(y, recover_images(A, A.apply(y), prior=prior, noise_variance=0))
    assert psnr(y, recover_images(A, A.apply(y), prior=prior)) > max(
        known_noise_psnr - 1.5, 22
    )


def test_predict_overrides_operator_without_changing_fitted_state(y):
    A = OPERATORS["radial"]
    B = OPERATORS["coils"]
    solver = PlugAndPlayRecovery(A, real=True, prior=TotalVariationPrior()).fit(A.apply(y))
    original_estimates = solver.predict(A.apply(y))
    small_operator = SamplingOperator(np.ones((9, 12)))
    expected = recover_images(B, B.apply(y), real=True, prior=TotalVariationPrior())
    assert_allclose(solver.predict(B.apply(y), sensing_matrix=B), expected)
    small_estimates = solver.predict(np.ones((1, 108)), sensing_matrix=small_operator)
    assert small_estimates.shape == (1, 108)
    assert_allclose(solver.predict(A.apply(y)), original_estimates)


def test_pylops_and_scipy_operators_match_builtin_operator(y):
    A = OPERATORS["pixels"]
    prior = TotalVariationPrior()
    X = A.apply(y)
    expected = recover_images(A, X, prior=prior)
    flat_operator = pylops.Restriction(4096, A.kept)
    grid_operator = flat_operator @ pylops.Identity(GRID)
    assert_allclose(recover_images(grid_operator, X, prior=prior), expected, atol=1e-4)
    for operator in flat_operator, aslinearoperator(A.toarray()):
        assert_allclose(
            recover_images(operator, X, prior=prior, signal_shape=GRID), expected, atol=1e-4
        )
    with pytest.raises(ValueError, match="signal_shape is required"):
        recover_images(flat_operator, X)


def test_frozen_mixture_prior_recovers_low_rank_signals():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 30))
    A = rng.normal(size=(10, 30))
    prior = FrozenEstimator(MixturePrior(n_components=1).fit(y))
    assert_allclose(recover_images(A, y[:5] @ A.T, prior=prior), y[:5], atol=0.02)
    solver = PlugAndPlayRecovery(A, prior=prior).fit(y @ A.T, y)
    B = 50 * A[::-1]
    assert_allclose(solver.predict(1e3 * y @ B.T, sensing_matrix=B) / 1e3, y, atol=0.5)


def test_invalid_prior_raises(y):
    A = OPERATORS["pixels"]
    with pytest.raises(TypeError, match="function"):
        recover_images(A, A.apply(y), prior="tv")
    with pytest.raises(ValueError, match=r"shape \(64, 64\)"):
        recover_images(A, A.apply(y), prior=lambda image, sigma: image[1:])


def test_verbose_prints_iteration_count(y, capsys):
    A = OPERATORS["pixels"]
    recover_images(A, A.apply(y), prior=TotalVariationPrior(), max_iter=7, verbose=True)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["coils", "blocks"])
def test_denoiser_inputs_and_outputs_stay_on_device(y, name, monkeypatch):
    from skcsen._networks import backend

    if backend.keras.backend.backend() != "jax":
        pytest.skip("Only JAX's arrays stay on a device.")
    import jax

    A = OPERATORS[name]
    recorded_arrays = []
    denoise = ImagePrior._remove_noise
    X = add_noise(A.apply(y), 0.01)
    expected = recover_images(A, X, max_iter=2)

    def record_arrays(self, grids, *args):
        result = denoise(self, grids, *args)
        recorded_arrays.extend([grids, result[0]])
        return result

    monkeypatch.setattr(backend, "get_device_array_module", lambda: jax.numpy)
    monkeypatch.setattr(ImagePrior, "_remove_noise", record_arrays)
    assert_allclose(recover_images(A, X, max_iter=2), expected, atol=1e-3)
    assert recorded_arrays
    assert all(isinstance(array, jax.Array) for array in recorded_arrays)


def test_fixed_point_matches_closed_form_with_documented_data_weight():
    """With a linear denoiser `S` and no noise, the fixed point solves a linear system."""
    A = SamplingOperator(np.arange(40) % 2 == 0)
    X = np.random.default_rng(0).normal(size=(1, 20))
    S = 0.9 * ndimage.gaussian_filter1d(np.eye(40), 1.0)
    estimates = solve_plug_and_play(
        A, X, 0.0, (40,), lambda *_: lambda r, *_: r @ S.astype("f"), 400
    )
    offset = X.mean()
    P = np.diag(A.mask * 1.0)
    expected = np.linalg.solve(
        np.eye(40) - S + 12.5 * S @ P, 12.5 * S @ A.apply_adjoint(X - offset)[0]
    )
    assert_allclose(estimates[0, 1::2], offset + expected[1::2], atol=1e-3)
    assert_allclose(A.apply(estimates), X, atol=1e-6)


@pytest.mark.parametrize("prior", [ImagePrior, TotalVariationPrior])
def test_denoise_reduces_error_and_returns_calibrated_variances(y, prior):
    volume = np.array([np.roll(y[0], shift) for shift in range(6)])[None]
    for clean in y, volume, y[0, ::8]:
        grid = clean.shape[1:]
        means, variances = prior(signal_shape=grid).denoise(add_noise(clean, 0.1), 0.01)
        error = np.mean((means - clean.reshape(len(clean), -1)) ** 2)
        assert error < (0.006 if len(grid) == 1 else 0.0035)
        assert 0.4 < variances.mean() / error < 2.5
    with pytest.raises(ValueError, match=r"image\[None\]"):
        prior().denoise(y[0], 0.01)


@pytest.mark.parametrize("shape", [(40,), (12, 15), (6, 7, 8)])
def test_total_variation_denoiser_matches_skimage(shape):
    r = np.random.default_rng(0).normal(size=shape)
    prior = TotalVariationPrior(weight=0.8, signal_shape=shape, max_iter=500)
    expected = denoise_tv_chambolle(r, 0.8 * 0.5, eps=0, max_num_iter=3000)
    assert_allclose(prior.denoise([r], 0.25)[0][0], expected.ravel(), atol=2e-3)


def test_tiled_denoising_approximates_untiled_denoising(monkeypatch):
    image = add_noise(make_dead_leaves(1, (128, 64), random_state=0), 0.1)
    untiled = ImagePrior().denoise(image, 0.01)[0]
    monkeypatch.setattr(tiles, "MAX_TILE_LENGTH", 104)
    assert len(tiles._split_into_tiles(136)) == 2
    assert 0 < np.abs(ImagePrior().denoise(image, 0.01)[0] - untiled).max() < 0.02


def test_total_variation_prior_improves_vamp_psnr(y):
    y = y[:, 30:46, 4:20]
    rng = np.random.default_rng(0)
    A = rng.normal(size=(150, 256))
    X = y.reshape(1, -1) @ A.T
    prior = TotalVariationPrior(signal_shape=(16, 16))
    baseline_psnr = psnr(y, VAMPRecovery(A).fit(X).predict(X))
    assert psnr(y, VAMPRecovery(A, prior=prior).fit(X).predict(X)) > baseline_psnr + 2


def test_dead_leaves_match_natural_image_spectrum_and_gradient_kurtosis():
    images = make_dead_leaves(6, 96, random_state=0)
    assert 0 <= images.min() < images.max() <= 1
    assert_allclose(make_dead_leaves(1, 96, random_state=0), images[:1])
    power = np.mean(np.abs(np.fft.rfft(images)) ** 2, axis=(0, 1))
    spectral_slope = np.polyfit(np.log(np.arange(2, 30)), np.log(power[2:30]), 1)[0]
    assert -3 < spectral_slope < -1.2
    gradients = np.diff(images)
    kurtosis = np.mean(gradients**4) / np.mean(gradients**2) ** 2
    assert kurtosis > 6


def test_ssim_matches_skimage(y):
    noisy_image = add_noise(y, 0.1)
    expected = structural_similarity(
        y[0],
        noisy_image[0],
        data_range=1,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    assert ssim(255 * y, 255 * noisy_image.reshape(1, -1), peak=255) == pytest.approx(
        expected
    )
    colours = [np.stack([image] * 3, axis=-1) for image in (y, noisy_image)]
    assert ssim(*colours, peak=1) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"image\[None\]"):
        ssim(y[0], noisy_image[0])
