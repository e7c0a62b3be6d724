"""Convert the saved state of earlier formats, one format at a time.

Each function maps an estimator's state in one format to its state in the next. States
are plain dicts, and so are the records in them, so no function depends on today's
private classes. Nested estimators are loaded first, and are already in the latest format.
"""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
from scipy.sparse.linalg import LinearOperator

from skcsen._base.saving import FORMAT_KEY, MIGRATIONS, RECORD_KEY, State
from skcsen.metrics import _scorer
from skcsen.priors import MixturePrior, _machine

#: Removed private classes referenced by formats 0 and 1, by module. Their instances are
#: unpickled as plain attribute containers.
REMOVED_CLASSES = {
    "skcsen._base.measurement": "MeasurementModel",
    "skcsen._inference.neighbours": "Neighbours",
    "skcsen._inference.problem": "Problem",
    "skcsen._inference.slab": "Slab",
    "skcsen._inference.solver": "MessagePassing",
    "skcsen.proxy._mixture": "LinearMixture",
    "skcsen.recovery._signal_mixture": "SignalMixture",
}

#: The fields that format 2 added to each record kind, with backward-compatible defaults.
FORMAT_2_DEFAULTS: dict[str, State] = {
    "amplitudes": {"loudest": 0.0},
    "decoder": {"shared": None, "loudest": np.inf, "inflation": 1.0},
    "frame": {"unit": 1.0, "rotation": None, "offset": None, "whitener": None},
    "mixture": {"loudest": np.inf, "inflation": 1.0},
    "network": {"task": "scoring"},
    "noise": {
        "variance": 0.0,
        "is_fixed": False,
        "familiarity": 4.0,
        "offset": None,
        "whitener": None,
    },
    "regressions": {"level_log_weights": 0.0, "sharpness": 1.0, "degrees_of_freedom": 5.0},
    "sensing": {"is_matrix_free": False},
    "settings": {"global_shrinkage": 0, "shrinkage": 0, "evidence": 12},
    "statistics": {"needs_annealing": False},
}
#: The record fields that format 3 renamed, in every kind of record.
FORMAT_3_FIELD_NAMES = {
    "explainer": "error_estimator",
    "familiarity": "nominal_log_odds",
    "frame": "coordinates",
    "is_blind": "is_unsupervised",
    "least_noise": "min_noise",
    "loudest": "max_energy",
    "sharpness": "inverse_temperature",
    "spreads": "component_variances",
    "unit": "scale",
}


def migrate_format_0(class_name: str, state: State) -> State:
    """Add the fields for error bars and noise levels to a proxy's mixture."""
    if "mixture_" in state:
        fields = state["mixture_"].__dict__
        fields.setdefault("variances_y", None)
        fields.setdefault("degrees_of_freedom", 20.0)
    return state


def migrate_format_1(class_name: str, state: State) -> State:
    """Replace private objects by records, and drop caches."""
    state.pop("log_partition_", None)
    if "machines_" in state:
        state["layers_"] = [list(machine) for machine in state.pop("machines_")]
    if coder := state.get("coder_"):  # unpickled as a SampleCoder with format 1's fields
        state["coder_"] = _make_record("sample_coder", **vars(coder))
    if "architecture_" in state:
        state["network_"] = _make_record(
            "network",
            architecture=state.pop("architecture_"),
            settings=state["grid_shape_"],
            weights=state.pop("weights_"),
        )
    if class_name == "ProxyTransformer":
        state["prior"] = None
        if "mixture_" in state:
            state["mixture_"] = _convert_proxy_mixture(state)
    elif state.get("mixture_"):
        state["mixture_"] = _convert_signal_mixture(state["mixture_"])
    if class_name in ("VAMPRecovery", "MapOMPRecovery", "MixtureRecovery"):
        state["trust_"] = None  # disables the goodness-of-fit test of each row
        state["noise_"] = _make_record("noise")
    is_iterative = class_name in ("VAMPRecovery", "LassoRecovery", "CoSaMPRecovery")
    if is_iterative and "n_iter_" in state:
        state["counted_"] = state.pop("n_iter_")
    if model := state.pop("model_", None):
        state["sensing_"] = _make_record(
            "sensing",
            sensor=model.sensing_matrix,
            dictionary=model.dictionary,
            frame=_make_record("frame", is_split=model.is_split),
        )
    if passing := state.pop("passing_", None):
        state["statistics_"] = _convert_problem(passing.problem)
        if passing.neighbours:
            state["prior_"] = _convert_neighbours(
                passing.neighbours,
                gains=passing.problem.gains,
                amplitudes=state["statistics_"]["amplitudes"],
                is_over_codes=model.dictionary is not None,
            )
        state.pop("analysis_", None)
        # Set `prior_` to None: a saved closed-form decoder stores only covariances with the
        # measurements, which do not determine a prior.
        if decoder := state.pop("mixture_", None):
            state["_migrated"] = [decoder, state["prior_"]]
            state["prior_"] = None
    return state


def migrate_format_2(class_name: str, state: State) -> State:
    """Store ``n_iter_`` itself, rename fields, and complete format 1's classifiers."""
    state = {name: _rename_record_fields(value) for name, value in state.items()}
    if class_name == "CRCClassifier" and "classes_" in state:
        state.setdefault("energy_factors_", np.ones(len(state["classes_"])))
    is_fitted_csen = class_name == "CSENClassifier" and "classes_" in state
    if is_fitted_csen and "readout_" not in state:
        # Rows 0 and 1 of `readout` scale the positive and negative coefficients, which
        # implements a leaky ReLU with slope 0.3.
        readout = np.zeros((7, len(state["classes_"])))
        readout[:2] = state["sharpness_"] / state["proxy_unit_"] * np.array([[1], [0.3]])
        state["readout_"] = readout
    if "counted_" in state:  # n_iter_, or the rows from which n_iter_ is lazily computed
        count_or_rows = state.pop("counted_")
        name = "_uncounted_rows_" if isinstance(count_or_rows, np.ndarray) else "n_iter_"
        state[name] = count_or_rows
    return state


def _rename_record_fields(value: object) -> object:
    """Apply ``FORMAT_3_FIELD_NAMES`` to the records in ``value``, at any depth."""
    if type(value) is list:
        return [_rename_record_fields(item) for item in value]
    if isinstance(value, dict) and RECORD_KEY in value:
        return {
            FORMAT_3_FIELD_NAMES.get(name, name): _rename_record_fields(field)
            for name, field in value.items()
        }
    return value


def _make_record(kind: str, **fields: object) -> State:
    """Return a record as format 2 stores it."""
    return FORMAT_2_DEFAULTS.get(kind, {}) | fields | {RECORD_KEY: kind}


def _convert_proxy_mixture(state: State) -> State:
    """Return a proxy's decoder, and remove the attributes that it replaces."""
    inputs = _make_record(
        "frame", unit=state.pop("measurement_unit_"), is_split=state["complex_input_"]
    )
    outputs = _make_record(
        "frame", unit=state.pop("signal_unit_"), is_split=state.pop("complex_output_")
    )
    regressions = _make_record("regressions", **vars(state["mixture_"]))
    return _make_record("decoder", inputs=inputs, outputs=outputs, regressions=regressions)


def _convert_signal_mixture(old: SimpleNamespace) -> State:
    """Return the decoder of a ``SignalMixture``."""
    return _make_record(
        "decoder",
        inputs=_make_record(
            "frame",
            unit=old.measurement_unit,
            is_split=old.complex_input,
            rotation=old.rotation,
        ),
        outputs=_make_record("frame", unit=old.signal_unit, is_split=old.complex_output),
        regressions=_make_record("regressions", **vars(old.mixture)),
        shared=old.shared and _make_record("regressions", **vars(old.shared)),
        loudest=old.loudest,
        inflation=old.inflation,
    )


def _convert_problem(old: SimpleNamespace) -> State:
    """Return the statistics of a ``Problem``, without the atoms' gains."""
    amplitudes = _make_record(
        "amplitudes",
        slab=_make_record("slab", **vars(old.slab)),
        scales=old.scales / old.gains,
        variances=old.variances / old.gains**2,
        frequencies=old.frequencies,
    )
    frame = _make_record(
        "frame", unit=old.unit, is_split=old.is_split, rotation=old.whitening
    )
    return _make_record(
        "statistics",
        frame=frame,
        amplitudes=amplitudes,
        error_variances=old.error_variances,
        explainer=old.explainer,
        loudest=old.loudest,
        noise=old.noise,
        least_noise=old.least_noise,
        is_noise_known=old.is_noise_known,
        is_blind=old.is_blind,
        positive=bool(old.positive),
    )


def _convert_neighbours(
    old: SimpleNamespace, gains: np.ndarray, amplitudes: State, is_over_codes: bool
) -> MixturePrior:
    """Return the prior of a mixture that was scaled by the whitened atoms' ``gains``."""
    unit = float(1 / gains.mean())
    is_complex = np.iscomplexobj(old.means)

    def rescale(rows: np.ndarray) -> np.ndarray:
        rows = rows / gains / unit
        return np.hstack([rows.real, rows.imag]) if is_complex else rows

    means = rescale(old.means)
    factors = np.sqrt(old.spreads)[:, :, None] * old.axes
    remainder = np.resize(old.floor / (gains * unit) ** 2, means.shape[1])
    components = [
        _make_record(
            "gaussian", count=count, mean=mean, factor=rescale(factor), remainder=remainder
        )
        for count, mean, factor in zip(
            np.exp(old.log_weights).tolist(), means, factors, strict=True
        )
    ]
    mixture = _make_record(
        "mixture",
        frame=_make_record("frame", unit=unit, is_split=is_complex),
        components=components,
        overall=components[0],
        independent=components[0],
        settings=_make_record("settings", n_clusters=len(components)),
    )
    marginals = amplitudes["frequencies"]
    power = np.average(amplitudes["variances"] * gains**2, weights=marginals)
    prior = MixturePrior()
    prior.__setstate__(
        {
            FORMAT_KEY: 2,
            "mixture_": mixture,
            "n_components_": len(components),
            "n_features_in_": len(gains),
            "amplitudes_": amplitudes,
            "marginals_": marginals,
            "frequencies_": old.frequencies,
            "floor_": float(old.floor / power),
            "is_over_codes_": is_over_codes,
        }
    )
    return prior


def _set_scipy_operator_state(operator: LinearOperator, state: State) -> None:
    """Load one of SciPy's own operators, such as a product, also from SciPy 1.17.

    Models of formats 0 to 2 may hold one. SciPy 1.18 requires more attributes, and
    raises a ``KeyError`` without ``_xp``, before any estimator sees its state.
    """
    if "_xp" not in state:
        # Restore `dtype` from `A`, since older SciPy adjoint operators did not store it.
        dtype = getattr(state.get("A"), "dtype", None)
        state = {"_xp": np.empty(0), "ndim": 2, "dtype": dtype} | state
    _scipy_set_state(operator, state)


_scipy_set_state = LinearOperator.__setstate__
LinearOperator.__setstate__ = _set_scipy_operator_state
MIGRATIONS.update({0: migrate_format_0, 1: migrate_format_1, 2: migrate_format_2})
for _module_name, _class_name in REMOVED_CLASSES.items():
    _module = ModuleType(_module_name)
    sys.modules[_module_name] = _module
    setattr(_module, _class_name, type(_class_name, (), {"__module__": _module_name}))
# Formats 0 and 1 also name these classes, in modules that still exist.
vars(_scorer)["SupportScorer"] = _scorer.Scorer
vars(_machine)["Machine"] = _machine.RestrictedBoltzmannMachine
