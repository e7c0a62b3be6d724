"""A seeded generator of small recovery problems, and baseline methods to compare with."""

from inspect import signature
from typing import NamedTuple

import numpy as np
from scipy import fft
from sklearn.linear_model import RidgeCV
from sklearn.utils import get_tags

from skcsen import OMPRecovery
from skcsen.datasets import make_block_sparse, make_sparse_signals

MATRIX_KINDS = (
    *("Gaussian", "0/1", "DCT rows", "Fourier rows", "point samples", "blur", "steering"),
    *("unequal rows", "unequal columns", "ill-conditioned", "square", "tall"),
)
SIGNAL_KINDS = (
    *("sparse", "non-negative", "blocks", "heavy-tailed", "unequal loudness"),
    *("one huge atom", "smooth", "low rank", "on a baseline"),
)
# Kinds are sampled uniformly, so a repeated entry has a higher probability.
NOISE_KINDS = ("none", "white", "white", "unequal", "common", "offset", "quantised")
TRAINING_KINDS = (
    *("clean", "tiny", "repeats", "mostly silent", "sorted", "bad values", "quieter"),
    *("louder", "none", "none", "none", "none"),
)
N_TEST = 40


class Problem(NamedTuple):
    """A sensing matrix with training and test data; ``y_train`` is None if unsupervised."""

    kinds: dict[str, str]
    A: np.ndarray
    X_train: np.ndarray
    y_train: np.ndarray | None
    X_test: np.ndarray
    y_test: np.ndarray


def draw_matrix(kind, n_features, rng):
    """Return a random sensing matrix; ``kind`` is one of ``MATRIX_KINDS``."""
    n_compressed = int(n_features * rng.uniform(0.35, 0.6))
    n_rows = {"square": n_features, "tall": 3 * n_features // 2}.get(kind, n_compressed)
    gaussian = rng.normal(size=(n_rows, n_features))
    row_indices = np.sort(rng.permutation(max(n_rows, n_features))[:n_rows])
    match kind:
        case "0/1":
            return 1.0 * (gaussian > 0)
        case "DCT rows":
            return fft.dct(np.eye(n_features), norm="ortho", axis=0)[row_indices]
        case "Fourier rows":
            return fft.fft(np.eye(n_features))[row_indices]
        case "point samples":
            return np.eye(n_features)[row_indices]
        case "blur":
            centres = np.linspace(0, n_features - 1, n_rows)
            offsets = centres[:, None] - np.arange(n_features)
            return np.exp(-0.5 * (offsets / rng.uniform(1, 3)) ** 2)
        case "steering":
            angles = np.linspace(-np.pi / 3, np.pi / 3, n_features)
            return np.exp(1j * np.pi * np.outer(np.arange(n_rows // 2), np.sin(angles)))
        case "unequal rows":
            return gaussian * np.logspace(0, -3, n_rows)[:, None]
        case "unequal columns":
            return gaussian * rng.permutation(np.logspace(0, -2, n_features))
        case "ill-conditioned":
            U, _, Vh = np.linalg.svd(gaussian, full_matrices=False)
            return U * np.logspace(0, -3, n_rows) @ Vh
    return gaussian


def draw_signals(kind, n_rows, n_features, sparsity, is_complex, rng):
    """Return random signals; ``kind`` is one of ``SIGNAL_KINDS``."""
    components = [1, 1j] if is_complex else [1]

    def draw_normal(*shape):
        return rng.normal(size=(*shape, len(components))) @ components

    shape = (n_rows, n_features)
    masks = make_sparse_signals(*shape, n_nonzero_coefs=sparsity, random_state=rng) != 0
    sparse = masks * draw_normal(*shape)
    match kind:
        case "non-negative":
            return np.abs(sparse)
        case "blocks":
            block_length = sparsity // 2 + 1
            blocks = make_block_sparse(*shape, block_length=block_length, random_state=rng)
            return (blocks != 0) * draw_normal(*shape)
        case "heavy-tailed":
            return sparse / np.abs(rng.normal(size=masks.shape))
        case "unequal loudness":
            return sparse * 10 ** rng.uniform(-2, 1, (n_rows, 1))
        case "one huge atom":
            amplitudes = 100 * draw_normal(n_rows, 1)
            is_dominant = np.arange(n_features) == rng.integers(n_features)
            return sparse + amplitudes * is_dominant
        case "smooth":
            return draw_normal(*shape).cumsum(axis=1)
        case "low rank":
            low_rank = draw_normal(n_rows, sparsity) @ draw_normal(sparsity, n_features)
            return low_rank + 0.01 * draw_normal(*shape)
        case "on a baseline":
            return sparse + 5 * (1 + np.sin(np.arange(n_features) / 7))
    return sparse


def draw_noise_model(kind, X_clean, rng):
    """Return a function that adds noise, 5 to 60 dB below the variance of ``X_clean``."""
    centred = X_clean - X_clean.mean(axis=0)
    signal_variance = np.median(np.mean(np.abs(centred) ** 2, axis=1))
    noise_std = np.sqrt(signal_variance / 10 ** rng.uniform(0.5, 6))
    n_measurements = X_clean.shape[1]
    components = np.array([1, 1j]) / np.sqrt(2) if np.iscomplexobj(X_clean) else np.ones(1)
    noise_scales = np.ones(n_measurements)
    offsets = 0
    if kind == "unequal":
        noise_scales[rng.permutation(n_measurements)[:2]] = 100
    if kind == "offset":
        offsets = np.sqrt(signal_variance) * rng.normal(size=n_measurements)

    def add_noise(X):
        white_noise = noise_std * rng.normal(size=(*X.shape, len(components))) @ components
        if kind == "quantised":
            return np.round(X / (3 * noise_std)) * 3 * noise_std
        common_mode = 30 * noise_std * rng.normal(size=(len(X), 1)) * (kind == "common")
        if kind == "none":
            return X
        return X + noise_scales * white_noise + offsets + common_mode

    return add_noise


def draw_problem(seed, index):
    """Return the random ``Problem`` that ``seed`` and ``index`` determine."""
    rng = np.random.default_rng([seed, index])
    choices = {
        "matrix": MATRIX_KINDS,
        "signals": SIGNAL_KINDS,
        "noise": NOISE_KINDS,
        "training": TRAINING_KINDS,
    }
    kinds = {factor: str(rng.choice(values)) for factor, values in choices.items()}
    training_kind = kinds["training"]
    n_features = int(rng.choice([40, 64, 100]))
    A = draw_matrix(kinds["matrix"], n_features, rng) * 10 ** rng.uniform(-2, 2)
    is_complex = np.iscomplexobj(A) and rng.random() < 0.7
    n_train = 12 if training_kind == "tiny" else 300
    sparsity = max(2, min(A.shape) // 7)
    signals = draw_signals(
        kinds["signals"], n_train + N_TEST, n_features, sparsity, is_complex, rng
    )
    y_test, y_train = np.split(signals * 10 ** rng.uniform(-2, 2), [N_TEST])
    add_noise = draw_noise_model(kinds["noise"], y_test @ A.T, rng)
    match training_kind:
        case "repeats":
            y_train = np.repeat(y_train[:60], 5, axis=0)
        case "mostly silent":
            y_train = y_train * (rng.random((n_train, 1)) < 0.15)
        case "sorted":
            y_train = y_train[np.argsort(np.linalg.norm(y_train, axis=1))]
        case "quieter" | "louder":
            y_train = y_train * (0.1 if training_kind == "quieter" else 10)
    X_train = add_noise(y_train @ A.T)
    if training_kind == "bad values":
        X_train.flat[rng.permutation(X_train.size)[:3]] = 100 * X_train.std()
    if training_kind == "none":
        y_train = None
    return Problem(kinds, A, X_train, y_train, add_noise(y_test @ A.T), y_test)


def compute_median_snr(signals, estimates):
    """Return the median SNR in dB relative to the mean-centred signals, capped at 35."""
    centred_norms = np.linalg.norm(signals - signals.mean(axis=0), axis=1)
    error_norms = np.linalg.norm(signals - estimates, axis=1)
    snr = 20 * np.log10(centred_norms / error_norms.clip(1e-300))
    return min(35.0, float(np.median(snr)))


def stack_real_imaginary(array):
    """Concatenate the real and imaginary parts of ``array`` along its columns."""
    return np.hstack([array.real, array.imag])


def score_baselines(problem):
    """Return the median SNR of the pseudo-inverse, OMP and, given ``y_train``, ridge."""
    _, A, X_train, y_train, X_test, y_test = problem
    estimates = {
        "pseudo-inverse": X_test @ np.linalg.pinv(A).T,
        "OMP": OMPRecovery(A).fit(X_train, y_train).predict(X_test),
    }
    if y_train is not None:
        inputs = stack_real_imaginary(X_train)
        penalties = (np.var(inputs) or 1) * np.logspace(-6, 4, 11)
        ridge = RidgeCV(penalties).fit(inputs, stack_real_imaginary(y_train))
        real, imaginary = np.hsplit(ridge.predict(stack_real_imaginary(X_test)), 2)
        estimates["ridge"] = real + 1j * imaginary
    return {name: compute_median_snr(y_test, y_pred) for name, y_pred in estimates.items()}


class Trial(NamedTuple):
    """The result of one solver on one problem. Counts are 0 without ``return_std``."""

    kinds: dict[str, str]
    snr_deficit: float  # SNR of the best baseline minus SNR of the solver, in dB
    n_failed: int = 0  # rows with a relative error over 0.1
    n_overconfident: int = 0  # failed rows whose error norm exceeds 5 times the std norm
    n_active: int = 0  # non-zero coefficients, if the signals are sparse
    n_covered: int = 0  # active coefficients inside their 90% interval
    n_confident: int = 0  # coefficients with a support probability over 0.99
    n_confident_active: int = 0  # confident coefficients that are non-zero


def run_trial(solver_class, problem):
    """Evaluate a solver with default parameters; return None if it requires missing y."""
    kinds, A, X_train, y_train, X_test, y_test = problem
    solver = solver_class(A)
    if y_train is None and get_tags(solver).target_tags.required:
        return None
    if "random_state" in solver.get_params():
        solver.set_params(random_state=0)
    baseline_snr = max(score_baselines(problem).values())
    solver.fit(X_train, y_train)
    if "return_std" not in signature(solver.predict).parameters:
        solver_snr = compute_median_snr(y_test, solver.predict(X_test))
        return Trial(kinds, baseline_snr - solver_snr)
    y_pred, stds = solver.predict(X_test, return_std=True)
    error_norms = np.linalg.norm(y_pred - y_test, axis=1)
    is_failed = error_norms > 0.1 * np.linalg.norm(y_test, axis=1)
    is_overconfident = is_failed & (error_norms > 5 * np.linalg.norm(stds, axis=1))
    masks = [is_failed, is_overconfident]
    is_active = y_test != 0
    if is_active.mean() < 0.5:
        masks += [is_active, is_active & (np.abs(y_pred - y_test) <= 1.645 * stds)]
        if hasattr(solver, "predict_proba"):
            is_confident = solver.predict_proba(X_test) > 0.99
            masks += [is_confident, is_confident & is_active]
    snr_deficit = baseline_snr - compute_median_snr(y_test, y_pred)
    return Trial(kinds, snr_deficit, *map(np.count_nonzero, masks))
