"""The interface between estimators and priors, as specified in ``doc/priors.md``."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from skcsen._base.arrays import is_complex
from skcsen._base.callbacks import propagate_callbacks
from skcsen._base.grid import resolve_signal_grid
from skcsen._base.rows import MeasurementBatch
from skcsen._base.types import FloatArray, Prior, Shape
from skcsen._base.validation import convert_to_numeric
from skcsen._base.wrappers import list_fitted_steps, unwrap_frozen_estimator
from skcsen._solvers.denoisers import make_rescaled_denoiser, make_spike_and_slab_denoiser
from skcsen._solvers.problem import WhitenedProblem
from skcsen._solvers.snapshots.training import SnapshotTrainingData
from skcsen._solvers.vamp import Denoiser, State
from skcsen.operators import Operator
from skcsen.operators._adapter import check_is_instance, convert_to_operator
from skcsen.operators._sensing import MeasurementModel
from skcsen.priors._grids import GridPrior
from skcsen.priors._messages import Messages
from skcsen.priors._mixture import MixturePrior
from skcsen.priors._network import NetworkPrior
from skcsen.priors._signals import SignalPrior


def fit_prior(
    prior: Prior,
    X: NDArray,
    get_codes: Callable[[], NDArray | None],
    groups: ArrayLike | None = None,
) -> BaseEstimator:
    """Return a fitted clone of ``prior``, or ``prior`` itself if it is frozen.

    A prior with ``predict_proba`` is fitted to ``X`` and the codes; any other prior is
    fitted to the codes only.
    """
    check_is_instance(prior, "prior")
    if not hasattr(prior, "fit"):
        raise TypeError(
            f"prior must be an estimator with a fit method; got {type(prior).__name__}. "
            "For known probabilities, pass "
            "FrozenEstimator(IndependentSupportPrior.from_parameters(probabilities))."
        )
    fitted = clone(prior, safe=False)
    if fitted is prior:
        return prior
    codes = get_codes()
    # GridPrior requires no fit
    if codes is None and isinstance(prior, GridPrior):
        return copy.copy(prior)
    if codes is None:
        raise ValueError(
            "Fitting prior requires training signals y; got y=None. To use a fitted "
            f"{type(prior).__name__}, wrap it in sklearn.frozen.FrozenEstimator."
        )
    accepts_groups = has_fit_parameter(fitted, "sample_groups")
    fit_params = {"sample_groups": groups} if accepts_groups else {}
    with propagate_callbacks(fitted, name="fit-estimator"):
        if not hasattr(fitted, "predict_proba"):
            needs_magnitudes = is_complex(codes) and not hasattr(prior, "denoise")
            fitted.fit(np.abs(codes) if needs_magnitudes else codes, **fit_params)
        elif hasattr(fitted, "__sklearn_tags__") and is_classifier(fitted):
            fitted.fit(X, (codes != 0).astype(int))
        else:
            fitted.fit(X, codes, **fit_params)
    return fitted


def fit_solver_prior(
    prior: Prior | None,
    X: NDArray,
    y: NDArray | None,
    measurement_model: MeasurementModel,
    get_codes: Callable[[], NDArray | None],
    groups: ArrayLike | None = None,
    row_shape: Shape = (),
) -> BaseEstimator:
    """Return a fitted prior over a solver's codes, or ``None`` if ``prior`` is None."""
    check_is_instance(prior, "prior")
    if prior is None:
        return None
    get_codes = cache(get_codes)  # get_codes may run sparse coding on every signal
    has_dictionary = measurement_model.dictionary is not None
    get_targets = (lambda: y) if _has_dictionary(prior) else get_codes
    if isinstance(prior, NetworkPrior) and not has_dictionary and y is not None:
        prior = set_prior_grid(prior, row_shape)
    if isinstance(prior, GridPrior):
        if has_dictionary:
            raise ValueError(
                f"dictionary must be None, since {type(prior).__name__} describes signals "
                f"and not codes; got a dictionary with n_atoms={measurement_model.n_atoms}."
            )
        grid = resolve_signal_shape(
            measurement_model,
            signal_shape=prior.signal_shape,
            row_shape=row_shape,
            signals=y,
        )
        prior = copy_with_grid(prior, grid)
    fitted = fit_prior(prior, X, get_codes=get_targets, groups=groups)
    builtin_prior = get_builtin_signal_prior(fitted)
    if builtin_prior is None:
        return fitted
    if fitted is not prior:
        builtin_prior.is_over_codes_ = has_dictionary
    name = type(builtin_prior).__name__
    if builtin_prior.is_over_codes_ and not has_dictionary:
        raise ValueError(
            f"dictionary is required, since the frozen {name} was fitted on dictionary "
            "codes; got dictionary=None."
        )
    if has_dictionary and not builtin_prior.is_over_codes_:
        raise ValueError(
            f"dictionary must be None, since the frozen {name} describes signals and not "
            f"codes; got a dictionary with n_atoms={measurement_model.n_atoms}."
        )
    check_prior_compatible(
        builtin_prior,
        measurement_model,
        n_features=measurement_model.n_atoms,
        y=get_codes(),
    )
    return fitted


def _has_dictionary(prior: object) -> bool:
    """Return whether ``prior`` has its own ``dictionary``, and so is fitted to signals."""
    return getattr(list_fitted_steps(prior)[-1], "dictionary", None) is not None


def resolve_signal_shape(
    measurement_model: MeasurementModel,
    *,
    signal_shape: int | Shape | None,
    row_shape: Shape = (),
    signals: NDArray | None = None,
) -> Shape:
    """Return the grid from ``signal_shape``, the sensing operator or training signals."""
    sensor = measurement_model.sensor
    operator_shape = () if sensor is None else convert_to_operator(sensor).signal_shape
    # Use a 1-D Operator's `signal_shape` only if `signals` is None, since training signals
    # may be flattened images.
    is_1d = isinstance(sensor, Operator) and len(operator_shape) == 1
    if is_1d and signal_shape is None and signals is None:
        signal_shape = operator_shape
    n_features = measurement_model.n_features
    return resolve_signal_grid(
        n_features, signal_shape, operator_shape, row_shape, signals=signals
    )


def set_prior_grid(prior: NetworkPrior, row_shape: Shape) -> NetworkPrior:
    """Return a clone whose ``signal_shape`` is ``row_shape`` without its singleton axes.

    If that is not 2-D, or ``signal_shape`` is already set, return ``prior`` itself.
    """
    image_shape = tuple(length for length in row_shape if length > 1)
    if prior.signal_shape is not None or len(image_shape) != 2:
        return prior
    return clone(prior).set_params(signal_shape=image_shape)


def copy_with_grid(prior: GridPrior, grid: Shape) -> GridPrior:
    """Return a shallow copy with ``signal_shape=grid``, which keeps any fitted weights."""
    result = copy.copy(prior).set_params(signal_shape=grid)
    result.signal_shape_ = grid
    result.n_features_in_ = math.prod(grid)
    return result


def freeze_prior(prior: Prior | None) -> FrozenEstimator | None:
    """Wrap a fitted ``prior`` in ``FrozenEstimator``, unless it is frozen or None."""
    if prior is None or isinstance(prior, FrozenEstimator):
        return prior
    return FrozenEstimator(prior)


def get_builtin_signal_prior(prior: object) -> MixturePrior | NetworkPrior | None:
    """Return ``prior``, unwrapped, if it is a ``MixturePrior`` or a ``NetworkPrior``.

    Return None otherwise, also for subclasses, which are used only through their methods.
    """
    unwrapped = unwrap_frozen_estimator(prior)
    if type(unwrapped) not in (MixturePrior, NetworkPrior):
        return None
    if unwrapped is not prior:
        check_is_fitted(unwrapped)
    return unwrapped


def get_mixture_prior(prior: object) -> MixturePrior | None:
    """Return ``prior``, unwrapped, if it is a ``MixturePrior``, and else None."""
    builtin_prior = get_builtin_signal_prior(prior)
    return builtin_prior if isinstance(builtin_prior, MixturePrior) else None


def get_network_prior(prior: object) -> NetworkPrior | None:
    """Return ``prior``, unwrapped, if it is a ``NetworkPrior``, and else None."""
    builtin_prior = get_builtin_signal_prior(prior)
    return builtin_prior if isinstance(builtin_prior, NetworkPrior) else None


def check_prior_compatible(
    prior: SignalPrior,
    measurement_model: MeasurementModel,
    n_features: int,
    y: NDArray | None,
) -> None:
    """Check the feature count of a fitted ``prior``, and whether it is real or complex."""
    if prior.n_features_in_ != n_features:
        raise ValueError(
            f"prior must have {n_features} features; got "
            f"prior.n_features_in_={prior.n_features_in_}."
        )
    is_complex_prior = prior._coordinates.is_split
    if is_complex_prior and not measurement_model.supports_complex:
        raise ValueError(
            "prior was fitted on complex signals and requires a complex sensing_matrix or "
            "dictionary; got a real-valued measurement model."
        )
    if y is not None and is_complex(y) and not is_complex_prior:
        raise ValueError(
            "y and its codes must be real-valued for a prior fitted on real signals; got "
            f"dtype={y.dtype}."
        )


def fit_snapshot_prior(
    prior: Prior | None, training: SnapshotTrainingData, magnitudes: FloatArray | None
) -> BaseEstimator:
    """Return a prior fitted to snapshot sets, or ``None`` if ``prior`` is None.

    ``magnitudes``, (n_samples, n_atoms), is the root mean square of the codes over the
    snapshots, or the masks.
    """
    if prior is None:
        return None
    check_is_instance(prior, "prior")
    if hasattr(prior, "denoise"):
        name = type(list_fitted_steps(prior)[-1]).__name__
        raise ValueError(
            "With snapshots, prior must be a prior over supports, such as RBMSupportPrior, "
            f"or a support estimator; got {name}, which models single signals."
        )
    targets: NDArray | None = magnitudes
    signals = training.signals
    if hasattr(prior, "predict_proba") and signals is not None:
        # Fit a support estimator on `signals` instead of `magnitudes` if both have the same
        # supports, or if the estimator computes the codes with its own dictionary.
        has_same_supports = np.array_equal(magnitudes != 0, signals.any(axis=1))
        if has_same_supports or _has_dictionary(prior):
            targets = signals
    return fit_prior(
        prior,
        training.batch.values_with_nan,
        get_codes=lambda: targets,
        groups=training.groups,
    )


def make_snapshot_messages(prior: object) -> Messages | None:
    """Return the float64 message function of a support prior, and else None."""
    return prior.make_messages(float) if hasattr(prior, "make_messages") else None


def make_probability_function(
    prior: object, n_atoms: int
) -> Callable[[MeasurementBatch], FloatArray] | None:
    """Return a function from a batch to the prior probabilities of its atoms.

    Return None if ``prior`` is None, or is a denoiser without ``marginals_``.
    """
    if prior is None or (hasattr(prior, "denoise") and not hasattr(prior, "marginals_")):
        return None
    return lambda batch: compute_prior_probabilities(prior, batch.values_with_nan, n_atoms)


def make_denoiser(prior: object, problem: WhitenedProblem, dtype: np.dtype) -> Denoiser:
    """Return the VAMP denoiser of the codes of ``problem``. ``prior`` is fitted or None."""
    statistics = problem.statistics
    gains = problem.gains
    network_prior = get_network_prior(prior)
    if network_prior is not None:
        return replace(
            network_prior._make_denoiser(gains), atoms=problem.whitened_model.atoms
        )
    messages = prior.make_messages(dtype) if hasattr(prior, "make_messages") else None
    learns_sparsity = make_probability_function(prior, len(gains)) is None
    sparse_denoiser = make_spike_and_slab_denoiser(
        statistics.amplitudes,
        gains,
        compute_messages=messages,
        learns_scale=statistics.is_unsupervised,
        learns_sparsity=learns_sparsity,
    )
    if not hasattr(prior, "denoise"):
        return sparse_denoiser
    mixture_prior = get_mixture_prior(prior)
    if mixture_prior is not None:
        prior_denoiser = mixture_prior._make_denoiser(gains)
    else:
        prior_denoiser = make_rescaled_denoiser(prior.denoise, gains)

    def denoise(
        r: NDArray, t: FloatArray, state: State, iteration: int
    ) -> tuple[NDArray, ...]:
        posterior = prior_denoiser(r, t, state, iteration)
        if len(posterior) > 2:
            return posterior
        # `posterior` has no activation probabilities; compute them with `sparse_denoiser`.
        return *posterior, sparse_denoiser(r, t, state, iteration)[2]

    return denoise


def compute_prior_probabilities(prior: object, X: NDArray, n_atoms: int) -> FloatArray:
    """Return the prior probability, (n_samples, n_atoms), that each atom is active."""
    if hasattr(prior, "predict_proba"):
        values = prior.predict_proba(X)
        if isinstance(values, list) and hasattr(prior, "classes_"):
            # A multi-output classifier returns one (n_samples, n_classes) array per atom.
            values = np.column_stack(
                [
                    class_probabilities @ (classes != 0)
                    for class_probabilities, classes in zip(
                        values, prior.classes_, strict=True
                    )
                ]
            )
    elif hasattr(prior, "marginals_"):
        values = np.broadcast_to(prior.marginals_, (len(X), len(prior.marginals_)))
    else:
        raise TypeError(
            "prior must have a predict_proba method or a marginals_ attribute; got "
            f"{type(prior).__name__}, which has neither."
        )
    probabilities = convert_to_numeric(values, "prior's probabilities", allow_complex=False)
    if probabilities.shape != (len(X), n_atoms):
        raise ValueError(
            f"prior must return one probability per atom, with shape {(len(X), n_atoms)}; "
            f"got shape {probabilities.shape}."
        )
    if probabilities.min() < 0 or probabilities.max() > 1 + 1e-6:
        raise ValueError(
            "prior must return probabilities between 0 and 1; got "
            f"min={probabilities.min()} and max={probabilities.max()}."
        )
    return probabilities
