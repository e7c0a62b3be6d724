import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from skcsen._networks.architectures import ARCHITECTURES, build_model
from skcsen._networks.backend import is_jax_on_cpu, ops
from skcsen._networks.layers import SubpixelShift
from skcsen._networks.losses import SupportLoss
from skcsen._networks.network import ARCHITECTURE_NAMES, NetworkState

pytestmark = pytest.mark.broad


def test_architecture_registry_matches_architecture_names():
    assert tuple(ARCHITECTURES) == ARCHITECTURE_NAMES


@pytest.mark.parametrize(
    ("name", "expected_count"), [("csen1", 11089), ("csen2", 16297), ("reconnet", 22914)]
)
def test_architecture_has_expected_parameter_count(name, expected_count):
    model = build_model(NetworkState(name, (28, 28)), np.random.default_rng(0))
    assert model.count_params() == expected_count


@pytest.mark.skipif(
    not is_jax_on_cpu(), reason="Other backends use the standard Keras layers."
)
@pytest.mark.parametrize(
    ("name", "grid_shape", "n_rows"),
    [
        ("compact", (7, 9), 2),
        ("compact", (13,), 2),
        ("csen2", (27, 28), 16),  # large enough to compute the kernel gradient in chunks
        ("reconnet", (7, 9), 2),
        ("osen2", (13,), 2),
    ],
)
def test_optimised_layers_match_keras_layers(name, grid_shape, n_rows):
    import jax

    rng = np.random.default_rng(0)
    x, cotangents = rng.normal(size=(2, n_rows, np.prod(grid_shape))).astype("float32")
    optimised_model, reference_model = (
        build_model(NetworkState(name, grid_shape), rng, stock=flag)
        for flag in (False, True)
    )
    trainable, non_trainable = (
        [rng.normal(0, 0.1, v.shape).astype("float32") for v in variables]
        for variables in (
            optimised_model.trainable_variables,
            optimised_model.non_trainable_variables,
        )
    )

    def compute_outputs_and_gradients(model):
        scores, apply_vjp = jax.vjp(
            lambda w: model.stateless_call(w, non_trainable, x)[0], trainable
        )
        return [scores, *apply_vjp(cotangents)[0]]

    results = [
        jax.jit(compute_outputs_and_gradients, static_argnums=0)(model)
        for model in (optimised_model, reference_model)
    ]
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


def test_subpixel_shift_matches_linear_interpolation():
    feature_maps = np.random.default_rng(0).normal(size=(1, 5, 6, 2)).astype("float32")
    shifts = np.array([[0.3, -0.6], [-0.2, 0.9]])
    layer = SubpixelShift()
    layer.build(feature_maps.shape)
    layer.set_weights([np.arctanh(shifts)])
    result = ops.convert_to_numpy(layer(feature_maps))
    for channel in range(2):
        expected = ndimage.shift(
            feature_maps[0, ..., channel],
            -shifts[:, channel],
            order=1,
            mode="grid-constant",
        )
        assert_allclose(result[0, ..., channel], expected, atol=1e-5)


def test_support_losses_match_formulas():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, 5))
    masks = rng.integers(2, size=(3, 5))

    def compute_row_losses(*options):
        tensors = (ops.convert_to_tensor(a.astype("float32")) for a in (masks, scores))
        return 5 * ops.convert_to_numpy(SupportLoss(*options)(*tensors))

    p = 1 / (1 + np.exp(-scores))
    assert_allclose(
        compute_row_losses("cross_entropy"),
        -np.log(np.where(masks, p, 1 - p)).sum(1),
        rtol=1e-5,
    )
    p = np.maximum(scores, 0)
    group_norms = np.linalg.norm(p[:, [0, 2]], axis=1) + np.linalg.norm(
        p[:, [1, 3, 4]], axis=1
    )
    equation_13 = ((p - masks) ** 2).sum(axis=1) + 0.7 * group_norms
    assert_allclose(
        compute_row_losses("squared_error", True, 0.7, (0, 1, 0, 1, 1)),
        equation_13,
        atol=1e-5,
    )
