"""The fully visible Boltzmann machine as a support prior."""

import copy
from dataclasses import KW_ONLY
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.optimize import OptimizeResult, minimize
from scipy.special import logit, logsumexp
from tqdm import tqdm

from skcsen._base.arrays import compute_sigmoid, generate_row_slices
from skcsen._base.callbacks import track_epochs
from skcsen._base.fitting import Seed, draw_seed, make_rng
from skcsen._base.holdout import has_lower_loss, split_validation_rows
from skcsen._base.progress import make_progress_bar
from skcsen._base.saving import define_estimator
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import BoolArray, FloatArray
from skcsen._base.validation import (
    check_integer_range,
    check_memory_limit,
    check_real_number,
)
from skcsen._kernels.adam import apply_adam_step
from skcsen._kernels.gibbs import run_gibbs_sweep
from skcsen.priors._base import Conditionals, SupportPrior, check_parameter
from skcsen.priors._binary import (
    MAX_ENUMERATED_UNITS,
    N_BURN_IN_SWEEPS,
    N_CHAINS,
    N_TEMPERATURES,
    aggregate_masks,
    compute_bernoulli_log_likelihood,
    compute_softplus,
    enumerate_states,
    run_annealed_importance_sampling,
)
from skcsen.priors._messages import Messages, make_pairwise_messages

#: The candidates for ``weight_decay``, in decreasing order, for warm-started fits.
WEIGHT_DECAY_GRID = 4.0 ** np.arange(5, -1, -1)
#: The maximum number of training masks used to fit each ``weight_decay`` candidate.
MAX_SEARCH_ROWS = 8000
#: The numbers of steps and of chains in persistent contrastive divergence.
N_STEPS = 600
N_PERSISTENT_CHAINS = 256
#: The number of contrastive divergence steps between calls to callbacks.
STEPS_PER_EPOCH = 60


@define_estimator
class BoltzmannSupportPrior(SupportPrior):
    """A fully visible Boltzmann machine, with a coupling for every pair of atoms.

    A mask ``v`` has the log probability::

        intercept_ @ v + v @ couplings_ @ v / 2 - log_partition_

    Training first maximizes the log pseudo-likelihood, the sum of each atom's log
    probability given all other atoms, minus ``weight_decay * norm(couplings_)**2 / 4``.
    Starting from that solution, persistent contrastive divergence maximizes the
    log-likelihood minus the same penalty.

    Parameters
    ----------
    weight_decay : float, default=None
        The precision of a Gaussian prior on each coupling. ``None`` selects it by the
        pseudo-likelihood of validation rows.
    max_iter : int, default=50
        The maximum number of L-BFGS iterations for each value of ``weight_decay``.
    n_nonzero_coefs : int, default=None
        If given, only this many of each row's largest coefficients count as active.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the validation split, :meth:`sample` and the estimate of the partition
        function.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long runs in a terminal or
        notebook.

    Attributes
    ----------
    couplings_ : ndarray of shape (n_atoms, n_atoms)
        The pairwise weights: symmetric, with a zero diagonal.
    intercept_ : ndarray of shape (n_atoms,)
        The bias of each atom.
    weight_decay_ : float
        The given or selected ``weight_decay``.
    marginals_ : ndarray of shape (n_atoms,)
        The frequency with which each atom is active.
    n_iter_ : int
        The number of L-BFGS iterations in the final fit.

    References
    ----------
    Peleg, Eldar and Elad (2012), "Exploiting statistical dependencies in sparse
    representations for signal recovery". Tieleman (2008), for the second stage.

    Examples
    --------
    >>> from skcsen import BoltzmannSupportPrior
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(500, 32, n_blocks=1, random_state=0)
    >>> couplings = BoltzmannSupportPrior(random_state=0).fit(y).couplings_
    >>> bool(couplings[10, 11] > 0 > couplings[10, 20])
    True
    """

    _: KW_ONLY
    weight_decay: float | None = None
    max_iter: int = 50
    n_nonzero_coefs: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    @classmethod
    def from_parameters(
        cls, couplings: ArrayLike, intercept: ArrayLike, *, random_state: Seed = None
    ) -> Self:
        """Return a fitted prior with the given ``couplings_`` and ``intercept_``."""
        prior = cls(random_state=random_state)
        rng = make_rng(random_state)
        prior.intercept_ = check_parameter(intercept, "intercept", (None,))
        n_atoms = len(prior.intercept_)
        prior.n_features_in_ = n_atoms
        matrix = check_parameter(couplings, "couplings", (n_atoms, n_atoms))
        if not np.allclose(matrix, matrix.T) or matrix.diagonal().any():
            raise ValueError(
                "couplings must be symmetric, with a zero diagonal; got "
                f"max(abs(couplings - couplings.T)) = {np.abs(matrix - matrix.T).max():g} "
                f"and max(abs(diag(couplings))) = {np.abs(matrix.diagonal()).max():g}."
            )
        prior.couplings_ = matrix
        _, chains = prior._run_annealing(
            prior.intercept_, rng, n_chains=512, n_temperatures=500
        )
        prior.chains_ = chains != 0
        prior.marginals_ = estimate_atom_frequencies(prior.chains_)
        prior.seed_ = draw_seed(rng)
        return prior

    def make_conditionals(self) -> Conditionals:
        """Return a function that computes each atom's exact log-odds given the others."""
        return lambda masks: masks @ self.couplings_ + self.intercept_

    def make_messages(self, dtype: DTypeLike) -> Messages:
        """Return a function that runs one mean-field sweep given soft evidence."""
        return make_pairwise_messages(
            self.couplings_,
            self.intercept_,
            initial_log_odds=logit(self.marginals_),
            dtype=dtype,
        )

    @cached_property
    def log_partition_(self) -> float:
        """The log partition function, computed on first access.

        It is exact for at most 14 atoms, and is otherwise estimated by annealed importance
        sampling.
        """
        n_atoms = len(self.intercept_)
        if n_atoms <= MAX_ENUMERATED_UNITS:
            states = enumerate_states(n_atoms)
            return float(logsumexp(self._compute_unnormalized_log_probabilities(states)))
        initial_log_odds = logit(self.marginals_)
        log_ratio, _ = self._run_annealing(initial_log_odds, make_rng(self.seed_))
        initial_log_partition: float = np.sum(
            compute_softplus(initial_log_odds), dtype=float
        )
        return log_ratio + initial_log_partition

    def _fit_masks(self, masks: BoolArray, rng: np.random.Generator) -> None:
        check_integer_range(self.max_iter, "max_iter")
        if self.weight_decay is not None:
            check_real_number(self.weight_decay, "weight_decay", closed="neither")
        n_rows, n_atoms = masks.shape
        check_memory_limit("The L-BFGS optimiser state", (32, n_atoms, n_atoms))
        validation_indices, train_indices = split_validation_rows(n_rows, rng)
        # `parameters` stores the centered couplings, with the biases on the diagonal.
        parameters = np.diag(logit(self.marginals_))
        weight_decay = self.weight_decay
        # The initial Gibbs states of sample(), in [0, 1] until the first sweep.
        self.chains_ = aggregate_masks(masks, max_group_count=N_PERSISTENT_CHAINS)
        with make_progress_bar(None, "Training the prior", self.verbose, "step") as bar:
            if weight_decay is None:
                weight_decay = WEIGHT_DECAY_GRID[0]
                validation_masks = masks[validation_indices]
                best_losses = None
                for candidate_decay in WEIGHT_DECAY_GRID if len(validation_masks) else []:
                    candidate = self._maximize_pseudo_likelihood(
                        parameters,
                        masks[train_indices[:MAX_SEARCH_ROWS]],
                        weight_decay=candidate_decay,
                        bar=bar,
                    )
                    losses = -compute_bernoulli_log_likelihood(
                        validation_masks,
                        self._compute_conditional_log_odds(candidate, validation_masks),
                    )
                    if best_losses is not None and not has_lower_loss(
                        losses, best_losses, 0
                    ):
                        break
                    parameters = candidate
                    weight_decay = candidate_decay
                    best_losses = losses
            parameters = self._maximize_pseudo_likelihood(
                parameters, masks, weight_decay=weight_decay, bar=bar
            )
            self.weight_decay_ = float(weight_decay)
            self._run_contrastive_divergence(
                parameters, masks, weight_decay=weight_decay, rng=rng, bar=bar
            )

    def _compute_conditional_log_odds(
        self, parameters: FloatArray, masks: BoolArray
    ) -> FloatArray:
        """Return ``(masks - marginals_) @ couplings + biases``.

        ``parameters``, (n_atoms, n_atoms), holds the biases on its diagonal and the
        couplings elsewhere.
        """
        couplings = parameters.astype(np.float32)
        np.fill_diagonal(couplings, 0)
        centered_masks: FloatArray = masks - self.marginals_.astype(np.float32)
        return centered_masks @ couplings + parameters.diagonal().astype(np.float32)

    def _maximize_pseudo_likelihood(
        self,
        initial_parameters: FloatArray,
        masks: BoolArray,
        *,
        weight_decay: float,
        bar: tqdm,
    ) -> FloatArray:
        """Return the parameters that maximize the penalized pseudo-likelihood, by L-BFGS.

        They have the layout that :meth:`_compute_conditional_log_odds` takes.
        """
        n_rows, n_atoms = masks.shape
        means = self.marginals_
        upper_indices = np.triu_indices(n_atoms)
        # Precondition by the diagonal of the Hessian for independent atoms.
        variances = means * (1 - means)
        curvatures = 2 * n_rows * np.outer(variances, variances) + weight_decay
        np.fill_diagonal(curvatures, n_rows * variances + 1)
        scales = 1 / np.sqrt(curvatures[upper_indices])

        def unpack_parameters(vector: FloatArray) -> FloatArray:
            entries = vector * scales
            matrix = np.empty((n_atoms, n_atoms))
            matrix[upper_indices] = entries
            matrix.T[upper_indices] = entries
            return matrix

        def compute_loss_and_gradient(vector: FloatArray) -> tuple[float, FloatArray]:
            parameters = unpack_parameters(vector)
            biases = parameters.diagonal()
            couplings = parameters - np.diag(biases)
            penalty = weight_decay * np.square(couplings).sum() / 4
            # One pseudo-observation, equal to `means`, keeps every bias finite.
            loss = penalty - compute_bernoulli_log_likelihood(means, biases)
            coupling_gradient = np.zeros((n_atoms, n_atoms))
            bias_gradient = compute_sigmoid(biases) - means
            for rows in generate_row_slices(n_rows, n_atoms, 2**21):
                log_odds = self._compute_conditional_log_odds(parameters, masks[rows])
                errors = compute_sigmoid(log_odds) - masks[rows]
                loss -= compute_bernoulli_log_likelihood(masks[rows], log_odds).sum()
                coupling_gradient += (masks[rows] - means.astype(np.float32)).T @ errors
                bias_gradient += errors.sum(axis=0, dtype=float)
            gradient = coupling_gradient + coupling_gradient.T + weight_decay * couplings
            np.fill_diagonal(gradient, bias_gradient)
            bar.update()
            return float(loss), gradient[upper_indices] * scales

        with track_epochs(
            self.max_iter, name="pseudo-likelihood", epoch_name="iteration"
        ) as tracker:

            def report_iteration(intermediate_result: OptimizeResult) -> None:
                tracker.begin_epoch()  # SciPy has no hook before an iteration
                if tracker.end_epoch():
                    raise StopIteration

            result = minimize(
                compute_loss_and_gradient,
                initial_parameters[upper_indices] / scales,
                jac=True,
                method="L-BFGS-B",
                callback=report_iteration,
                options={"maxiter": self.max_iter, "ftol": 1e-7},
            )
        self.n_iter_ = max(1, result.nit)
        return unpack_parameters(result.x)

    def _run_contrastive_divergence(
        self,
        initial_parameters: FloatArray,
        masks: BoolArray,
        *,
        weight_decay: float,
        rng: np.random.Generator,
        bar: tqdm,
    ) -> None:
        """Fit ``couplings_`` and ``intercept_`` to the mean and covariance of ``masks``.

        Pseudo-likelihood depends only on masks within Hamming distance 1 of the data, so
        its solution may put most of its probability mass far from the data.
        """
        n_rows, n_atoms = masks.shape
        means = self.marginals_.astype(np.float32)
        couplings = initial_parameters.astype(np.float32)
        biases = initial_parameters.diagonal().astype(np.float32)
        np.fill_diagonal(couplings, 0)
        chunks = (masks[rows] - means for rows in generate_row_slices(n_rows, n_atoms))
        covariance = sum(chunk.T @ chunk for chunk in chunks) / np.float32(n_rows)
        states = masks[rng.integers(n_rows, size=N_PERSISTENT_CHAINS)].astype(np.float32)
        coupling_moments = np.zeros((2, n_atoms * n_atoms), np.float32)
        bias_moments = np.zeros((2, n_atoms), np.float32)

        def run_step(step: int) -> None:
            thresholds = rng.logistic(means @ couplings - biases, size=states.shape)
            run_gibbs_sweep(states, states @ couplings, couplings, 1.0, thresholds)
            centered = states - means
            coupling_gradient = covariance - centered.T @ centered / N_PERSISTENT_CHAINS
            bias_gradient = -centered.mean(axis=0)
            # Scale `learning_rate` by 1 / n_atoms: each log-odds sums n_atoms couplings.
            learning_rate = min(0.01, 0.4 / n_atoms) * (1 - step / N_STEPS)
            apply_adam_step(
                couplings.ravel(),
                coupling_gradient.ravel(),
                coupling_moments,
                learning_rate,
                weight_decay / n_rows,
                step + 1,
            )
            apply_adam_step(
                biases, bias_gradient, bias_moments, learning_rate, 0.0, step + 1
            )
            np.fill_diagonal(couplings, 0)
            bar.update()

        def get_attributes(rng: np.random.Generator) -> dict[str, object]:
            symmetric_couplings = (couplings.astype(float) + couplings.T) / 2
            return {
                "couplings_": symmetric_couplings,
                "intercept_": biases - symmetric_couplings @ self.marginals_,
                "seed_": draw_seed(rng),
            }

        first_steps = range(0, N_STEPS, STEPS_PER_EPOCH)
        with track_epochs(len(first_steps)) as tracker:
            for first_step in first_steps:
                tracker.begin_epoch()
                for step in range(first_step, min(first_step + STEPS_PER_EPOCH, N_STEPS)):
                    run_step(step)
                if tracker.end_epoch(partial(get_attributes, rng=copy.deepcopy(rng))):
                    break
        self.__dict__.update(get_attributes(rng))

    def _compute_unnormalized_log_probabilities(self, masks: FloatArray) -> FloatArray:
        return (masks * (self.intercept_ + masks @ self.couplings_ / 2)).sum(axis=1)

    def _compute_log_probabilities(self, masks: FloatArray) -> FloatArray:
        return self._compute_unnormalized_log_probabilities(masks) - self.log_partition_

    def _run_annealing(
        self,
        initial_log_odds: FloatArray,
        rng: np.random.Generator,
        n_chains: int = N_CHAINS,
        n_temperatures: int = N_TEMPERATURES,
    ) -> tuple[float, FloatArray]:
        """Run :func:`run_annealed_importance_sampling` from independent atoms."""
        couplings = np.array(self.couplings_)
        # `interactions` caches `states @ couplings`, and is updated by run_gibbs_sweep.
        interactions: FloatArray = np.empty(0)

        def run_transition(
            states: FloatArray, old_beta: float, new_beta: float
        ) -> tuple[FloatArray, FloatArray]:
            nonlocal interactions
            if old_beta == 0:
                interactions = states @ couplings
            atom_terms = states * (self.intercept_ - initial_log_odds + interactions / 2)
            increments = (new_beta - old_beta) * atom_terms.sum(axis=1)
            biases = new_beta * self.intercept_ + (1 - new_beta) * initial_log_odds
            thresholds = rng.logistic(-biases, size=states.shape)
            run_gibbs_sweep(states, interactions, couplings, new_beta, thresholds)
            return increments, states

        return run_annealed_importance_sampling(
            initial_log_odds,
            run_transition,
            rng,
            n_chains=n_chains,
            n_temperatures=n_temperatures,
        )

    def _sample_masks(self, n_samples: int, rng: np.random.Generator) -> FloatArray:
        states = self.chains_[rng.integers(len(self.chains_), size=n_samples)].astype(float)
        couplings = np.array(self.couplings_)
        interactions = states @ couplings
        for _ in range(N_BURN_IN_SWEEPS):
            thresholds = rng.logistic(-self.intercept_, size=states.shape)
            run_gibbs_sweep(states, interactions, couplings, 1.0, thresholds)
        return states
