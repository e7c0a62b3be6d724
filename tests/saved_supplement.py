"""Fitted models whose state the cases in ``saved_models.py`` do not cover.

``python tests/saved_supplement.py 2``, run with commit e4891b4 on Python 3.11 and
SciPy 1.17, wrote the files ``saved/format2_*``.
"""

import sys
import warnings
import zipfile

import joblib
import numpy as np
from discovery import make_estimator
from saved_models import SAVED_DIRECTORY, compute_outputs
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import skcsen
from skcsen.datasets import make_activity_frames, make_block_sparse, make_dead_leaves

TEST_ROW_COUNT = 6


def generate_row_problems():
    """Yield a name, an estimator, its data, and whether ``fit`` receives ``y``."""
    rng = np.random.default_rng(0)
    A = rng.normal(size=(20, 40))
    y = make_block_sparse(106, 40, n_blocks=1, block_length=4, random_state=0)

    def measure(signals, matrix=A, noise_std=0.02):
        noise = rng.normal(0, noise_std, (len(signals), len(matrix)))
        return signals @ matrix.T + noise, signals

    # With zero-mean rows, a constant baseline is in the null space of the matrix.
    zero_mean_matrix = A - A.mean(axis=1, keepdims=True)
    smooth_signals = 0.3 * rng.normal(size=y.shape).cumsum(axis=1)
    rounded = np.round(4 * y @ A.T) / 4
    with_nan = np.where(rng.random((len(y), len(A))) < 0.1, np.nan, y @ A.T)
    for cls in (
        skcsen.VAMPRecovery,
        skcsen.SBLRecovery,
        skcsen.MapOMPRecovery,
        skcsen.MixtureRecovery,
    ):
        name = cls.__name__
        baseline_data = measure(smooth_signals + 10, zero_mean_matrix)
        if cls is not skcsen.MapOMPRecovery:  # sparse codes cannot represent a baseline
            yield (
                f"{name}, baseline",
                make_estimator(cls, zero_mean_matrix),
                baseline_data,
                True,
            )
        yield f"{name}, rounding", make_estimator(cls, A), (rounded, y), True
        yield (
            f"{name}, few rows",
            make_estimator(cls, A),
            measure(smooth_signals[:46]),
            True,
        )
    yield "missing values", make_estimator(skcsen.VAMPRecovery, A), (with_nan, y), True
    yield (
        "missing values, lasso",
        make_estimator(skcsen.LassoRecovery, A),
        (with_nan, y),
        False,
    )
    yield (
        "unsupervised rounding",
        make_estimator(skcsen.VAMPRecovery, A),
        (rounded, y),
        False,
    )

    B = rng.choice([-1.0, 1.0], size=(160, 256))
    dct = skcsen.DCTOperator(256)
    magnitudes = np.arange(3, 259) ** -1.05
    codes = rng.permuted(rng.choice([-1, 1], size=(26, 256)) * magnitudes, axis=1)
    compressible_data = measure(dct.apply_adjoint(codes), B, noise_std=0.0)
    for cls in (skcsen.VAMPRecovery, skcsen.SBLRecovery):
        model = make_estimator(cls, B, dictionary=dct)
        yield f"{cls.__name__}, compressible", model, compressible_data, False

    dct = skcsen.dct_dictionary(40)
    codes = rng.normal(size=(206, 40)) * (rng.random((206, 40)).argsort(axis=1) < 3)
    yield (
        "selected dictionary",
        make_estimator(skcsen.VAMPRecovery, A),
        measure(codes @ dct),
        True,
    )

    sparse_matrix = sparse.csr_array(A * (rng.random(A.shape) < 0.5))
    model = skcsen.OMPRecovery(sparse_matrix)
    yield "sparse matrix", model, measure(y, sparse_matrix.toarray()), False
    boltzmann = make_estimator(skcsen.BoltzmannSupportPrior)
    yield "Boltzmann prior", skcsen.MapOMPRecovery(A, prior=boltzmann), measure(y), True


def generate_snapshot_problems():
    """Yield snapshot problems whose ``y`` is signals, masks or omitted."""
    X, gains, pilots = make_activity_frames(
        86, 24, n_measurements=10, n_antennas=3, random_state=0
    )
    masks = gains.any(axis=1)
    for cls in (
        skcsen.VAMPRecovery,
        skcsen.SBLRecovery,
        skcsen.MapOMPRecovery,
        skcsen.OMPRecovery,
        skcsen.LassoRecovery,
    ):
        yield f"{cls.__name__}, snapshots", make_estimator(cls, pilots), (X, gains), True
    rbm = make_estimator(skcsen.RBMSupportPrior)
    model = make_estimator(skcsen.VAMPRecovery, pilots, prior=rbm)
    yield "snapshots, masks", model, (X, masks), True
    yield (
        "snapshots, unsupervised",
        make_estimator(skcsen.VAMPRecovery, pilots),
        (X, gains),
        False,
    )
    proxy = make_estimator(skcsen.ProxyTransformer, pilots)
    pipeline = skcsen.Pipeline([proxy, make_estimator(skcsen.CSENSupportEstimator)])
    yield "snapshots, pipeline", pipeline, (X, masks), True


def make_operators():
    """Return one instance of each public operator, by class name."""
    rng = np.random.default_rng(0)
    shape = (16, 16)
    mask = skcsen.variable_density_mask(shape, 0.5, random_state=0)
    operators = [
        skcsen.BlockOperator(rng.normal(size=(8, 16)), shape, 4),
        skcsen.ConvolutionOperator(rng.random((3, 3)), shape, stride=2),
        skcsen.DCTOperator(shape),
        skcsen.FourierOperator(mask),
        skcsen.HadamardOperator(shape, skcsen.hadamard_order(shape)[:128]),
        skcsen.SamplingOperator(mask),
        skcsen.WaveletOperator(shape, "db2"),
    ]
    return {type(operator).__name__: operator for operator in operators}


def generate_operator_problems():
    """Yield problems for solvers whose matrix or dictionary is an operator."""
    operators = make_operators()
    wavelets = operators.pop("WaveletOperator")
    cosines = operators.pop("DCTOperator")
    y = make_dead_leaves(12, 16, random_state=0).reshape(12, -1)
    for name, operator in operators.items():
        dictionary = wavelets if name == "FourierOperator" else cosines
        model = skcsen.LassoRecovery(operator, dictionary, alpha=0.01, real=True)
        yield name, model, (operator.apply(y), y), False


def generate_scipy_operator_problems():
    """Yield problems whose sensing matrix is an instance of a SciPy operator class."""
    rng = np.random.default_rng(0)
    matrix = aslinearoperator(rng.normal(size=(16, 32)))
    sampling = skcsen.SamplingOperator(np.arange(32) % 3 > 0)
    y = make_block_sparse(12, 32, n_blocks=1, block_length=2, random_state=0)
    for name, operator in {
        "matrix": matrix,
        "adjoint": aslinearoperator(rng.normal(size=(32, 16))).H,
        "sum": matrix + 2 * matrix,
        "product": sampling @ skcsen.DCTOperator(32).T,
    }.items():
        yield name, skcsen.OMPRecovery(operator), (y @ operator.T, y), False


def fit_problems(*problems):
    """Return each fitted model by name, with its test rows and its outputs for them."""
    cases = {}
    for name, model, data, is_supervised in problems:
        train_data = [array[TEST_ROW_COUNT:] for array in data[: 1 + is_supervised]]
        test_data = [np.array(array[:TEST_ROW_COUNT]) for array in data]
        with warnings.catch_warnings(action="ignore"):
            model.fit(*train_data)
            cases[name] = model, test_data, compute_outputs(model, test_data)
    return cases


if __name__ == "__main__":
    import skops.io

    cases = fit_problems(
        *generate_row_problems(),
        *generate_snapshot_problems(),
        *generate_operator_problems(),
    )
    assert cases["VAMPRecovery, baseline"][0].habits_.baseline is not None
    assert cases["VAMPRecovery, rounding"][0].habits_.rounding > 0
    assert cases["VAMPRecovery, compressible"][0].habits_.is_fading
    assert cases["selected dictionary"][0].with_dictionary_ is not None
    prefix = f"format{sys.argv[1]}"
    with (SAVED_DIRECTORY / f"{prefix}_supplement.joblib").open("xb") as file:
        joblib.dump(cases, file, compress=("xz", 9))
    with (SAVED_DIRECTORY / f"{prefix}_supplement.skops").open("xb") as file:
        models = {name: model for name, (model, *_) in cases.items()}
        skops.io.dump(models, file, compression=zipfile.ZIP_DEFLATED)
    with (SAVED_DIRECTORY / f"{prefix}_operators.joblib").open("xb") as file:
        joblib.dump(make_operators(), file, compress=("xz", 9))
    with (SAVED_DIRECTORY / f"{prefix}_scipy_operators.joblib").open("xb") as file:
        cases = fit_problems(*generate_scipy_operator_problems())
        joblib.dump(cases, file, compress=("xz", 9))
