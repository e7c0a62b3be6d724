"""Training on images. Tests use n_layers=2, which compiles three times faster than 7."""

import numpy as np
import onnxruntime
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator
from sklearn.frozen import FrozenEstimator

import skcsen
from skcsen import (
    BlockOperator,
    FourierOperator,
    ImagePrior,
    LearnedSensor,
    PlugAndPlayRecovery,
    SamplingOperator,
    to_onnx,
)
from skcsen._base.image_set import ImageSet
from skcsen._unrolled import learning
from skcsen._unrolled.blocks import BlockEstimators, make_matrix_product
from skcsen._unrolled.layers import LayerInputs, LayerParameters, apply_layers
from skcsen.metrics import psnr

pytestmark = pytest.mark.broad

GRID = 24, 24
MATRIX = np.random.default_rng(0).normal(size=(16, 64)) / 4


def make_checkerboards(image_count, grid=GRID, seed=0):
    """Return checkerboards of slowly varying contrast, unlike any natural image."""
    offset, phase, frequency = np.random.default_rng(seed).normal(
        size=(3, image_count, 1, 1)
    )
    row_indices, column_indices = np.indices(grid)
    contrast = 1 + 0.3 * np.sin(phase + frequency * row_indices / 20)
    return offset + (-1) ** (row_indices + column_indices) * contrast


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learning, "BATCH_PIXELS", 1200)
        patch.setattr(learning, "MAX_VALIDATION_PIXELS", 4000)
        patch.setattr("skcsen.priors._crops.BATCH_PIXELS", 2**12)
        yield


@pytest.fixture(scope="module")
def trained_solver():
    A = BlockOperator(MATRIX, GRID, 8)
    y = make_checkerboards(20)
    X = A.apply(y) + np.random.default_rng(1).normal(0, 0.05, (20, A.shape[0]))
    solver = PlugAndPlayRecovery(
        A, prior=ImagePrior(), n_layers=2, n_training_steps=50, random_state=0
    )
    return solver.fit(X, y)


def test_trained_layers_generalise_to_other_image_size_and_offset(trained_solver):
    assert (trained_solver.is_unrolled_, trained_solver.n_iter_) == (True, 2)
    assert trained_solver.history_["step"].tolist() == [25, 50]
    y = make_checkerboards(2, (23, 22), seed=1)
    B = BlockOperator(MATRIX, (23, 22), 8)
    X = B.apply(y)
    estimates = trained_solver.predict(X, sensing_matrix=B)
    untrained_estimates = PlugAndPlayRecovery(B, noise_variance=0).fit(X).predict(X)
    assert psnr(y, estimates) > psnr(y, untrained_estimates) + 6
    trusted_names = [f"skcsen.{name}" for name in skcsen.__all__]
    loaded = skops.io.loads(skops.io.dumps(trained_solver), trusted=trusted_names)
    shifted = loaded.predict(X + B.apply(1e4 + 0 * y), sensing_matrix=B)
    assert_allclose(shifted - 1e4, estimates, atol=1e-3)


def test_other_matrix_or_missing_values_fall_back_to_untrained_solver(trained_solver):
    B = BlockOperator(MATRIX[::-1], GRID, 8)
    X = B.apply(make_checkerboards(1))
    expected = PlugAndPlayRecovery(B).fit(X).predict(X)
    assert_allclose(trained_solver.predict(X, sensing_matrix=B), expected)
    A = trained_solver.sensing_matrix
    variance = trained_solver.noise_.variance
    X = np.where(np.arange(A.shape[0]) % 9, A.apply(make_checkerboards(1)), np.nan)
    expected = PlugAndPlayRecovery(A, noise_variance=variance).fit(X).predict(X)
    assert_allclose(trained_solver.predict(X), expected)
    assert_allclose(trained_solver.predict(X, sensing_matrix=A), expected)


def test_mixture_prior_is_selected_for_small_low_rank_images():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 144))
    A = rng.normal(size=(12, 144))
    solver = PlugAndPlayRecovery(A, max_iter=3, random_state=0)
    solver.fit(y[:50] @ A.T, y[:50].reshape(50, 12, 12))
    assert solver.score(y[50:] @ A.T, y[50:]) > 0.99


def test_onnx_export_matches_predict(trained_solver, tmp_path):
    X = trained_solver.sensing_matrix.apply(make_checkerboards(3, seed=1)).astype("f")
    to_onnx(trained_solver, tmp_path / "layers.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "layers.onnx")
    assert_allclose(
        session.run(None, {"measurements": X})[0], trained_solver.predict(X), atol=1e-3
    )
    with pytest.raises(TypeError, match="is_unrolled_"):
        to_onnx(
            PlugAndPlayRecovery(trained_solver.sensing_matrix).fit(X),
            tmp_path / "plain.onnx",
        )


def test_training_on_complex_images_accepts_scipy_linear_operator():
    mask = np.random.default_rng(0).random(GRID) < 0.3
    mask[11:14, 11:14] = False
    mask[0, 0] = True
    mask[12, 12] = True  # the checkerboard's frequency, without its sidebands
    A = FourierOperator(mask)
    y = make_checkerboards(20) * np.exp(0.3j)
    y = y + 0.5j * np.sign(np.sin(np.arange(24) / 3))
    solver = PlugAndPlayRecovery(
        aslinearoperator(A.toarray()),
        prior=ImagePrior(),
        signal_shape=GRID,
        n_layers=2,
        n_training_steps=100,
        random_state=0,
    )
    solver.fit(A.apply(y[4:]), y[4:])
    assert solver.is_unrolled_
    X = A.apply(y[:4])
    untrained_estimates = PlugAndPlayRecovery(A, noise_variance=0).fit(X).predict(X)
    assert psnr(y[:4], solver.predict(X)) > psnr(y[:4], untrained_estimates) + 6
    assert solver.history_["val_loss"][-1] < solver.history_["loss"][0]


def test_training_converges_through_host_affine_gradient():
    from skcsen._networks.backend import ops
    from skcsen._networks.function_model import apply_host_affine, train_function_model
    from skcsen._networks.network import TrainingConfig

    S = np.array([[2.0, -3], [-3, 1]])
    rows = np.ones((4, 2), "f")

    def apply_model(batch, variables, _):
        return apply_host_affine(
            lambda z, b: z @ S + b, lambda z: z @ S, batch * variables[0], batch
        )

    def compute_loss(target, estimates):
        return ops.sum(ops.square(estimates - target), axis=1)

    config = TrainingConfig(
        lambda n: (np.ones((n, 2), "f"),) * 2, (rows, rows), 4, 200, 0.1, np.inf, 200
    )
    rng = np.random.default_rng(0)
    (learned_variable,), *_ = train_function_model(
        apply_model, [np.float32([0.4, 0.5])], None, compute_loss, config, rng, False
    )
    assert_allclose(learned_variable, 0, atol=0.01)


@pytest.mark.parametrize("grid", [(16, 24), (13, 18), (9, 10, 3)])
def test_block_products_match_operator_and_wiener_estimate(grid):
    rng = np.random.default_rng(0)
    covariance = np.exp(-np.abs(np.subtract.outer(*[np.arange(64)] * 2)) / 9)
    blocks = BlockEstimators.from_matrix(MATRIX, (8, 8), covariance, 0.1)
    y = rng.normal(size=(2, *grid))
    products = blocks.make_products(make_matrix_product(np))
    images = y.reshape(2, *grid[:2], -1)
    X = blocks.make_operator(grid).apply(y)
    assert_allclose(products.measure(images, np) * blocks.gain, X)
    measurement_covariance = MATRIX @ covariance @ MATRIX.T + 0.1 * np.eye(16)
    wiener = covariance @ MATRIX.T @ np.linalg.inv(measurement_covariance)
    start = products.make_layer_inputs(X / blocks.gain, None, images.shape[1:], np).start
    assert_allclose(
        start.reshape(2, -1), BlockOperator(wiener.T, grid, 8).apply_adjoint(X), atol=1e-4
    )


@pytest.mark.parametrize(
    ("channel_count", "is_complex"), [(1, False), (3, False), (6, True)]
)
def test_apply_layers_matches_reference_recurrence(channel_count, is_complex):
    """An identity network commutes with flips and rotations, so each layer is linear."""
    rng = np.random.default_rng(0)
    start, target = rng.normal(size=(2, 2, 17, 17, channel_count))
    layer_parameters = rng.uniform(0.2, 0.9, (9, len(LayerParameters._fields)))
    x = start
    previous = start
    mean = start
    accumulated_correction = 0
    for layer in map(LayerParameters._make, layer_parameters):
        z = x + layer.momentum * (x - previous)
        correction = 0.5 * (target - z)
        accumulated_correction = layer.decay * accumulated_correction + correction
        previous = x
        x = (1 - layer.strength) * (
            z + layer.step_size * correction + layer.sum_step_size * accumulated_correction
        )
        mean = (1 - layer.mean_weight) * mean + layer.mean_weight * x
    inputs = LayerInputs(start, lambda z: 0.5 * (target - z), np.ones((2, 1)), is_complex)
    estimates = apply_layers(
        inputs, layer_parameters, lambda p: np.stack([p, 0 * p], -1), np
    )
    assert_allclose(
        estimates, mean + layer.final_step_size * 0.5 * (target - mean), atol=1e-5
    )


def test_learned_sensor_trains_on_images_of_different_sizes(monkeypatch):
    monkeypatch.setattr(PlugAndPlayRecovery, "n_layers", 2)
    images = [make_checkerboards(1, (24 + i % 3, 24 + i % 2), i)[0] for i in range(8)]
    sensor_params = {
        "n_measurements": 6,
        "block_shape": 8,
        "entries": "binary",
        "random_state": 0,
    }
    sensor = LearnedSensor(max_iter=25, **sensor_params).fit(images)
    assert set(sensor.components_.flat) == {0, 1}
    baseline = LearnedSensor(**sensor_params).fit(images)
    assert (sensor.components_ != baseline.components_).any()
    y = make_checkerboards(2, seed=9)
    X = sensor.transform(y)
    assert_allclose(X[:, :6], y[:, :8, :8].reshape(2, 64) @ sensor.components_.T)
    assert psnr(y, sensor.inverse_transform(X, GRID)) > 25
    with pytest.raises(ValueError, match="signal_shape"):
        sensor.inverse_transform(X)


@pytest.fixture(scope="module")
def fine_tuned_prior():
    """An `ImagePrior` fine-tuned on colour images of several sizes, scaled by 1e3."""
    images = [
        1e3 * make_checkerboards(1, (16, 16 + i), i)[0, ..., None] * [1, 0.8, 0.5]
        for i in range(6)
    ]
    return ImagePrior(max_iter=12, random_state=0).fit(images)


def test_fine_tuned_prior_improves_psnr_and_keeps_weights_in_solver(fine_tuned_prior):
    y = make_checkerboards(2, seed=9)
    noisy = y + np.random.default_rng(0).normal(0, 1, y.shape)
    pretrained_psnr = psnr(y, ImagePrior().denoise(noisy, 1.0)[0])
    fine_tuned_psnr = psnr(y, fine_tuned_prior.denoise(noisy, 1.0)[0])
    assert fine_tuned_psnr > pretrained_psnr + 1
    A = SamplingOperator(np.ones(GRID))

    def recover_images(prior):
        solver = PlugAndPlayRecovery(A, prior=prior, noise_variance=1, max_iter=3)
        return solver.fit(A.apply(y)).predict(A.apply(noisy))

    baseline = recover_images(None)
    estimates = recover_images(fine_tuned_prior)
    assert_array_equal(estimates, recover_images(FrozenEstimator(fine_tuned_prior)))
    assert psnr(y, estimates) > psnr(y, baseline) + 0.5
    solver_prior = skcsen.VAMPRecovery(A, prior=fine_tuned_prior).fit(A.apply(y)).prior_
    assert psnr(y, solver_prior.denoise(noisy.reshape(2, -1), 1.0)[0]) == fine_tuned_psnr


def test_fine_tuning_keeps_pretrained_weights_when_loss_increases(monkeypatch):
    monkeypatch.setattr("skcsen.priors._image.LEARNING_RATE", 0.3)
    y = make_checkerboards(6, (16, 16))
    prior = ImagePrior(max_iter=3, random_state=0).fit(y)
    assert prior.history_["step"].tolist() == [3]
    assert_array_equal(prior.denoise(y, 0.1)[0], ImagePrior().denoise(y, 0.1)[0])


def test_split_holds_out_strips_for_few_images_and_keeps_groups_disjoint():
    rng = np.random.default_rng(0)
    validation_set, train_set = ImageSet([np.arange(3000).reshape(30, 100)]).split(
        np.zeros(1, int), rng
    )
    assert (validation_set.items[0].shape, train_set.items[0].shape) == ((30, 20), (30, 80))
    assert not np.isin(
        train_set.sample_windows((32, 32), 50, rng)[0], validation_set.items[0]
    ).any()
    groups = np.arange(30) // 3
    validation_set, train_set = ImageSet([np.full((2, 2), g) for g in groups]).split(
        groups, rng
    )
    assert len(validation_set.items) == 3
    assert not np.isin(validation_set.items, train_set.items).any()
