"""Input containers, dtypes, scales and invalid values, for every applicable estimator."""

import gc
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from discovery import (
    compute_output,
    fit_and_compute_output,
    get_fit_arguments,
    has_attributes,
    make_estimator,
    parametrize_estimators,
    requires_signals,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags

from skcsen import PlugAndPlayRecovery, TotalVariationPrior
from skcsen.datasets import make_block_sparse

pytestmark = pytest.mark.broad

has_sensing_matrix = has_attributes("sensing_matrix")


def is_not_classifier(estimator):
    return not is_classifier(estimator)


def learns_supports(estimator):
    return hasattr(estimator, "n_nonzero_coefs") and any(
        hasattr(estimator, name) for name in ("sample", "threshold", "recall")
    )


@pytest.fixture(scope="module")
def large_data():
    """Return `(A, X, y)` large enough that VAMP uses a scalar variance."""
    y = make_block_sparse(90, 101, n_blocks=1, block_length=5, random_state=0)
    A = np.random.default_rng(0).normal(size=(48, 101)) / 7
    return A, y @ A.T, y


@parametrize_estimators(lambda e: hasattr(type(e), "coef_variances_"))
def test_scalar_variance_solver_is_invariant_to_scale_dtype_and_batch(cls, large_data):
    A, X, y = large_data
    solver = make_estimator(cls, A).fit(X, y)
    assert solver._problem.uses_scalar_variance
    assert_close_relative_to_peak(solver.predict(X), y, 1e-3)
    assert_close_relative_to_peak(
        solver.set_params(n_jobs=2).predict(X[::-1])[::-1], solver.predict(X)
    )
    assert_close_relative_to_peak(solver.predict(X[7:8]), y[7:8], 1e-3)
    for signal_scale, matrix_scale in [(1e-12, 1), (1e12, 1e12), (1e-12, 1e-12)]:
        scaled_A = (matrix_scale * A).astype("f")
        scaled_X = (signal_scale * matrix_scale * X).astype("f")
        scaled_y = (signal_scale * y).astype("f")
        scaled_solver = make_estimator(cls, scaled_A).fit(scaled_X, scaled_y)
        assert_close_relative_to_peak(
            scaled_solver.predict(scaled_X) / signal_scale, y, 1e-2
        )


@pytest.fixture(scope="module")
def data():
    """Return read-only `(A, X, y)` with 90 samples and a prime signal length."""
    y = make_block_sparse(90, 29, n_blocks=1, block_length=3, random_state=0)
    A = np.random.default_rng(0).normal(size=(16, 29)) / 4
    arrays = A, y @ A.T, y
    for array in arrays:
        array.flags.writeable = False
    return arrays


def assert_close_relative_to_peak(actual, expected, tolerance=1e-4):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@parametrize_estimators()
def test_output_is_independent_of_container_and_memory_layout(cls, data):
    A, X, y = data
    expected = fit_and_compute_output(make_estimator(cls, A), X, y)
    for wrap in [
        np.ndarray.tolist,
        pd.DataFrame,
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        sparse.csr_matrix,
        sparse.coo_array,
        lambda a: a.astype(">f8"),
    ]:
        result = fit_and_compute_output(make_estimator(cls, wrap(A)), wrap(X), wrap(y))
        assert_close_relative_to_peak(result, expected, 1e-12)


@parametrize_estimators(requires_signals)
def test_output_dtype_follows_X(cls, data):
    A, X, y = data
    float32_output = fit_and_compute_output(make_estimator(cls, A), X.astype("float32"), y)
    float64_output = fit_and_compute_output(make_estimator(cls, A), X, y.astype("float32"))
    assert (float32_output.dtype, float64_output.dtype) == ("float32", "float64")
    assert_close_relative_to_peak(float32_output, float64_output, 1e-2)


@parametrize_estimators()
def test_uint8_input_does_not_overflow(cls):
    rng = np.random.default_rng(0)
    A = (rng.random((16, 29)) < 0.5).astype("uint8")
    y = (rng.integers(1, 40, (90, 29)) * (rng.random((90, 29)) < 0.1)).astype("uint8")
    X = np.minimum(y.astype(int) @ A.T, 255).astype("uint8")
    expected = fit_and_compute_output(make_estimator(cls, A * 1.0), X * 1.0, y * 1.0)
    assert_close_relative_to_peak(
        fit_and_compute_output(make_estimator(cls, A), X, y), expected, 1e-12
    )


@parametrize_estimators()
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_output_is_scale_equivariant(cls, data, dtype):
    A, X, y = data
    estimator = make_estimator(cls, A)
    expected = fit_and_compute_output(estimator, X.astype(dtype), y.astype(dtype))
    is_scale_invariant = is_classifier(estimator) or learns_supports(estimator)
    for signal_scale, matrix_scale in [(1e-12, 1), (1e12, 1e12), (1e-12, 1e-12)]:
        arrays = (matrix_scale * A, signal_scale * matrix_scale * X, signal_scale * y)
        scaled_A, scaled_X, scaled_y = (array.astype(dtype) for array in arrays)
        result = fit_and_compute_output(make_estimator(cls, scaled_A), scaled_X, scaled_y)
        assert_close_relative_to_peak(
            result / (1 if is_scale_invariant else signal_scale), expected, 1e-2
        )


@parametrize_estimators()
def test_output_is_independent_of_batch_and_n_jobs(cls, data):
    A, X, y = data
    estimator = make_estimator(cls, A)
    expected = fit_and_compute_output(estimator, X, y)
    rows = get_fit_arguments(estimator, X, y)[0]
    assert_close_relative_to_peak(compute_output(estimator, rows[::-1])[::-1], expected)
    assert_close_relative_to_peak(compute_output(estimator, rows[7:8]), expected[7:8])
    if has_attributes("n_jobs")(estimator):
        assert_close_relative_to_peak(
            compute_output(estimator.set_params(n_jobs=2), rows), expected
        )


@parametrize_estimators(requires_signals, is_not_classifier)
def test_zero_measurement_gives_zero_output(cls, data):
    A, X, y = data
    batch = X[:5].copy()
    batch[2] = 0
    # PlugAndPlayRecovery defaults to a mixture prior here, whose mean is nonzero.
    overrides = {"prior": TotalVariationPrior()} if cls is PlugAndPlayRecovery else {}
    result = compute_output(make_estimator(cls, A, **overrides).fit(X, y), batch)
    assert_array_equal(result.any(axis=1), [True, True, False, True, True])


@parametrize_estimators()
def test_output_is_finite_with_duplicate_and_zero_atoms_and_samples(cls, data):
    A = data[0].copy()
    y = data[2].copy()
    A[:, 1] = A[:, 0]
    A[:, 2] = 0
    A[3] = A[4]
    y[1] = y[0]
    y[2] = 0
    y[3] = y[0]
    assert np.isfinite(fit_and_compute_output(make_estimator(cls, A), y @ A.T, y)).all()


@parametrize_estimators(has_sensing_matrix)
def test_transposed_sensing_matrix_raises(cls, data):
    A, X, y = data
    with pytest.raises(ValueError, match=r"\(16, 29\); got \(29, 16\).*transpose"):
        make_estimator(cls, A.T).fit(X, y)


@parametrize_estimators(has_attributes("n_nonzero_coefs"))
def test_excessive_n_nonzero_coefs_raises(cls, data):
    A, X, y = data
    with pytest.raises(ValueError, match="n_nonzero_coefs"):
        fit_and_compute_output(make_estimator(cls, A, n_nonzero_coefs=100), X, y)


@parametrize_estimators(is_not_classifier)
def test_image_targets_match_flattened_targets(cls):
    y = make_block_sparse(60, 63, n_blocks=1, block_length=3, random_state=0)
    A = np.random.default_rng(0).normal(size=(20, 63))
    result = fit_and_compute_output(make_estimator(cls, A), y @ A.T, y.reshape(60, 7, 9))
    default_estimator = cls()
    shape_parameters = {
        name: (7, 9)
        for name in ("grid_shape", "signal_shape")
        if hasattr(default_estimator, name)
    }
    if not (
        hasattr(default_estimator, "architecture") or "signal_shape" in shape_parameters
    ):
        shape_parameters = {}
    expected = fit_and_compute_output(
        make_estimator(cls, A, **shape_parameters), y @ A.T, y
    )
    assert result.shape == expected.shape
    # A meta-estimator's inner network does not receive `shape_parameters`.
    if not hasattr(default_estimator, "estimator"):
        assert_close_relative_to_peak(result, expected)


@parametrize_estimators(learns_supports)
def test_support_estimators_warn_on_dense_targets(cls, data):
    A, X, y = data
    with pytest.warns(UserWarning, match="no zero coefficients.*n_nonzero_coefs"):
        fit_and_compute_output(make_estimator(cls, A), X, y + 10)


@parametrize_estimators(
    has_sensing_matrix, has_attributes("predict", "score"), lambda e: not learns_supports(e)
)
def test_solvers_accept_dense_targets(cls, data):
    A, _, y = data
    y = y + np.random.default_rng(0).normal(0, 0.01, y.shape)
    assert make_estimator(cls, A).fit(y @ A.T, y).score(y @ A.T, y) > 0.5


@parametrize_estimators(learns_supports)
def test_sparse_mask_targets_are_independent_of_nonzero_value(cls):
    rng = np.random.default_rng(0)
    masks = rng.random((90, 29)) < 0.01
    A = rng.normal(size=(16, 29))
    masks[:, 0] = True
    masks[:, 1] = False
    expected = fit_and_compute_output(make_estimator(cls, A), masks @ A.T, masks)
    assert np.isfinite(expected).all()
    uint8_masks = masks * np.uint8(255)
    result = fit_and_compute_output(make_estimator(cls, A / 255), masks @ A.T, uint8_masks)
    assert_close_relative_to_peak(result, expected, 1e-2)


@parametrize_estimators()
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_error_names_parameter(cls, data, value):
    A, X, y = data
    valid_inputs = dict(zip("Xy", get_fit_arguments(cls(), X, y), strict=False))
    valid_inputs |= {"sensing_matrix": A} if has_sensing_matrix(cls()) else {}
    # Estimators that take measurements treat NaN in `X` as a missing value.
    allows_missing = (
        np.isnan(value) and requires_signals(cls()) and is_not_classifier(cls())
    )
    for name in [name for name in valid_inputs if name != "X" or not allows_missing]:
        arrays = valid_inputs | {name: valid_inputs[name].astype(float)}
        arrays[name].flat[1] = value
        with pytest.raises(ValueError, match=f"Input {name} contains"):
            make_estimator(cls, arrays.pop("sensing_matrix", None)).fit(**arrays)


# Priors with a `denoise` method accept complex signals.
@parametrize_estimators(lambda e: not has_attributes("denoise")(e))
def test_complex_data_with_real_matrix_raises(cls, data):
    A, X, y = data
    pattern = (
        "needs a complex sensing_matrix" if has_sensing_matrix(cls()) else "Complex data"
    )
    with pytest.raises(ValueError, match=pattern):
        fit_and_compute_output(make_estimator(cls, A), X + 1j, y * 1j)


@parametrize_estimators(
    has_sensing_matrix, has_attributes("predict", "score"), lambda e: not learns_supports(e)
)
@pytest.mark.parametrize("phase", [1, np.exp(1j)], ids=["real signals", "complex signals"])
def test_solvers_accept_complex_data(cls, data, phase):
    A = data[0] + 1j * data[0][::-1, ::-1]
    y = data[2] * phase
    solver = make_estimator(cls, A).fit(y @ A.T, y)
    assert solver.predict(y @ A.T).dtype == y.dtype
    assert solver.score(y @ A.T, y) > 0.6


@parametrize_estimators(requires_signals, is_not_classifier)
def test_four_dimensional_X_raises(cls, data):
    A, X, y = data
    with pytest.raises(ValueError, match="snapshots"):
        make_estimator(cls, A).fit(X[:, None, :, None], y)


@parametrize_estimators()
def test_failed_fit_preserves_estimator_state(cls, data):
    A, X, y = data
    estimator = make_estimator(cls, A)
    valid_arguments = get_fit_arguments(estimator, X, y)
    invalid_arguments = (
        (valid_arguments[0], valid_arguments[1][:5])
        if len(valid_arguments) > 1
        else (valid_arguments[0] * np.nan,)
    )
    with pytest.raises(ValueError, match=r"inconsistent|NaN"):
        estimator.fit(*invalid_arguments)
    assert vars(estimator).keys() == vars(clone(estimator)).keys()
    if get_tags(estimator).requires_fit:
        with pytest.raises(NotFittedError):
            compute_output(estimator, valid_arguments[0])
    expected = fit_and_compute_output(estimator, X, y)
    with pytest.raises(ValueError, match=r"inconsistent|NaN"):
        estimator.fit(*invalid_arguments)
    assert_array_equal(compute_output(estimator, valid_arguments[0]), expected)


@parametrize_estimators()
def test_refit_matches_fit_of_clone(cls, data):
    A, X, y = data
    estimator = make_estimator(cls, A)
    fit_and_compute_output(estimator, X, y)
    A = A[:12, :24]
    y = y[:, :24]
    estimator.set_params(**{"sensing_matrix": A} if has_sensing_matrix(estimator) else {})
    cloned = clone(estimator)
    assert_array_equal(
        fit_and_compute_output(estimator, y @ A.T, y),
        fit_and_compute_output(cloned, y @ A.T, y),
    )
    assert vars(estimator).keys() == vars(cloned).keys()


@parametrize_estimators()
def test_global_random_state_is_neither_used_nor_modified(cls, data):
    A, X, y = data

    def get_global_rng_states():
        return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002

    estimator = make_estimator(cls, A)
    initial_states = get_global_rng_states()
    expected = fit_and_compute_output(estimator, X, y)
    if has_attributes("random_state")(estimator):
        fit_and_compute_output(clone(estimator).set_params(random_state=None), X, y)
    assert get_global_rng_states() == initial_states
    random.random()
    np.random.rand()  # noqa: NPY002
    assert_array_equal(fit_and_compute_output(clone(estimator), X, y), expected)


@parametrize_estimators()
def test_memory_mapped_model_gives_same_output(cls, data, tmp_path):
    A, X, y = data
    estimator = make_estimator(cls, A)
    expected = fit_and_compute_output(estimator, X, y)
    joblib.dump(estimator, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    rows = get_fit_arguments(loaded, X, y)[0]
    assert_close_relative_to_peak(compute_output(loaded, rows), expected, 1e-9)


@parametrize_estimators()
def test_concurrent_fit_and_predict_match_serial(cls, data):
    A, X, y = data
    datasets = [(X[:n], y[:n]) for n in (40, 60)]
    expected = [
        fit_and_compute_output(make_estimator(cls, A), *dataset) for dataset in datasets
    ]
    fit_arguments = [get_fit_arguments(cls(), *dataset) for dataset in datasets]
    with ThreadPoolExecutor(2) as pool:
        fitted = list(pool.map(lambda a: make_estimator(cls, A).fit(*a), fit_arguments))
        results = list(
            pool.map(lambda e, a: compute_output(e, a[0]), 3 * fitted, 3 * fit_arguments)
        )
    for result, expected_output in zip(results, 3 * expected, strict=True):
        assert_close_relative_to_peak(result, expected_output)


@parametrize_estimators()
@pytest.mark.slow
def test_repeated_prediction_does_not_leak_memory(cls, data):
    A, X, y = data
    estimator = make_estimator(cls, A)
    row = get_fit_arguments(estimator, X, y)[0][:1]
    fit_and_compute_output(estimator, X, y)
    compute_output(estimator, row)
    tracemalloc.start()
    for _ in range(40):
        compute_output(estimator, row)
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 100_000


def test_only_network_estimators_require_backend(run_python):
    stdout = run_python(
        f"""
        import sys
        sys.path.append({str(Path(__file__).parent)!r})
        import numpy as np
        from discovery import ESTIMATORS, fit_and_compute_output, make_estimator
        import skcsen._networks.backend_selection
        skcsen._networks.backend_selection.find_spec = lambda name: None
        A = np.random.default_rng(0).normal(size=(4, 6))
        y = np.tile(np.eye(6), (4, 1))
        for cls in ESTIMATORS:
            try:
                fit_and_compute_output(make_estimator(cls, A), y @ A.T, y)
            except ImportError as error:
                assert "pip install jax" in str(error)
                print(cls.__name__)
        """,
        KERAS_BACKEND=None,
    )
    network_names = {"CSENClassifier", "CSENSupportEstimator", "LAMPRecovery"}
    assert set(stdout.split()) == network_names | {
        "ConformalSupportEstimator",
        "NetworkPrior",
        "ImagePrior",
    }


class DeterministicPrior(BaseEstimator):
    """A support prior with probability 1 on the first 12 atoms and 0 on the others."""

    def fit(self, codes):
        self.marginals_ = 1.0 * (np.arange(codes.shape[1]) < 12)
        return self


@parametrize_estimators(
    has_attributes("prior", "predict"), lambda e: not has_attributes("signal_shape")(e)
)
def test_solver_accepts_prior_probabilities_of_zero_and_one(cls, data):
    A, X, y = data
    solver = make_estimator(cls, A, prior=DeterministicPrior()).fit(X, y)
    is_allowed = ~y[:, 12:].any(axis=1)
    assert np.isfinite(solver.predict(X)).all()
    assert solver.score(X[is_allowed], y[is_allowed]) > 0.99


@parametrize_estimators(has_attributes("n_jobs"))
@pytest.mark.slow
def test_parallel_predict_accepts_large_read_only_array(cls, data):
    A, X, y = data
    overrides = {"n_burn_in": 0, "n_draws": 1} if hasattr(cls(), "n_draws") else {}
    estimator = make_estimator(cls, A, **overrides)
    expected = fit_and_compute_output(estimator, X, y)
    rows = np.tile(get_fit_arguments(estimator, X, y)[0], (95, 1))
    rows.flags.writeable = False
    assert rows.nbytes > 2**20
    assert_close_relative_to_peak(
        compute_output(estimator.set_params(n_jobs=2), rows)[-90:], expected
    )


@parametrize_estimators(
    has_sensing_matrix, has_attributes("predict", "score"), lambda e: not learns_supports(e)
)
def test_solver_score_is_stable_at_100_times_training_scale(cls, data):
    A, X, y = data
    solver = make_estimator(cls, A).fit(X, y)
    assert solver.score(100 * X, 100 * y) > solver.score(X, y) - 0.1
