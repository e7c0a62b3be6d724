"""Classification by estimating a query's support in a dictionary of training samples."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_softmax, softmax
from sklearn.preprocessing import normalize

from skcsen._base.arrays import (
    apply_leaky_relu,
    compute_rms,
    compute_row_energies,
    generate_row_slices,
    get_real_dtype,
)
from skcsen._base.callbacks import compute_fitted_attributes
from skcsen._base.fitting import Seed, make_fit_atomic, make_rng
from skcsen._base.holdout import has_lower_loss, split_validation_rows
from skcsen._base.saving import define_estimator
from skcsen._base.types import FloatArray, IntArray, Shape
from skcsen._base.validation import check_option, check_real_number
from skcsen._networks.network import (
    MAX_VALIDATION_ROWS,
    PAPER_ARCHITECTURES,
    BatchSource,
    NetworkState,
    TrainingResult,
    check_architecture,
    check_schedule,
)
from skcsen.classification._base import SampleClassifier
from skcsen.classification._layout import compute_block_layout
from skcsen.proxy._classes import (
    apply_readout,
    fit_inverse_temperature,
    fit_readout,
    select_atom_indices,
    sum_by_class,
)
from skcsen.proxy._samples import (
    LINEAR_RIDGE,
    KernelSettings,
    SampleCoder,
    select_kernel_settings,
)

if TYPE_CHECKING:
    import keras

#: The maximum number of proxies, each of length n_atoms, that the network is trained on.
MAX_TRAINING_ROWS = 6000
#: With ``max_iter=None``, the target value of ``n_epochs * n_rows * n_grid_cells``.
CELL_BUDGET = 2e7
#: The maximum number of epochs with ``max_iter=None``.
MAX_EPOCHS = 20


@define_estimator
class CSENClassifier(SampleClassifier):
    """Classify a query by estimating its support in a dictionary of training samples.

    The atoms are training samples, arranged on a 2-D grid with one block per class. The
    proxy of a query is its kernel ridge code ``inv(K + ridge * I) @ k``, where ``K`` is the
    kernel matrix of the atoms and ``k`` is the kernel between the atoms and the query. A
    convolutional network maps the proxy to a support map. The class probabilities are the
    softmax of the map's block sums, and training minimises their cross-entropy.

    Parameters
    ----------
    kernel : {"rbf", "linear"}, default="rbf"
        ``"rbf"`` selects the kernel width, and the whitening and scaling of the samples, by
        leave-one-out loss. If ``ridge`` is ``None``, a linear kernel is also a candidate.
        ``"linear"`` is the paper's method, in which samples and proxies have unit norm.
    ridge : float, default=None
        The ridge penalty of the proxy. ``None`` selects it by leave-one-out loss, or is
        1e-5 with ``kernel="linear"``.
    n_atoms_per_class : int, default=None
        The maximum number of training samples per class that are used as atoms. ``None``
        uses all, up to 4,096 in total.
    leave_one_out : bool, default=True
        Whether the network is also trained on the atoms, each encoded by all other atoms.
        ``False`` is the paper's split: only samples that are not atoms train the network.
    architecture : str or callable, default="slim"
        As in :class:`CSENSupportEstimator`. ``"slim"`` is initialised to a leaky ReLU of
        the proxy. It is selected only if its validation loss is significantly lower than
        that of a logistic regression on each class's positive coefficients, negative
        coefficients and size.
    max_iter : int, default=None
        The maximum number of epochs. ``None`` is 20 for a small training set, and decreases
        towards 1 as the training set grows.
    batch_size : int, default=None
        The number of rows per gradient step. ``None`` is 32, or fewer on grids of over
        1,024 cells.
    learning_rate : float, default=2e-3
        The peak learning rate of Adam.
    learning_rate_schedule : {"cosine", "constant"}, default="cosine"
        ``"cosine"`` warms up, then decays to zero at ``max_iter``.
    validation_fraction : float, default=None
        The fraction of rows held out to select the epoch and calibrate the probabilities.
        ``None`` is one fifth.
    n_iter_no_change : int or None, default=3
        Stop after this many epochs without a decrease of the validation loss.
    random_state : int, RandomState, Generator or None, default=None
        The seed of the validation split, the initial weights and the shuffling.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long computations in a
        terminal or notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    atom_indices_ : ndarray of shape (n_atoms,)
        The training row index of each atom. Atoms are sorted by class.
    atom_classes_ : ndarray of shape (n_atoms,)
        The index in ``classes_`` of each atom.
    grid_shape_ : tuple of int
        The height and width of the grid.
    cells_ : ndarray of shape (n_atoms,)
        Each atom's index in the flattened grid.
    coder_ : object or None
        The kernel ridge encoder that computes the proxies. It is ``None`` if ``X`` is the
        output of a :class:`ProxyTransformer` fitted with the same labels; such proxies are
        detected and used directly.
    weights_ : list of ndarray
        The network's weights at ``best_epoch_``.
    history_ : dict of ndarray
        ``"loss"`` and ``"val_loss"`` after each epoch.
    n_iter_ : int
        The number of epochs that were run.
    best_epoch_ : int
        The selected epoch, counted from 1, or 0 if none improved on the initial model.

    References
    ----------
    Yamac, Ahishali, Kiranyaz and Gabbouj (2023), "Convolutional sparse support estimator
    network (CSEN): from energy-efficient support estimation to learning-aided compressive
    sensing", referred to above as "the paper".

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skcsen import CSENClassifier
    >>> X, labels = load_digits(return_X_y=True)
    >>> csen = CSENClassifier(random_state=0).fit(X[:300], labels[:300])
    >>> csen.score(X[300:400], labels[300:400]) > 0.85
    True
    >>> closest = csen.atom_indices_[csen.transform(X[300:301]).argmax()]
    >>> bool(labels[closest] == labels[300])
    True
    """

    _: KW_ONLY
    kernel: str = "rbf"
    ridge: float | None = None
    n_atoms_per_class: int | None = None
    leave_one_out: bool = True
    architecture: str | Callable[[Shape], "keras.Model"] = "slim"
    max_iter: int | None = None
    batch_size: int | None = None
    learning_rate: float = 2e-3
    learning_rate_schedule: str = "cosine"
    validation_fraction: float | None = None
    n_iter_no_change: int | None = 3
    random_state: Seed = None
    verbose: bool | None = None

    @make_fit_atomic
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Build the dictionary, and train the network.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training samples, or their proxies. Images are flattened.
        y : array-like of shape (n_samples,)
            The class labels.
        """
        check_architecture(self.architecture)
        check_option(self.kernel, "kernel", ("rbf", "linear"))
        if self.ridge is not None:
            check_real_number(self.ridge, "ridge", 1e-10)
        X, labels = self._select_atoms(X, y)
        self.coder_ = None
        # `default_atom_indices` are the rows that a preceding ProxyTransformer uses as
        # atoms.
        default_atom_indices = select_atom_indices(labels)
        if _is_proxy_matrix(X, default_atom_indices):
            if (self.kernel, self.ridge, self.n_atoms_per_class) != ("rbf", None, None):
                raise ValueError(
                    "kernel, ridge and n_atoms_per_class must be 'rbf', None and None "
                    f"when X contains proxies; got kernel={self.kernel!r}, "
                    f"ridge={self.ridge} and n_atoms_per_class={self.n_atoms_per_class}. "
                    "To set these parameters, remove the ProxyTransformer."
                )
            self.atom_indices_ = default_atom_indices
            self.atom_classes_ = labels[default_atom_indices]
        elif _is_rescaled_proxy_matrix(X, default_atom_indices):
            raise ValueError(
                f"X must contain samples or unmodified proxies; got X of shape {X.shape} "
                "that appears to contain proxies modified by a step after the "
                "ProxyTransformer: the atom rows have a large diagonal, which test rows "
                "will not have. Move that step before the ProxyTransformer, or remove one "
                "of the two steps."
            )
        else:
            # Check the kernel matrix size before select_kernel_settings, which runs before
            # the same check in SampleCoder.fit.
            atom_count = len(self.atom_indices_)
            self._check_atom_memory("The atoms' kernel matrix", (3, atom_count, atom_count))
            atoms = X[self.atom_indices_]
            settings = KernelSettings(gamma=None, ridge=self.ridge or LINEAR_RIDGE)
            if self.kernel == "rbf":
                settings = select_kernel_settings(atoms, self.atom_classes_, self.ridge)
            self.coder_ = SampleCoder.fit(atoms, settings)
        self.grid_shape_, self.cells_ = compute_block_layout(self.atom_classes_)
        self.is_linear_ = self.kernel == "linear"

        rng = make_rng(self.random_state)
        row_indices, proxies = self._compute_training_proxies(X, labels, rng)
        self.proxy_unit_ = compute_rms(proxies)
        self._fit_network(proxies, labels[row_indices], rng)
        return self

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return probabilities, (n_samples, n_classes), calibrated on validation rows."""
        return softmax(self._predict_class_scores(X), axis=1)

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return the support maps: each atom's contribution to the logit of its class.

        The shape is (n_samples, n_atoms), and column ``j`` corresponds to training row
        ``atom_indices_[j]``.
        """
        rows = self._check_queries(X)
        support_maps = np.empty((len(rows), self._n_features_out), get_real_dtype(rows))
        for chunk in generate_row_slices(len(rows), self._n_features_out, 2**22):
            support_maps[chunk] = self._compute_support_maps(rows[chunk])
        return support_maps

    def _compute_training_proxies(
        self, X: FloatArray, labels: IntArray, rng: np.random.Generator
    ) -> tuple[IntArray, FloatArray]:
        """Return the indices in ``X`` of the network's training rows, and their proxies.

        A row that is an atom gets its leave-one-out proxy, to match the proxies of queries.
        """
        atom_index_by_row = np.full(len(X), -1)  # -1 for a row that is not an atom
        atom_index_by_row[self.atom_indices_] = np.arange(len(self.atom_indices_))
        # Leave-one-out encoding requires a second atom of the same class.
        has_second_atom = np.bincount(self.atom_classes_)[labels] > 1
        can_leave_out = has_second_atom & bool(self.leave_one_out)
        row_indices = np.flatnonzero((atom_index_by_row < 0) | can_leave_out)
        if not len(row_indices) and not self.leave_one_out:
            raise ValueError(
                "leave_one_out=False requires training rows that are not atoms; got "
                f"n_atoms_per_class={self.n_atoms_per_class}, which selects all {len(X)} "
                "rows as atoms. Set n_atoms_per_class below the number of samples per "
                "class."
            )
        if not len(row_indices):
            # Each class has one sample, so train on the in-sample proxies.
            return np.arange(len(X)), self._compute_proxies(X)
        row_indices = rng.permutation(row_indices)[:MAX_TRAINING_ROWS]
        proxies = X[row_indices].astype(float)
        if self.coder_ is not None:
            proxies = self.coder_.transform(proxies)
        # An atom's leave-one-out ridge code is its full code divided by 1 - leverage, with
        # its own coefficient set to zero.
        atom_rows = np.flatnonzero(atom_index_by_row[row_indices] >= 0)
        atom_columns = atom_index_by_row[row_indices[atom_rows]]
        leverages = proxies[atom_rows, atom_columns]
        proxies[atom_rows] /= np.maximum(1 - leverages, 1e-12)[:, None]
        proxies[atom_rows, atom_columns] = 0
        return row_indices, normalize(proxies) if self.is_linear_ else proxies

    def _fit_network(
        self, proxies: FloatArray, labels: IntArray, rng: np.random.Generator
    ) -> None:
        inputs = self._make_grid_inputs(proxies)
        schedule = check_schedule(self, min(CELL_BUDGET / inputs.size, MAX_EPOCHS))
        validation_indices, train_indices = split_validation_rows(
            len(inputs), rng, self.validation_fraction, max_count=MAX_VALIDATION_ROWS
        )

        from skcsen._networks.architectures import build_model, initialize_positive_scores
        from skcsen._networks.losses import BlockLoss
        from skcsen._networks.training import train_network

        network = NetworkState(self.architecture, self.grid_shape_)
        model = build_model(network, rng)
        initialize_positive_scores(model)
        initial_network = replace(network, weights=list(map(np.array, model.get_weights())))
        self.network_ = initial_network
        n_classes = len(self.classes_)
        # `inverse_temperature` converts block sums to the block means of the CSEN paper.
        # For architecture="slim", it is fitted to the initial network's output, a leaky
        # ReLU of `inputs`.
        inverse_temperature = n_classes / len(self.cells_)
        if self.architecture == "slim":
            block_sums = sum_by_class(
                apply_leaky_relu(inputs[:, self.cells_]), self.atom_classes_
            )
            inverse_temperature = fit_inverse_temperature(block_sums, labels)[0]
        cell_classes = np.full(inputs.shape[1], n_classes)  # n_classes for an unused cell
        cell_classes[self.cells_] = self.atom_classes_
        loss = BlockLoss(tuple(cell_classes.tolist()), n_classes, self._is_rectified)
        targets = np.c_[labels, np.full(len(labels), inverse_temperature)]
        batches = BatchSource.from_arrays(
            (inputs[train_indices], targets[train_indices]), self.batch_size, rng
        )
        validation_pairs = (inputs[validation_indices], targets[validation_indices])
        finish_fit = partial(
            type(self)._finish_fit,
            initial_network=initial_network,
            initial_inverse_temperature=inverse_temperature,
            inputs=inputs,
            proxies=proxies,
            labels=labels,
            validation_indices=validation_indices,
            train_indices=train_indices,
        )
        result = train_network(
            network,
            initial_model=model,
            loss=loss,
            batches=batches,
            validation=validation_pairs,
            schedule=schedule,
            rng=rng,
            verbose=self.verbose,
            get_attributes=partial(compute_fitted_attributes, self, finish_fit),
        )
        finish_fit(self, outcome=result)

    def _finish_fit(
        self,
        *,
        outcome: TrainingResult,
        initial_network: NetworkState,
        initial_inverse_temperature: float,
        inputs: FloatArray,
        proxies: FloatArray,
        labels: IntArray,
        validation_indices: IntArray,
        train_indices: IntArray,
    ) -> None:
        """Calibrate the trained network, and select it or the logistic ``readout_``."""
        self.network_, self.best_epoch_, self.history_ = outcome
        self.n_iter_ = len(self.history_["loss"])

        indices = validation_indices if len(validation_indices) else train_indices
        scores = sum_by_class(self._run_network(inputs[indices]), self.atom_classes_)
        # sharpness_ is the inverse temperature of the softmax.
        self.sharpness_ = fit_inverse_temperature(scores, labels[indices])[0]
        if self.architecture != "slim":
            return
        self.readout_ = fit_readout(proxies, self.atom_classes_, labels)[0]
        readout_maps = apply_readout(proxies[indices], self.atom_classes_, self.readout_)
        readout_logits = sum_by_class(readout_maps, self.atom_classes_)
        network_losses = _compute_log_losses(self.sharpness_ * scores, labels[indices])
        readout_losses = _compute_log_losses(readout_logits, labels[indices])
        # Require 50 validation rows, since log losses are skewed and a smaller sample
        # underestimates their standard error.
        has_enough_rows = len(validation_indices) >= 50
        if not (
            has_enough_rows and has_lower_loss(network_losses, readout_losses, n_errors=2)
        ):
            self.network_ = initial_network
            self.best_epoch_ = 0
            self.sharpness_ = initial_inverse_temperature

    @property
    def weights_(self) -> list[NDArray]:
        """The network's weights."""
        return self.network_.weights

    @property
    def _is_rectified(self) -> bool:
        return self.network_.architecture in PAPER_ARCHITECTURES

    def _compute_proxies(self, X: FloatArray) -> FloatArray:
        proxies = X if self.coder_ is None else self.coder_.transform(X)
        return normalize(proxies) if self.is_linear_ else proxies

    def _make_grid_inputs(self, proxies: FloatArray) -> FloatArray:
        """Return scaled ``proxies`` on the flattened grid, with zeros in unused cells."""
        inputs = np.zeros((len(proxies), np.prod(self.grid_shape_)), np.float32)
        inputs[:, self.cells_] = proxies / self.proxy_unit_
        return inputs

    def _run_network(self, inputs: FloatArray) -> FloatArray:
        """Return the network's outputs at the atoms' cells, (n_samples, n_atoms)."""
        outputs = self.network_.run(inputs)
        return (outputs.clip(0) if self._is_rectified else outputs)[:, self.cells_]

    def _compute_support_maps(self, X: FloatArray) -> FloatArray:
        proxies = self._compute_proxies(X)
        if self.network_.architecture == "slim" and not self.best_epoch_:
            return apply_readout(proxies, self.atom_classes_, self.readout_)
        return self.sharpness_ * self._run_network(self._make_grid_inputs(proxies))

    def _compute_class_scores(self, X: FloatArray) -> FloatArray:
        return sum_by_class(self._compute_support_maps(X), self.atom_classes_)


def _compute_log_losses(logits: FloatArray, labels: IntArray) -> FloatArray:
    """Return each row's cross-entropy between ``softmax(logits)`` and its label."""
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]


def _is_proxy_matrix(X: FloatArray, atom_indices: IntArray) -> bool:
    """Return whether ``X[atom_indices]`` is the hat matrix of a ridge regression."""
    if X.shape[1] != len(atom_indices):
        return False
    hat_matrix = X[atom_indices].astype(float)
    leverages = hat_matrix.diagonal()
    energies = compute_row_energies(hat_matrix)
    # A ridge hat matrix H is symmetric with eigenvalues in [0, 1), so that
    # diag(H @ H) < diag(H) in every non-zero row.
    is_contractive = ((energies < leverages) | (energies == 0)).all()
    return bool(
        leverages.any()
        and np.abs(hat_matrix - hat_matrix.T).max() < 1e-5
        and is_contractive
    )


def _is_rescaled_proxy_matrix(X: FloatArray, atom_indices: IntArray) -> bool:
    """Return whether ``X[atom_indices]`` resembles a hat matrix with rescaled columns.

    Its diagonal entries then rank high within their columns. That also holds for a kernel
    matrix, which is excluded because it is symmetric.
    """
    if X.shape[1] != len(atom_indices):
        return False
    atom_rows = X[atom_indices]
    # Under the null hypothesis, each diagonal entry's rank is uniform on [-1, 1], so
    # mean_rank has a standard error of 1 / sqrt(3 * n_atoms).
    mean_rank = np.sign(atom_rows.diagonal() - atom_rows).mean()
    is_symmetric = np.abs(atom_rows - atom_rows.T).max() <= 1e-5 * np.abs(atom_rows).max()
    return bool(mean_rank > 5 / np.sqrt(3 * len(atom_indices)) and not is_symmetric)
