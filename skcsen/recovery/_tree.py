"""Tree-structured Bayesian compressive sensing."""

from collections.abc import Collection
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator

from skcsen._base.fitting import Seed, draw_seed, make_rng
from skcsen._base.rows import BatchSolver
from skcsen._base.saving import define_estimator
from skcsen._base.types import IntArray, MatrixLike
from skcsen._base.validation import check_grid, check_integer_range
from skcsen._solvers.tree import build_wavelet_tree, make_tree_sampler
from skcsen.operators._bases import get_default_level, get_max_level
from skcsen.recovery._base import BaseRecovery
from skcsen.sensing._dictionaries import infer_wavelet_layout


@define_estimator
class TreeBCSRecovery(BaseRecovery):
    """Recover wavelet coefficients under a tree-structured spike-and-slab prior.

    The model is ``x = A @ c + noise``, with ``A`` the effective matrix, of shape
    (n_measurements, n_atoms). Each coefficient is zero or Gaussian, with one variance for
    each level. Its prior probability of being active is high at a root, one half under an
    active parent, and low under an inactive one. Those probabilities, the variances and the
    noise variance are inferred for each row by Gibbs sampling, and the result is the
    posterior mean ``E[c | x]``. It needs no training signals.

    Parameters
    ----------
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        The measurement matrix. ``None`` estimates it from the training pairs.
    dictionary : array-like of shape (n_atoms, n_features), default=None
        Atoms in the layout of :func:`wavelet_dictionary`. With ``None``, the signals are
        already wavelet coefficients in that layout.
    grid_shape : int or tuple of int, default=None
        The 1-D or 2-D layout of the atoms. ``None`` infers it from the dictionary, and
        otherwise assumes that it is 1-D.
    level : int, default=None
        The depth of the wavelet transform. ``None`` infers it from the dictionary, and
        otherwise uses the number of times that the grid can be halved.
    noise_variance : float or array-like, default=None
        One variance for all measurements, one for each, or a covariance matrix.
        It is a lower bound on the inferred variance.
    n_burn_in : int, default=200
        The number of initial Gibbs sweeps, which are discarded.
    n_draws : int, default=100
        The number of Gibbs sweeps that are averaged.
    real : bool, default=False
        Whether signals are real although the matrix is complex. A real ``y`` implies it.
    n_jobs : int, default=None
        The number of threads; -1 uses all processors. See :doc:`/conventions`.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the Markov chains.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it after two seconds, in a terminal or
        notebook only.

    Attributes
    ----------
    grid_shape_ : tuple of int
        The layout of the atoms, given or inferred.
    parents_ : ndarray of shape (n_atoms,)
        The index of each atom's parent, or -1.
    levels_ : ndarray of shape (n_atoms,)
        Each atom's level: 0 for the approximation, and 1 for the roots.

    References
    ----------
    He and Carin (2009), "Exploiting structure in wavelet-based Bayesian compressive
    sensing".

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import CompressiveSensor, TreeBCSRecovery, wavelet_dictionary
    >>> y = np.repeat([[1.0, 4, 2], [3, 0, 2]], [20, 24, 20], axis=1)  # steps
    >>> sensor = CompressiveSensor(measurement_rate=0.5, random_state=0).fit(y)
    >>> X = sensor.transform(y)
    >>> haar = wavelet_dictionary(64, "haar")
    >>> TreeBCSRecovery(sensor.components_, haar, random_state=0).fit(X).score(X, y) > 0.99
    True
    """

    sensing_matrix: MatrixLike | None = None
    dictionary: MatrixLike | BaseEstimator | None = None
    _: KW_ONLY
    grid_shape: int | tuple[int, ...] | None = None
    level: int | None = None
    noise_variance: float | ArrayLike | None = None
    n_burn_in: int = 200
    n_draws: int = 100
    real: bool = False
    n_jobs: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    _has_posterior = True

    def _fit_solver(self, X: NDArray, y: NDArray | None, groups: IntArray | None) -> None:
        check_integer_range(self.n_burn_in, "n_burn_in", 0)
        check_integer_range(self.n_draws, "n_draws")
        n_atoms = len(self.sensing_.atoms)
        dictionary = self.dictionary_
        layout = None if dictionary is None else infer_wavelet_layout(dictionary)
        grid, depth = layout or ((n_atoms,), get_default_level((n_atoms,)))
        if self.grid_shape is not None:
            requested_grid = check_grid(self.grid_shape, n_atoms)
            if requested_grid != grid:
                grid = requested_grid
                depth = get_default_level(grid)
        if self.level is not None:
            depth = self.level
        check_integer_range(depth, "level", 0, get_max_level(grid))
        self.grid_shape_ = grid
        self.parents_, self.levels_ = build_wavelet_tree(grid, depth)
        self.seed_ = draw_seed(make_rng(self.random_state))

    def _make_batch_solver(self, dtype: np.dtype, outputs: Collection[str]) -> BatchSolver:
        tree = (self.parents_, self.levels_)
        sweep_counts = (int(self.n_burn_in), int(self.n_draws))
        return make_tree_sampler(
            self.sensing_,
            tree,
            noise_variance=self._noise_variance,
            sweep_counts=sweep_counts,
            seed=self.seed_,
        )
