"""A denoising network that is trained on the user's signals, as a prior."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import (
    CoordinateTransform,
    cast_to_precision,
    get_nonzero_row_mask,
    is_complex,
    split_complex_parts,
    subsample_rows,
)
from skcsen._base.callbacks import compute_fitted_attributes
from skcsen._base.fitting import Seed, draw_seed, make_fit_atomic, make_rng
from skcsen._base.grid import resolve_grid
from skcsen._base.holdout import group_rows, split_validation_rows
from skcsen._base.saving import define_estimator
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import FloatArray, IntArray, Shape
from skcsen._base.validation import (
    check_integer_range,
    check_optional_parameters,
    check_real_number,
    convert_to_array,
)
from skcsen._mixture.disclosure import select_typical_rows
from skcsen._mixture.slab import AmplitudePrior, estimate_coefficient_variances, fit_slab
from skcsen._networks.network import (
    History,
    NetworkState,
    TrainingConfig,
    TrainingPairs,
    TrainingResult,
    check_architecture,
    check_deadline,
    compute_batch_size,
    concatenate_histories,
    count_training_steps,
)
from skcsen._networks.posterior import DenoiserLayout
from skcsen._solvers.codes import is_sparse
from skcsen.priors._denoiser import NetworkDenoiser
from skcsen.priors._examples import make_noisy_examples
from skcsen.priors._signals import SignalPrior, check_training_signals

#: With ``max_iter=None``, training processes MAX_TRAINING_VALUES values (about eight
#: minutes on two cores) if the data set has at least FULL_DATASET_SIZE values (50,000 MNIST
#: images). For smaller data sets, the count scales with the square root of the size. The
#: epoch count is limited to MAX_EPOCHS.
MAX_TRAINING_VALUES = 3e8
FULL_DATASET_SIZE = 50_000 * 784
MAX_EPOCHS = 100
#: The maximum number of values in the default validation set.
MAX_VALIDATION_VALUES = 2**19
#: Atom scales within a factor of MAX_SCALE_RATIO of the median are set to the median.
MAX_SCALE_RATIO = 3.0
#: The maximum variance of a slab component that is classified as a peak, as a fraction of
#: the active coefficients' power.
MAX_PEAK_VARIANCE = 0.003


@define_estimator
class NetworkPrior(SignalPrior):
    """A prior over signals, in the form of a neural network trained to denoise them.

    The input is ``y + deviation * noise``, at all noise levels. For each atom, the network
    outputs the log-odds of being active, a Gaussian distribution of its value, and the
    log-odds of any frequently repeated values. Bayes's rule combines those with the atom's
    own noisy value. Training minimizes::

        -log posterior(y) + norm(mean - y)**2 / min(deviation**2, power / 10)

    where ``power`` is the mean square of an active coefficient. Unless at least a quarter
    of the training values are zero, all atoms are active. Training involves no sensing
    matrix, so a frozen prior can be used with any matrix and any noise level.

    Parameters
    ----------
    architecture : "unet" or callable, default="unet"
        ``"unet"`` has residual blocks at decreasing resolutions, and a dense layer across
        the coarsest. Its depth depends on ``signal_shape``, and its width on the amount of
        data. A callable takes the shape ``(*signal_shape, n_channels)`` and returns a Keras
        model with any number of output channels on that grid. A linear output layer is
        appended to it.
    signal_shape : int or tuple of int, default=None
        The 1-D or 2-D shape of a signal. ``None`` takes it from the training signals if
        they are images, and otherwise infers it from their correlations.
    max_iter : int, default=None
        The number of training steps. ``None`` increases with the amount of data, up to
        about eight minutes.
    max_time : float, default=None
        The time limit of training, in seconds. The learning rate schedule then follows the
        elapsed time.
    batch_size : int, default=None
        The number of rows per step. ``None`` is 32, or fewer above 1,024 atoms.
    learning_rate : float, default=1e-2
        The peak learning rate. The rate warms up, then decays to zero at ``max_iter``.
    validation_fraction : float, default=None
        The fraction of rows held out to select the best weights. ``None`` is 0.2, up to
        half a million values. With 0, the final weights are kept.
    warm_start : bool, default=False
        Whether ``fit`` resumes from the current weights, for example after Ctrl-C. The
        signals may be the same, or new ones from the same distribution.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the validation split, the initial weights and the noise.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long runs in a terminal or
        notebook.

    Attributes
    ----------
    signal_shape_ : tuple of int
        The given or inferred ``signal_shape``.
    marginals_ : ndarray of shape (n_features,)
        The frequency with which each feature is nonzero.
    history_ : dict of ndarray
        ``"loss"`` and ``"val_loss"``, per atom, at each validation ``"step"``.
    n_iter_ : int
        The total number of training steps, including those before a warm start.

    References
    ----------
    Metzler, Mousavi and Baraniuk (2017), "Learned D-AMP: principled neural network based
    compressive image recovery", use a trained denoiser in message passing.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.frozen import FrozenEstimator
    >>> from skcsen import NetworkPrior, VAMPRecovery
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(600, 64, random_state=0)
    >>> prior = FrozenEstimator(NetworkPrior(max_iter=300, random_state=0).fit(y[:500]))
    >>> A = np.random.default_rng(0).normal(size=(28, 64))
    >>> X = y[500:] @ A.T
    >>> VAMPRecovery(A, prior=prior).fit(X).score(X, y[500:]) > 0.95
    True
    """

    _: KW_ONLY
    architecture: str | Callable[[tuple[int, ...]], object] = "unet"
    signal_shape: int | tuple[int, ...] | None = None
    max_iter: int | None = None
    max_time: float | None = None
    batch_size: int | None = None
    learning_rate: float = 1e-2
    validation_fraction: float | None = None
    warm_start: bool = False
    random_state: Seed = None
    verbose: bool | None = None

    @make_fit_atomic
    def fit(
        self, X: ArrayLike, y: object = None, *, sample_groups: ArrayLike | None = None
    ) -> Self:
        """Fit the prior to real or complex signals, (n_samples, n_features), or to images.

        Rows with the same label in ``sample_groups`` are held out together.
        """
        deadline = check_deadline(self)
        check_architecture(self.architecture, ("unet",))
        check_optional_parameters(self, check_integer_range, "max_iter", "batch_size")
        check_real_number(self.learning_rate, "learning_rate", closed="neither")
        is_warm_start = hasattr(self, "network_")
        signals = check_training_signals(self, X, y, reset=not is_warm_start)
        if is_warm_start and is_complex(signals) and not self._coordinates.is_split:
            raise ValueError(
                "warm_start=True requires a real-valued X for a prior fitted on real "
                f"signals; got X.dtype={signals.dtype}."
            )
        if not is_warm_start:
            self._initialize_attributes(signals, convert_to_array(X).shape[1:])
        groups = group_rows(signals, signals, sample_groups)
        self._train_network(signals, groups, deadline=deadline, is_warm_start=is_warm_start)
        return self

    @property
    def _resumed(self) -> tuple[str, ...]:
        """The attributes that ``warm_start`` keeps: all fitted ones, but no cached ones."""
        return tuple(name for name in vars(self) if name.endswith("_"))

    def _initialize_attributes(self, signals: NDArray, row_shape: Shape) -> None:
        """Fit the statistics of ``signals``, and define a network without weights."""
        # Remove outliers, so that no single signal dominates `mean_` and `variances_`.
        signals = signals[select_typical_rows(signals)]
        n_features = signals.shape[1]
        n_parts = 1 + is_complex(signals)
        has_zeros = is_sparse(signals)
        self.seed_ = draw_seed(make_rng(self.random_state))
        self.is_over_codes_ = False
        self.amplitudes_ = AmplitudePrior.from_codes(signals, np.ones(n_features))
        self.marginals_ = estimate_atom_frequencies(signals != 0)

        nonzero_rows = np.flatnonzero(get_nonzero_row_mask(signals))
        sample_indices = subsample_rows(nonzero_rows, max(64, 2**22 // n_features))
        sample = cast_to_precision(signals[sample_indices], float)
        self.mean_ = sample.mean(axis=0)
        self.variances_ = sample.var(axis=0)
        # Do not center sparse signals, since centering makes exact zeros non-zero.
        self.centres_ = self.mean_ * (not has_zeros)
        sample = sample - self.centres_
        atom_scales = np.sqrt(estimate_coefficient_variances(sample, 3.0) / n_parts)
        scale_ratios = atom_scales / np.median(atom_scales)
        self.scales_ = atom_scales / scale_ratios.clip(1 / MAX_SCALE_RATIO, MAX_SCALE_RATIO)
        sample /= self.scales_

        # The grid is inferred from the correlations of the masks or of the centered rows.
        grid_features = (
            sample != 0 if has_zeros else (sample - sample.mean(axis=1, keepdims=True)).real
        )
        self.signal_shape_ = resolve_grid(
            self.signal_shape, row_shape, grid_features, "signal_shape"
        )
        n_channels = 8 if signals.size < 2**14 else 16 if signals.size < 2**20 else 24
        peaks = _find_amplitude_peaks(sample) if has_zeros else ()
        n_rows, n_columns = (1, *self.signal_shape_)[-2:]
        layout = DenoiserLayout(
            n_rows,
            n_columns,
            n_parts=n_parts,
            is_sparse=has_zeros,
            width=n_channels,
            peaks=peaks,
        )
        self.network_ = NetworkState(self.architecture, tuple(layout), None, "denoising")
        self.history_: History = {}
        self.n_iter_ = 0

    def _train_network(
        self, signals: NDArray, groups: IntArray, *, deadline: float, is_warm_start: bool
    ) -> None:
        """Train ``network_`` on ``signals``, with new noise in every batch."""
        layout = DenoiserLayout(*self.network_.settings)
        max_validation_rows = max(16, MAX_VALIDATION_VALUES // layout.n_atoms)
        # split_rng depends only on seed_, so a warm start has the same validation rows.
        split_rng = np.random.default_rng(self.seed_)
        validation_indices, train_indices = split_validation_rows(
            groups, split_rng, self.validation_fraction, max_validation_rows
        )
        rng = np.random.default_rng([self.seed_, self.n_iter_])
        batch_size = self.batch_size or _compute_default_batch_size(layout.n_atoms)
        n_steps = self.max_iter or compute_default_step_count(
            len(train_indices), layout.n_atoms, batch_size
        )

        def make_examples(indices: IntArray, rng: np.random.Generator) -> TrainingPairs:
            clean = (signals[indices] - self.centres_) / self.scales_
            clean = split_complex_parts(clean) if layout.n_parts == 2 else clean
            return make_noisy_examples(clean.astype(np.float32), self.scales_, rng)

        def sample_training_pairs(n_pairs: int) -> TrainingPairs:
            return make_examples(rng.choice(train_indices, n_pairs), rng)

        from skcsen._networks.architectures import build_model
        from skcsen._networks.denoiser import PosteriorLoss
        from skcsen._networks.training import train_network

        model = build_model(self.network_, rng)
        if is_warm_start:
            model.set_weights(self.network_.weights)
        steps_per_call = 2**22 // (batch_size * layout.n_atoms)
        config = TrainingConfig(
            sample_training_pairs,
            validation=make_examples(validation_indices, split_rng),
            batch_size=batch_size,
            n_steps=n_steps,
            learning_rate=float(self.learning_rate),
            deadline=deadline,
            steps_per_call=steps_per_call,
        )
        batches, validation_pairs, schedule = config.make_training_inputs()
        result = train_network(
            self.network_,
            initial_model=model,
            loss=PosteriorLoss(layout),
            batches=batches,
            validation=validation_pairs,
            schedule=schedule,
            rng=rng,
            verbose=self.verbose,
            get_attributes=partial(compute_fitted_attributes, self, type(self)._finish_fit),
        )
        self._finish_fit(result)

    def _finish_fit(self, outcome: TrainingResult) -> None:
        self.network_ = outcome.network
        self.history_ = concatenate_histories(self.history_, outcome.history)
        self.n_iter_ = count_training_steps(self.history_)

    @property
    def _coordinates(self) -> CoordinateTransform:
        return CoordinateTransform(float(np.median(self.scales_)), is_complex(self.mean_))

    @property
    def _is_sparse(self) -> bool:
        return DenoiserLayout(*self.network_.settings).is_sparse

    def _make_denoiser(self, gains: FloatArray) -> NetworkDenoiser:
        return NetworkDenoiser(
            self.network_,
            centres=gains * self.centres_,
            scales=gains * self.scales_,
            mean=gains * self.mean_,
            deviations=gains * np.sqrt(self.variances_),
        )


def compute_default_step_count(
    n_rows: int, n_atoms: int, batch_size: int | None = None
) -> int:
    """Return the number of training steps for ``max_iter=None``."""
    n_values = MAX_TRAINING_VALUES * min(1, n_rows * n_atoms / FULL_DATASET_SIZE) ** 0.5
    n_examples = min(MAX_EPOCHS * n_rows, n_values / n_atoms)
    return math.ceil(n_examples / (batch_size or _compute_default_batch_size(n_atoms)))


def _compute_default_batch_size(n_atoms: int) -> int:
    return compute_batch_size(n_atoms, 2**15, 32)


def _find_amplitude_peaks(signals: NDArray) -> tuple[tuple[float, ...], ...]:
    """Return ``(variance, *mean_parts)`` for each narrow mode of the nonzero values.

    A single Gaussian per atom cannot represent these modes.
    """
    values = signals[signals != 0]
    if not len(values):
        return ()
    slab, (scale,) = fit_slab(values[:, None], np.ones(1))
    n_parts = 1 + is_complex(signals)
    means = split_complex_parts(scale * slab.centres[:, None])
    components = np.c_[slab.component_variances * scale**2 / n_parts, means[:, :n_parts]]
    peaks = components[slab.component_variances < MAX_PEAK_VARIANCE]
    # Round `peaks`, so that rescaled data has the same layout and needs no recompilation.
    return tuple(
        (float(f"{variance:.1g}"), *(round(part, 4) for part in mean_parts))
        for variance, *mean_parts in peaks.tolist()
    )
