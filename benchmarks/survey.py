"""Time every estimator's ``fit`` and methods against a baseline, largest ratio first.

Methods are timed on one row, a small batch and a large batch, in three dtypes. The baseline
solves the same problem if such a library exists, and is otherwise the closest alternative.
All methods of an estimator are compared with the baseline's one method. If the baseline has
no training, ``fit`` is compared with its prediction on the training rows. Both use two
threads. The ratio is skcsen's time over the baseline's, and the scores give their accuracy.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import spams
from common import measure_seconds, print_header, print_row, solve_lasso_fista, time_call
from skimage.restoration import denoise_nl_means, denoise_tv_chambolle
from sklearn.decomposition import PCA, MiniBatchDictionaryLearning
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import BernoulliNB
from sklearn.neural_network import BernoulliRBM, MLPClassifier, MLPRegressor
from sklearn.random_projection import GaussianRandomProjection
from sklearn.svm import SVC

import skcsen
from skcsen.datasets import make_block_sparse, make_dead_leaves

N_MEASUREMENTS = 54
N_FEATURES = 150
N_TRAIN = 1500
BATCH_SIZES = (1, 40, 1500)
IMAGE_SIZE = 72
IMAGE_SHAPE = (IMAGE_SIZE, IMAGE_SIZE)
IMAGE_BATCH_SIZES = (1, 4)
DTYPES = ["float32", "float64", "complex128"]
METHODS = ["predict", "predict_proba", "predict_support", "predict_power", "transform"]
METHODS += ["decision_function", "score_samples", "denoise", "inverse_transform"]

# A baseline is a function that takes A and the training data and returns a predictor.


def wrap_estimator(estimator, method_name):
    """Return a baseline that fits ``estimator`` and returns its bound ``method_name``."""
    return lambda A, *training_data: getattr(estimator.fit(*training_data), method_name)


def wrap_denoiser(denoise):
    """Return a baseline that applies ``denoise`` to the magnitude of each image."""
    return lambda A, *_: lambda images: [denoise(abs(image)) for image in images]


def view_as_real(rows):
    """Return ``rows`` with real and imaginary parts interleaved, for scikit-learn."""
    return rows.view(rows.real.dtype)


def build_omp(A, X, y):
    if np.iscomplexobj(A):
        return build_lasso(A, X, y)
    return lambda X: spams.omp(
        X.T,
        np.asfortranarray(A),
        L=N_MEASUREMENTS // 2,
        eps=2e-4 * N_MEASUREMENTS,
        lambda1=0.0,
        numThreads=2,
    ).T.toarray()


def build_lasso(A, X, y):
    if np.iscomplexobj(A):
        return partial(solve_lasso_fista, A, alpha=0.01, n_steps=200)
    A_fortran = np.asfortranarray(A)
    return lambda X: spams.lasso(X.T, D=A_fortran, lambda1=0.01, numThreads=2).T.toarray()


def fit_ridge(A, X, y):
    gram = X.conj().T @ X + np.eye(N_MEASUREMENTS, dtype=np.float32)
    weights = np.linalg.solve(gram, X.conj().T @ y)
    return lambda X: X @ weights


def fit_mlp(A, X, y):
    classifier = MLPClassifier(256, max_iter=30, random_state=0)
    return classifier.fit(view_as_real(X), y != 0).predict


def fit_naive_bayes(A, y):
    return BernoulliNB().fit(abs(y), np.zeros(len(y))).predict_joint_log_proba


def fit_autoencoder(A, y):
    regressor = MLPRegressor(hidden_layer_sizes=256, max_iter=30)
    return regressor.fit(view_as_real(y), view_as_real(y)).predict


def build_landweber_tv(A, X):
    """Return a predictor that alternates Landweber steps and total variation denoising."""

    def recover_image(x):
        image = np.zeros(IMAGE_SHAPE)
        for _ in range(30):
            update = A.apply_adjoint(x - A.apply(image[None])).real.reshape(image.shape)
            image = denoise_tv_chambolle(image + update, weight=0.02)
        return image.ravel()

    return lambda X: np.array([recover_image(x) for x in X])


fit_svm = wrap_estimator(SVC(), "predict")
fit_rbm = wrap_estimator(BernoulliRBM(64, n_iter=20), "score_samples")
fit_mixture = wrap_estimator(GaussianMixture(16), "predict_proba")
fit_dictionary = wrap_estimator(
    MiniBatchDictionaryLearning(N_FEATURES, max_iter=5), "transform"
)
fit_random_projection = wrap_estimator(GaussianRandomProjection(37), "transform")
fit_pca = wrap_estimator(PCA(37), "transform")
#: (kind of training data, baseline), keyed by estimator name.
CASES = {
    "OMPRecovery": ("supervised", build_omp),
    "CoSaMPRecovery": ("supervised", build_omp),
    "MapOMPRecovery": ("supervised", build_omp),
    **{
        f"{name}Recovery": ("supervised", build_lasso)
        for name in ("Lasso", "VAMP", "SBL", "TreeBCS", "LAMP", "Mixture")
    },
    "ProxyTransformer": ("supervised", fit_ridge),
    "CSENSupportEstimator": ("supervised", fit_mlp),
    "ConformalSupportEstimator": ("supervised", fit_mlp),
    **{f"{name}Classifier": ("labels", fit_svm) for name in ("CRC", "SRC", "CSEN")},
    "IndependentSupportPrior": ("signals", fit_naive_bayes),
    **{f"{name}SupportPrior": ("signals", fit_rbm) for name in ("Boltzmann", "RBM", "DBN")},
    "MixturePrior": ("signals", fit_mixture),
    "NetworkPrior": ("signals", fit_autoencoder),
    "KSVD": ("signals", fit_dictionary),
    "CompressiveSensor": ("signals", fit_random_projection),
    "LearnedSensor": ("signals", fit_pca),
    "TotalVariationPrior": ("images", wrap_denoiser(denoise_tv_chambolle)),
    "ImagePrior": ("images", wrap_denoiser(denoise_nl_means)),
    "PlugAndPlayRecovery": ("kspace", build_landweber_tv),
}
#: Their default max_iter takes minutes; network_prior.py and learning.py time that.
PARAM_OVERRIDES = {"NetworkPrior": {"max_iter": 100}, "LearnedSensor": {"max_iter": 100}}


def make_problem(kind, dtype):
    """Return a sensing matrix or operator, training data, test data and batch sizes."""
    if kind in ("images", "kspace"):
        images = make_dead_leaves(5, IMAGE_SIZE, random_state=0)
        y = images.reshape(5, *IMAGE_SHAPE).astype(dtype)
        A = skcsen.FourierOperator(skcsen.radial_mask(IMAGE_SHAPE, 0.3))
        X = A.apply(y) if kind == "kspace" else y
        return A, (X[:1],), (X[1:], y[1:].reshape(4, -1)), IMAGE_BATCH_SIZES
    rng = np.random.default_rng(0)
    y = make_block_sparse(N_TRAIN + BATCH_SIZES[-1], N_FEATURES, random_state=0)
    A = rng.standard_normal((N_MEASUREMENTS, N_FEATURES))
    if dtype == "complex128":
        A = A * np.exp(2j * np.pi * rng.random(A.shape))
        y = y * np.exp(2j * np.pi * rng.random(y.shape))
    A = A.astype(dtype)
    y = y.astype(dtype)
    A /= np.linalg.norm(A, axis=0)
    X = y @ A.T + rng.normal(0, 0.01, (len(y), N_MEASUREMENTS)).astype(np.float32)
    labels = abs(y).argmax(axis=1) // 30
    arrays = {"supervised": (X, y), "labels": (X, labels), "signals": (y,)}[kind]
    training_data = tuple(array[:N_TRAIN] for array in arrays)
    test_data = tuple(array[N_TRAIN:] for array in arrays)
    return A, training_data, test_data, BATCH_SIZES


def measure_fastest_call(function, *args):
    """Return the minimum seconds of two to five calls; the first may compile."""
    times = []
    deadline = time.perf_counter() + 0.5
    while len(times) < 2 or (len(times) < 5 and time.perf_counter() < deadline):
        times.append(measure_seconds(function, *args))
    return min(times)


def format_score(y, y_pred):
    """Return the accuracy of labels or masks, or the mean SNR of signals in dB."""
    if y_pred.dtype.kind in "bi":
        expected = y if y_pred.ndim == 1 else y != 0
        return f"{np.mean(y_pred == expected):.3f}"
    return f"{skcsen.metrics.reconstruction_snr(y, y_pred, average=False).mean():.1f}"


def benchmark_estimator(name, dtype):
    """Yield the time ratio and the other table cells of each method and batch size."""
    kind, baseline = CASES[name]
    A, training_data, test_data, batch_sizes = make_problem(kind, dtype)
    X_train = training_data[0]
    model = getattr(skcsen, name)(**PARAM_OVERRIDES.get(name, {}))
    if name.startswith("Conformal"):
        model.set_params(estimator=skcsen.CSENSupportEstimator(A, random_state=0))
    params = {"sensing_matrix": A, "random_state": 0, "n_jobs": 2}
    model.set_params(**{k: v for k, v in params.items() if hasattr(model, k)})
    try:
        seconds = measure_fastest_call(model.fit, *training_data)
    except ValueError as error:
        # Skip estimators that reject complex input; the message may be capitalised.
        if "omplex" not in str(error):
            raise
        return
    requires_real_input = kind in ("labels", "signals") or baseline is fit_mlp
    convert_input = view_as_real if requires_real_input else np.asarray
    predict_baseline, baseline_seconds = time_call(
        baseline, A, convert_input(X_train), *training_data[1:]
    )
    scores = ("", "")
    if hasattr(model, "predict"):
        X, y = (array[: batch_sizes[1]] for array in test_data)
        scores = (
            format_score(y, model.predict(X)),
            format_score(y, predict_baseline(convert_input(X))),
        )
    if baseline in (build_omp, build_lasso, build_landweber_tv) or kind == "images":
        # These baselines have no training, so time their prediction on X_train instead.
        baseline_seconds = measure_seconds(predict_baseline, X_train)
    yield seconds / baseline_seconds, name, dtype, "fit", len(X_train), seconds, *scores
    for size in batch_sizes:
        X = test_data[0][:size]
        baseline_seconds = measure_fastest_call(predict_baseline, convert_input(X))
        for method in filter(partial(hasattr, model), METHODS):
            method_args = [model.transform(X) if method == "inverse_transform" else X]
            if method == "denoise":
                method_args.append(0.01)  # noise variance
            seconds = measure_fastest_call(getattr(model, method), *method_args)
            yield seconds / baseline_seconds, name, dtype, method, size, seconds, *scores


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--estimators", nargs="+", default=list(CASES), choices=CASES)
parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
args = parser.parse_args()
warnings.filterwarnings("ignore", module="sklearn")
results = []
for name in args.estimators:
    for dtype in args.dtypes:
        results.extend(benchmark_estimator(name, dtype))
print_header("ratio", "estimator", "type", "method", "rows", "ms", "score", "the peer's")
for ratio, *cells, seconds, score, baseline_score in sorted(results, reverse=True):
    print_row(f"{ratio:.2f}", *cells, f"{1000 * seconds:.2f}", score, baseline_score)
