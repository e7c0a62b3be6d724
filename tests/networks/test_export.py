from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import Normalizer, StandardScaler

from skcsen import (
    ConformalSupportEstimator,
    CSENSupportEstimator,
    Pipeline,
    ProxyTransformer,
    RBMSupportPrior,
    to_keras,
    to_onnx,
)
from skcsen._base.arrays import split_complex_parts
from skcsen._networks.backend import keras
from skcsen.datasets import make_blob_sparse

pytestmark = pytest.mark.broad


def make_csen(**options):
    return CSENSupportEstimator(max_iter=2, random_state=0, **options)


def build_custom_network(shape):
    layers = keras.layers
    inputs = keras.Input(shape)
    x = layers.Conv2D(4, 3, padding="same", dilation_rate=2, activation="gelu")(inputs)
    x = layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(x))
    x = layers.Concatenate()([layers.AveragePooling2D(2)(x), layers.MaxPooling2D(2)(x)])
    x = layers.Conv2DTranspose(3, 3, strides=2, activation="elu")(x)
    x = layers.LayerNormalization()(layers.UpSampling2D()(layers.Dropout(0.1)(x)))
    # More than 1 MiB of weights, which some exporters put in a second file.
    x = layers.Dense(400, "silu")(layers.Flatten()(x))
    return keras.Model(inputs, layers.Dense(63, "sigmoid")(x))


@cache
def fit_test_case(kind):
    """Return a fitted estimator, real float32 input rows, and expected probabilities."""
    y = make_blob_sparse(300, (7, 9), random_state=0)
    rng = np.random.default_rng(0)
    A = rng.normal(size=(20, 63))
    if "complex" in kind:
        A = A + 1j * rng.normal(size=A.shape)
        y = y * np.exp(1j)
    estimator = {
        "learned": Pipeline(
            [
                ProxyTransformer(n_components=4, random_state=0),
                make_csen(validation_fraction=0),
            ]
        ),
        "passing": Pipeline(
            [
                ProxyTransformer(
                    method="passing", prior=RBMSupportPrior(max_iter=5, random_state=0)
                ),
                make_csen(),
            ]
        ),
        "complex passing": Pipeline([ProxyTransformer(A, method="passing"), make_csen()]),
        "paper": Pipeline(
            [
                ProxyTransformer(A, method="lmmse"),
                Normalizer(),
                make_csen(architecture="csen2", loss="squared_error"),
            ]
        ),
        "complex inner": ConformalSupportEstimator(
            make_csen(sensing_matrix=A, architecture="osen1")
        ),
        "custom": make_csen(architecture=build_custom_network),
        "complex linear": Pipeline(
            [ProxyTransformer(A, method="correlation"), make_csen()]
        ),
    }[kind]
    X = y.reshape(300, 63) @ A.T
    estimator.fit(X, y.reshape(300, 7, 9))
    X = X[:9] + 0.05 * rng.normal(size=(9, 20))
    X[0] = 0
    rows = split_complex_parts(X) if "complex" in kind else X
    return estimator, rows.astype("float32"), estimator.predict_proba(X)


@pytest.mark.parametrize(
    "kind",
    [
        "learned",
        "passing",
        pytest.param("paper", marks=pytest.mark.slow),
        pytest.param("complex inner", marks=pytest.mark.slow),
        pytest.param("complex linear", marks=pytest.mark.slow),
    ],
)
def test_saved_keras_model_matches_predict_proba(kind, tmp_path):
    estimator, rows, expected = fit_test_case(kind)
    to_keras(estimator).save(tmp_path / "csen.keras")
    # Layers of this package are not registered, so loading one would fail.
    model = keras.saving.load_model(tmp_path / "csen.keras")
    assert_allclose(model.predict_on_batch(rows), expected, atol=5e-3)


@pytest.mark.parametrize(
    "kind", ["learned", "passing", "complex passing", "paper", "complex inner", "custom"]
)
def test_onnx_model_matches_predict_proba_without_skcsen_or_keras(
    kind, tmp_path, run_python
):
    if keras.backend.backend() != "jax":
        pytest.skip("Other backends need Keras's exporter for them.")
    estimator, rows, expected = fit_test_case(kind)
    to_onnx(estimator, tmp_path / "csen.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["csen.onnx"]
    np.save(tmp_path / "rows.npy", rows)
    run_python(
        """
        import sys
        sys.modules.update(skcsen=None, keras=None, jax=None)
        import numpy as np, onnxruntime
        session = onnxruntime.InferenceSession("csen.onnx")
        rows = np.load("rows.npy")
        batches = [session.run(None, {"measurements": x})[0] for x in (rows[:1], rows[1:])]
        np.save("result.npy", np.vstack(batches))
        """
    )
    assert_allclose(np.load(tmp_path / "result.npy"), expected, atol=1e-3)


def test_exported_model_applies_n_nonzero_coefs(blocks):
    _, X, y = blocks
    model = Pipeline(
        [ProxyTransformer(n_components=1), make_csen(n_nonzero_coefs=4, threshold=0.05)]
    )
    masks = model.fit(X, y).predict(X[:50])
    uncapped_counts = (model.predict_proba(X[:50]) > 0.05).sum(axis=1)
    assert uncapped_counts.max() > 4
    assert np.array_equal(masks.sum(axis=1), np.minimum(uncapped_counts, 4))
    result = to_keras(model).predict_on_batch(X[:50].astype("float32"))
    assert np.array_equal(result > 0.05, masks)


def test_export_rejects_unfitted_estimator_and_unsupported_step(blocks):
    _, X, y = blocks
    with pytest.raises(NotFittedError):
        to_keras(make_csen())
    with pytest.raises(TypeError, match="StandardScaler"):
        to_keras(Pipeline([StandardScaler(), make_csen()]).fit(X, y))
