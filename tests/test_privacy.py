"""Saved models and exports contain no atypical training signal, measurement or mask."""

import functools
import io
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from discovery import ESTIMATORS, get_fit_arguments, make_estimator
from sklearn.base import is_classifier

import skcsen
from skcsen.datasets import make_block_sparse

N_SAMPLES = 120
N_FEATURES = 64
N_MEASUREMENTS = 24
#: Random directions in N_MEASUREMENTS dimensions exceed this with probability 5e-13.
MAX_COSINE = 0.95
MATRIX = np.random.default_rng(0).normal(size=(N_MEASUREMENTS, N_FEATURES))
DICTIONARY = skcsen.dct_dictionary(N_FEATURES)

#: The scale of each copy of the atypical signal, and the relative noise on the copies.
VARIANTS = {
    "single": ([1], 0),
    "scaled_10": ([10], 0),
    "scaled_1000": ([1000], 0),
    "repeated": ([1] * 30, 0),
    "rescaled_copies": (np.geomspace(1, 100, 30), 0),
    "noisy_copies": ([10] * 30, 0.02),
}
#: Fits with few iterations do not converge, which does not affect what they store.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Dataset(NamedTuple):
    """Training data whose first sample is atypical."""

    X: np.ndarray
    y: np.ndarray


@functools.cache
def make_dataset(kind, variant):
    rng = np.random.default_rng(1)
    if kind == "sparse":
        y = make_block_sparse(N_SAMPLES, N_FEATURES, n_blocks=1, random_state=0)
    else:
        centres = rng.uniform(0, N_FEATURES, size=(2, N_SAMPLES, 1))
        y = np.exp(-(((np.arange(N_FEATURES) - centres) / 8) ** 2)).sum(axis=0)
    signal = rng.normal(size=N_FEATURES) * (rng.random(N_FEATURES) < 0.4)
    signal *= np.median(np.linalg.norm(y, axis=1)) / np.linalg.norm(signal)
    scales, noise = VARIANTS[variant]
    copies = np.outer(scales, signal)
    copies *= 1 + noise * rng.normal(size=copies.shape)
    y = np.vstack([copies, y])
    return Dataset(X=y @ MATRIX.T, y=y)


def collect_arrays(model):
    """Return every numeric array that pickling ``model`` writes."""
    arrays = []

    class ArrayCollector(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                arrays.append(np.asarray(value))
            return NotImplemented

    ArrayCollector(io.BytesIO()).dump(model)
    return arrays


def compute_max_cosine(arrays, target):
    """Return the largest cosine with ``target`` along any axis of its length."""
    cosines = [0.0]
    for array in arrays:
        for axis in np.flatnonzero(np.equal(array.shape, len(target))):
            vectors = np.moveaxis(array, axis, -1).reshape(-1, len(target)).astype(complex)
            vectors = vectors[np.isfinite(vectors).all(axis=1) & vectors.any(axis=1)]
            vectors /= np.abs(vectors).max(axis=1, keepdims=True)
            norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(target)
            cosines.extend(np.abs(vectors @ target) / norms)
    return max(cosines)


def find_leaks(model, signal, measurement):
    """Return a description of each form of the sample that ``model`` stores."""
    content = pickle.dumps(model)
    arrays = collect_arrays(model)
    targets = {
        "signal": signal,
        "measurement": measurement,
        "mask": signal != 0,
        "magnitudes": np.abs(signal),
        "squares": signal**2,
    }
    if signal.all():  # these would match any nearly constant vector
        del targets["mask"], targets["magnitudes"]
    leaks = []
    for name, target in targets.items():
        for dtype in {target.dtype, np.dtype(np.float32), np.dtype(np.float64)}:
            if target.astype(dtype).tobytes() in content:
                leaks.append(f"{name}: bytes as {dtype}")
        cosine = compute_max_cosine(arrays, target)
        if cosine > MAX_COSINE:
            leaks.append(f"{name}: cosine {cosine:.3f}")
    return leaks


def zero_second_moment_factor(model):
    """Zero ``Habits.factor``, the second moment that doc/deploying.md lists as exempt."""

    class FactorRemover(pickle.Pickler):
        def reducer_override(self, value):
            habits = getattr(value, "__dict__", {}).get("habits_")
            if habits is not None and habits.factor is not None:
                habits.factor = np.zeros_like(habits.factor)
            return NotImplemented

    FactorRemover(io.BytesIO()).dump(model)
    return model


def assert_no_leaks(model, dataset):
    assert find_leaks(zero_second_moment_factor(model), dataset.y[0], dataset.X[0]) == []


def make_pipeline(**proxy_parameters):
    proxy = make_estimator(skcsen.ProxyTransformer, **proxy_parameters)
    return skcsen.Pipeline([proxy, make_estimator(skcsen.CSENSupportEstimator, max_iter=1)])


@pytest.mark.parametrize("cls", [skcsen.SRCClassifier, skcsen.CRCClassifier])
def test_find_leaks_detects_samples_in_classifiers(cls):
    dataset = make_dataset("sparse", "single")
    model = make_estimator(cls).fit(dataset.X, np.arange(len(dataset.X)) % 3)
    assert "measurement: cosine 1.000" in find_leaks(model, dataset.y[0], dataset.X[0])


def test_find_leaks_detects_bytes_and_rescaled_copies_in_nested_state():
    X, y = make_dataset("sparse", "single")
    model = skcsen.MixturePrior()
    model.state_ = {"columns": [-3 * y.T[None].astype(np.float32)], "masks": y != 0}
    leaks = find_leaks(model, y[0], X[0])
    assert {"signal: cosine 1.000", "mask: bytes as bool"} <= set(leaks)


MIXTURE_MODELS = {
    "prior": lambda: make_estimator(skcsen.MixturePrior),
    "prior_n_components": lambda: make_estimator(skcsen.MixturePrior, n_components=100),
    "recovery": lambda: make_estimator(skcsen.MixtureRecovery, MATRIX),
    "recovery_one_component": lambda: make_estimator(
        skcsen.MixtureRecovery, n_components=1
    ),
    "proxy": lambda: make_estimator(skcsen.ProxyTransformer, n_components=30),
    "sensor": lambda: make_estimator(skcsen.LearnedSensor),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", ["sparse", "smooth"])
@pytest.mark.parametrize("name", MIXTURE_MODELS)
def test_moments_do_not_leak_training_data(name, kind, variant):
    dataset = make_dataset(kind, variant)
    model = MIXTURE_MODELS[name]()
    assert_no_leaks(model.fit(*get_fit_arguments(model, *dataset)), dataset)


@pytest.mark.parametrize("n_samples", [6, 15])
@pytest.mark.parametrize("n_components", [None, 5])
def test_small_training_set_does_not_leak_training_data(n_samples, n_components):
    X, y = make_dataset("smooth", "scaled_10")
    model = make_estimator(skcsen.MixtureRecovery, MATRIX, n_components=n_components)
    assert_no_leaks(model.fit(X[:n_samples], y[:n_samples]), Dataset(X=X, y=y))


@pytest.mark.parametrize("variant", ["single", "scaled_1000", "rescaled_copies"])
@pytest.mark.parametrize("matrix", [None, MATRIX], ids=["no_matrix", "matrix"])
def test_proxy_of_masks_does_not_leak_training_data(matrix, variant):
    dataset = make_dataset("sparse", variant)
    model = make_estimator(skcsen.ProxyTransformer, matrix, n_components=30)
    assert_no_leaks(model.fit(dataset.X, dataset.y != 0), dataset)


CASES = [("sparse", "scaled_1000"), ("smooth", "noisy_copies")]
#: The classifiers and a learned dictionary consist of training samples. A support prior
#: models how often each mask occurs, so it is tested only with a mask that occurs once.
ESTIMATOR_CASES = [
    (cls, *case)
    for cls in ESTIMATORS
    if not is_classifier(cls()) and cls is not skcsen.KSVD
    for case in (CASES[:1] if cls.__name__.endswith("SupportPrior") else CASES)
]


@pytest.mark.broad
@pytest.mark.parametrize(("cls", "kind", "variant"), ESTIMATOR_CASES)
def test_estimator_does_not_leak_training_data(cls, kind, variant):
    dataset = make_dataset(kind, variant)
    model = make_estimator(cls, MATRIX)
    assert_no_leaks(model.fit(*get_fit_arguments(model, *dataset)), dataset)


COMPOSITE_MODELS = {
    "pipeline": make_pipeline,
    "conformal": lambda: make_estimator(
        skcsen.ConformalSupportEstimator, estimator=make_pipeline()
    ),
    "passing_proxy": lambda: make_estimator(
        skcsen.ProxyTransformer,
        MATRIX,
        method="passing",
        prior=make_estimator(skcsen.MixturePrior),
    ),
    "vamp_joined": lambda: make_estimator(
        skcsen.VAMPRecovery,
        MATRIX,
        method="joined",
        prior=make_estimator(skcsen.MixturePrior),
    ),
    "vamp_boltzmann": lambda: make_estimator(
        skcsen.VAMPRecovery, MATRIX, prior=make_estimator(skcsen.BoltzmannSupportPrior)
    ),
    "vamp_dictionary": lambda: make_estimator(
        skcsen.VAMPRecovery, MATRIX, dictionary=DICTIONARY
    ),
    "map_omp_dictionary": lambda: make_estimator(
        skcsen.MapOMPRecovery, MATRIX, dictionary=DICTIONARY
    ),
    "lasso_rbm": lambda: make_estimator(
        skcsen.LassoRecovery, MATRIX, prior=make_estimator(skcsen.RBMSupportPrior)
    ),
    "estimated_matrix": lambda: make_estimator(skcsen.OMPRecovery),
}


@pytest.mark.broad
@pytest.mark.parametrize(("kind", "variant"), CASES)
@pytest.mark.parametrize("name", COMPOSITE_MODELS)
def test_composite_model_does_not_leak_training_data(name, kind, variant):
    dataset = make_dataset(kind, variant)
    model = COMPOSITE_MODELS[name]()
    assert_no_leaks(model.fit(*get_fit_arguments(model, *dataset)), dataset)


@pytest.mark.broad
@pytest.mark.parametrize(
    "cls",
    [
        skcsen.ProxyTransformer,
        skcsen.VAMPRecovery,
        skcsen.SBLRecovery,
        skcsen.LassoRecovery,
    ],
)
def test_snapshot_model_does_not_leak_training_data(cls):
    dataset = make_dataset("sparse", "scaled_1000")
    gains = np.random.default_rng(0).normal(size=(len(dataset.y), 3, 1))
    gains[:, 0] = 1
    model = make_estimator(cls, MATRIX).fit(
        gains * dataset.X[:, None], gains * dataset.y[:, None]
    )
    assert_no_leaks(model, dataset)


@pytest.mark.broad
def test_trained_sensor_does_not_leak_training_data():
    dataset = make_dataset("smooth", "noisy_copies")
    model = make_estimator(skcsen.LearnedSensor, max_iter=2).fit(dataset.y)
    assert model.n_iter_ > 1
    assert_no_leaks(model, dataset)


@pytest.mark.broad
@pytest.mark.parametrize("name", ["plug_and_play", "sensor"])
def test_image_model_does_not_leak_training_data(name):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(300, 16, 16)).cumsum(axis=1).cumsum(axis=2)
    # This image is invariant under the reflections that augment the training images.
    image = rng.normal(size=(16, 16))
    image = image + image[::-1]
    image = image + image[:, ::-1]
    image = image + image.T - 2 * image.mean()
    images[:60] = np.multiply.outer(np.geomspace(1, 1000, 60), image)
    matrix = rng.normal(size=(48, 256))
    y = images.reshape(len(images), -1)
    X = y @ matrix.T
    if name == "sensor":
        model = make_estimator(skcsen.LearnedSensor, block_shape=16).fit(images)
    else:
        model = make_estimator(
            skcsen.PlugAndPlayRecovery, matrix, prior=skcsen.ImagePrior()
        )
        assert model.set_params(n_layers=1, n_training_steps=1).fit(X, images).unrolled_
    assert_no_leaks(model, Dataset(X=X, y=y))


@pytest.mark.broad
@pytest.mark.parametrize("name", ["learned_proxy", "passing_proxy", "network_prior"])
def test_exports_do_not_leak_training_data(name, tmp_path):
    onnx = pytest.importorskip("onnx")
    X, y = make_dataset("sparse", "scaled_1000")
    if name == "network_prior":
        model = make_estimator(
            skcsen.VAMPRecovery, MATRIX, prior=make_estimator(skcsen.NetworkPrior)
        )
    else:
        model = make_pipeline(A=MATRIX, method=name.removesuffix("_proxy"))
    model.fit(X, y)
    keras_model = skcsen.to_keras(model, n_steps=2)
    assert find_leaks(keras_model.get_weights(), y[0], X[0]) == []
    skcsen.to_onnx(model, tmp_path / "model.onnx", n_steps=2)
    graph = onnx.load(tmp_path / "model.onnx").graph
    constants = [attribute.t for node in graph.node for attribute in node.attribute]
    tensors = [tensor for tensor in [*graph.initializer, *constants] if tensor.data_type]
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in tensors]
    assert any(N_FEATURES in array.shape for array in arrays)
    assert find_leaks(arrays, y[0], X[0]) == []
