"""Shared benchmark utilities: datasets, sensing matrices, timing and Markdown tables."""

import functools
import time
from pathlib import Path

import joblib
import numpy as np
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.frozen import FrozenEstimator

from skcsen import (
    BoltzmannSupportPrior,
    DBNSupportPrior,
    IndependentSupportPrior,
    NetworkPrior,
    RBMSupportPrior,
)
from skcsen.datasets import fetch_bsd, fetch_mitbih_ecg, fetch_mnist
from skcsen.metrics import reconstruction_snr

PRIOR_CACHE_DIRECTORY = Path("build/priors")


@functools.cache
def load_mnist_split(dtype=np.float32):
    """Return 50,000 training, 10,000 validation and 10,000 test digits, in [0, 1]."""
    return np.split(fetch_mnist().data.astype(dtype) / 255, [50_000, 60_000])


def make_gaussian_matrix(rate, n_features, seed=0, dtype=np.float32):
    """Return ``m = int(rate * n_features)`` rows of independent N(0, 1/m) entries."""
    n_measurements = int(rate * n_features)
    entries = np.random.default_rng(seed).standard_normal((n_measurements, n_features))
    return (entries / np.sqrt(n_measurements)).astype(dtype)


def add_noise(X, variance, seed=1):
    """Add white Gaussian noise of the same ``variance`` to every row of ``X``."""
    noise = np.random.default_rng(seed).standard_normal(X.shape) * np.sqrt(variance)
    return X + noise.astype(X.dtype)


def add_noise_at_snr(X, snr, seed=1):
    """Add white Gaussian noise to each row of ``X``, ``snr`` dB below that row's power."""
    noise_std = np.sqrt(np.mean(X**2, axis=1, keepdims=True) / 10 ** (snr / 10))
    noise = noise_std * np.random.default_rng(seed).standard_normal(X.shape)
    return X + noise.astype(X.dtype)


def solve_lasso_fista(A, X, alpha, n_steps):
    """Return real or complex lasso coefficients, by batched FISTA with adaptive restart."""
    step_size = 1 / np.linalg.norm(A, 2) ** 2
    scaled_adjoint = step_size * A.conj()
    threshold = X.real.dtype.type(step_size * alpha)
    codes = np.zeros((len(X), A.shape[1]), X.dtype)
    extrapolated = codes
    steps_since_restart = np.zeros((len(X), 1), threshold.dtype)
    for _ in range(n_steps):
        values = extrapolated + (X - extrapolated @ A.T) @ scaled_adjoint
        new_codes = values * (1 - threshold / np.maximum(np.abs(values), threshold))
        update = new_codes - codes
        # Reset the momentum of rows whose update opposes the proximal gradient step.
        alignment = np.einsum("ij,ij->i", (new_codes - extrapolated).conj(), update).real
        steps_since_restart = (steps_since_restart + 1) * (alignment >= 0)[:, None]
        momentum = steps_since_restart / (steps_since_restart + 3)
        codes = new_codes
        extrapolated = new_codes + momentum * update
    return codes


def time_call(function, *args, **kwargs):
    """Call ``function`` and return its result and the elapsed wall time in seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def measure_seconds(function, *args, **kwargs):
    """Call ``function`` and return only the elapsed wall time in seconds."""
    return time_call(function, *args, **kwargs)[1]


def measure_min_seconds(*functions, repeats=3):
    """Return each function's minimum wall time over ``repeats`` calls, after a warm-up.

    Calls are interleaved, so that all functions are timed under the same system load.
    """

    def measure_after_pause(function):
        # The previous call's worker threads busy-wait briefly and would occupy a core.
        time.sleep(0.2)
        return measure_seconds(function)

    for function in functions:
        function()
    seconds = [list(map(measure_after_pause, functions)) for _ in range(repeats)]
    return np.min(seconds, axis=0)


def print_header(*column_names):
    """Print the header of a Markdown table."""
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells):
    """Print one row of a Markdown table, with floats rounded to three decimals."""
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def load_bsd_patches(dtype=np.float32, patch_size=8, patches_per_image=(144, 40)):
    """Return flattened patches of 350 training and 50 test images, with values in 0..255.

    ``patches_per_image`` holds the counts for the training and the test images.
    """
    bsd = fetch_bsd()
    n_train_patches, n_test_patches = patches_per_image

    def extract_patches(images, n_patches):
        patches = [
            extract_patches_2d(
                image, (patch_size, patch_size), max_patches=n_patches, random_state=seed
            )
            for seed, image in enumerate(images)
        ]
        return np.vstack(patches).reshape(-1, patch_size**2).astype(dtype)

    return (
        extract_patches(bsd.train_images[:350], n_train_patches),
        extract_patches(bsd.test_images[:50], n_test_patches),
    )


def load_ecg_windows(dtype=np.float32):
    """Return 256-sample windows: all of 35 training patients, 50 of each of 10 others."""
    signals = fetch_mitbih_ecg().signals.astype(dtype)
    windows = signals[:, : signals.shape[1] // 256 * 256].reshape(len(signals), -1, 256)
    return windows[:35].reshape(-1, 256), windows[35:, :50].reshape(-1, 256)


def compute_recovery_rate(signals, estimates):
    """Return the fraction of rows whose relative error is at most 0.1."""
    return float(np.mean(reconstruction_snr(signals, estimates, average=False) >= 20))


def load_mnist_prior(name):
    """Return a frozen prior fitted on the training digits, cached in ``build/priors``."""
    path = PRIOR_CACHE_DIRECTORY / f"{name}.joblib"
    if not path.exists():
        prior, n_rows = {
            "independent": (IndependentSupportPrior(), 50_000),
            "Boltzmann": (BoltzmannSupportPrior(weight_decay=16.0), 15_000),
            "network": (NetworkPrior(), 50_000),
            "RBM": (RBMSupportPrior(), 50_000),
            "DBN": (DBNSupportPrior(), 50_000),
        }[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        digits = 255 * load_mnist_split()[0][:n_rows]
        joblib.dump(prior.set_params(random_state=0).fit(digits), path)
    return FrozenEstimator(joblib.load(path))


def make_mnist_problem(rate, n_test=1000):
    """Return ``A``, ``(X_train, y_train)`` and ``(X_test, y_test)`` for MNIST.

    Pixel values are in 0..255, and the noise variance is 1.2.
    """
    A = make_gaussian_matrix(rate, 784)
    train, _, test = load_mnist_split()
    y_train = 255 * train
    y_test = 255 * test[:n_test]
    X_train = add_noise(y_train @ A.T, 1.2, seed=1)
    X_test = add_noise(y_test @ A.T, 1.2, seed=2)
    return A, (X_train, y_train), (X_test, y_test)


def save_figure(figure, name):
    """Save ``figure`` as ``doc/images/<name>.png``."""
    figure.savefig(Path(__file__).parents[1] / "doc/images" / f"{name}.png", dpi=80)
