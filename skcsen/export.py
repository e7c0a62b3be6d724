"""Export a fitted estimator to Keras or ONNX, to run without this package."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.preprocessing import Normalizer
from sklearn.utils.validation import check_is_fitted

from skcsen._base.validation import check_integer_range
from skcsen._base.wrappers import list_fitted_steps
from skcsen._networks.iterations import IterationSettings
from skcsen._networks.tiles import compute_padded_shape
from skcsen._unrolled.blocks import recover_blocks
from skcsen._unrolled.layers import N_SHIFTS, apply_layers
from skcsen.priors._denoiser import NetworkDenoiser
from skcsen.priors._protocol import get_network_prior
from skcsen.proxy import ProxyTransformer
from skcsen.recovery import PlugAndPlayRecovery, VAMPRecovery
from skcsen.support import ConformalSupportEstimator, CSENSupportEstimator

if TYPE_CHECKING:
    from skcsen._networks.architectures import Model


def to_keras(estimator: BaseEstimator, n_steps: int = 16) -> "Model":
    """Return one Keras model that maps measurements to support probabilities, or signals.

    The model uses only built-in Keras layers and operations, so its ``.keras`` file loads
    without this package. It computes in float32. If ``n_nonzero_coefs`` is set, all but
    that many probabilities are 0, so that ``threshold_`` gives the masks of ``predict``.

    Parameters
    ----------
    estimator : estimator
        One of these fitted estimators:

        - A :class:`CSENSupportEstimator`, alone or in a pipeline after a
          :class:`ProxyTransformer` and an optional ``Normalizer``.
        - A :class:`ConformalSupportEstimator` around one of those.
        - A :class:`VAMPRecovery` whose ``prior_`` is a :class:`NetworkPrior`. The model
          returns signals, and omits the fallback that ``predict`` applies to each row.
        - A :class:`PlugAndPlayRecovery` with trained layers and a real matrix on blocks or
          on whole images, such as the ``decoder_`` of a :class:`LearnedSensor`. The model
          recovers images of its ``signal_shape_``.
    n_steps : int, default=16
        For :class:`VAMPRecovery`, the number of network evaluations, each of which serves
        three iterations. A solver that uses annealing always makes 40.

    Returns
    -------
    model : keras.Model
        Maps (n_samples, n_measurements) to (n_samples, n_atoms). A complex row, of input or
        of output, is represented by its real part followed by its imaginary part.

    Examples
    --------
    >>> from skcsen import CompressiveSensor, CSENSupportEstimator, to_keras
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(300, 64, random_state=0)
    >>> X = CompressiveSensor(measurement_rate=0.5, random_state=0).fit_transform(y)
    >>> to_keras(CSENSupportEstimator(max_iter=1).fit(X, y)).output_shape
    (None, 64)
    """
    *steps, final_step = _list_exported_steps(estimator)
    if isinstance(final_step, VAMPRecovery) and not steps:
        return _build_vamp_model(final_step, n_steps)
    if isinstance(final_step, PlugAndPlayRecovery) and not steps:
        return _build_unrolled_model(final_step)
    if not isinstance(final_step, CSENSupportEstimator):
        raise TypeError(
            "estimator must end in a CSENSupportEstimator, or be a VAMPRecovery or a "
            "PlugAndPlayRecovery with no earlier step; got "
            f"{_format_steps([*steps, final_step])}."
        )
    csen = final_step
    is_conformal = isinstance(list_fitted_steps(estimator)[-1], ConformalSupportEstimator)
    if csen.proxy_ is not None:
        steps.append(csen.proxy_)

    from skcsen._networks import export
    from skcsen._networks.backend import keras, use_build_defaults

    first_step = [*steps, csen][0]
    width = first_step.n_features_in_ * (1 + getattr(first_step, "complex_input_", False))
    with use_build_defaults():
        inputs = keras.Input((width,), name="measurements")
        rows = inputs
        for step in steps:
            if isinstance(step, Normalizer) and step.norm == "l2":
                rows = export.normalize_rows(rows)
            elif not isinstance(step, ProxyTransformer) or step.method_ == "samples":
                raise TypeError(
                    f"Export requires each preprocessing step of estimator to be "
                    "Normalizer(norm='l2') or a ProxyTransformer not fitted on class "
                    f"labels; got {_format_steps([step])}."
                )
            elif step.method_ == "covariance" or getattr(step, "n_snapshots_", None):
                raise TypeError(
                    "A ProxyTransformer fitted on snapshots cannot be exported; got "
                    f"method_={step.method_!r}. Fit it on X with two axes."
                )
            elif step.method_ == "learned":
                assert step.mixture_ is not None
                rows = export.apply_learned_proxy(rows, step.mixture_)
            elif step.method_ == "passing":
                assert step.passing_ is not None
                rows = export.apply_vamp_proxy(
                    rows,
                    step.passing_.statistics.coordinates,
                    step.passing_.make_unrolled_vamp,
                    step.complex_input_,
                    step.mixture_,
                )
            else:
                rows = export.apply_linear_proxy(rows, step.components_)
        network = export.build_stock_model(csen.network_)
        outputs = export.predict_probabilities(
            rows / csen.proxy_unit_, network, csen.rectified_
        )
        if csen.n_nonzero_coefs is not None and not is_conformal:
            outputs = export.keep_top_values(outputs, csen.n_nonzero_coefs)
        return keras.Model(inputs, outputs, name="csen")


def to_onnx(estimator: BaseEstimator, path: str | os.PathLike, n_steps: int = 16) -> None:
    """Write the model of :func:`to_keras` as one ONNX file.

    It needs the ``onnx`` extra and, on a backend other than JAX, Keras's ONNX exporter.

    Parameters
    ----------
    estimator : estimator
        As for :func:`to_keras`.
    path : path
        The output file. The input is named ``"measurements"``, and takes any number of
        float32 rows.
    n_steps : int, default=16
        As for :func:`to_keras`.
    """
    model = to_keras(estimator, n_steps)

    import onnx

    from skcsen._networks.backend import keras

    shape = model.input_shape
    if keras.backend.backend() == "jax":
        from skcsen._networks.onnx import convert_to_onnx_model

        output = "signals" if model.name == "recovery" else "probabilities"
        graph = convert_to_onnx_model(model, shape[1], model.output_shape[1], output)
    else:
        model(np.zeros((1, shape[1]), np.float32))
        signature = [keras.InputSpec(dtype="float32", shape=shape, name="measurements")]
        # Keras may write the weights to a second file, which onnx.load merges.
        with tempfile.TemporaryDirectory() as output_directory:
            model.export(
                f"{output_directory}/model",
                "onnx",
                verbose=False,
                input_signature=signature,
            )
            graph = onnx.load(f"{output_directory}/model")
    onnx.save(graph, os.fspath(path), "protobuf")


def _build_vamp_model(solver: VAMPRecovery, n_steps: int) -> "Model":
    check_integer_range(n_steps, "n_steps")
    if not get_network_prior(solver.prior_):
        raise TypeError(
            "Exporting VAMPRecovery requires prior_ to be a NetworkPrior; got "
            f"{_format_steps(list_fitted_steps(solver.prior_))}."
        )

    from skcsen._networks import export
    from skcsen._networks.backend import keras, use_build_defaults

    problem = solver._problem
    is_split = solver.sensing_.supports_complex
    iteration_settings = IterationSettings(
        problem.statistics.needs_annealing, n_steps, solver.tol
    )
    with use_build_defaults():
        rows = keras.Input((solver.n_features_in_ * (1 + is_split),), name="measurements")
        denoiser = solver._denoiser(np.dtype("float32"))
        assert isinstance(denoiser, NetworkDenoiser)
        signals = export.recover_signals(
            rows, is_split, problem, denoiser, iteration_settings
        )
        return keras.Model(rows, signals, name="recovery")


def _build_unrolled_model(solver: PlugAndPlayRecovery) -> "Model":
    if not (solver.is_unrolled_ and solver.unrolled_.blocks):
        raise TypeError(
            "Exporting PlugAndPlayRecovery requires is_unrolled_=True, white noise, and a "
            "real-valued BlockOperator or array as sensing_matrix; got is_unrolled_="
            f"{solver.is_unrolled_} and type {type(solver.sensing_matrix).__name__}."
        )

    from skcsen._networks.backend import keras, ops, use_build_defaults
    from skcsen._networks.export import build_stock_model, make_shared_product
    from skcsen._networks.function_model import wrap_image_model

    unrolled = solver.unrolled_
    grid = solver.signal_shape_
    with use_build_defaults():
        padded_shape = compute_padded_shape(grid[:2], N_SHIFTS)
        network = replace(unrolled.network, settings=padded_shape)
        run_network = wrap_image_model(build_stock_model(network))
        layers = partial(
            apply_layers, settings=unrolled.settings.tolist(), run=run_network, xp=ops
        )
        rows = keras.Input((solver.n_features_in_,), name="measurements")
        noise_variance = solver.noise_.variance
        signals = recover_blocks(
            unrolled.blocks,
            X=rows,
            noise_variance=noise_variance,
            grid=grid,
            run_layers=layers,
            make_product=make_shared_product,
            xp=ops,
        )
        signals = ops.relu(signals) if solver.positive else signals
        return keras.Model(rows, signals, name="recovery")


def _format_steps(steps: list[object]) -> str:
    """Return the class names of ``steps``, whose repr may hold a whole matrix."""
    return " -> ".join("None" if step is None else type(step).__name__ for step in steps)


def _list_exported_steps(estimator: BaseEstimator) -> list[BaseEstimator]:
    """Return the fitted steps, with a conformal wrapper replaced by its estimator."""
    check_is_fitted(estimator)
    *steps, last = list_fitted_steps(estimator)
    if isinstance(last, ConformalSupportEstimator):
        return steps + _list_exported_steps(last.estimator_)
    return [*steps, last]
