"""The deep belief network as a support prior."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import logsumexp, softmax

from skcsen._base.arrays import compute_sigmoid, generate_row_slices
from skcsen._base.fitting import Seed, draw_seed, make_rng
from skcsen._base.saving import define_estimator
from skcsen._base.types import BoolArray, FloatArray
from skcsen._base.validation import check_integer_range, check_option
from skcsen.priors._base import Conditionals, LayeredPrior, check_parameter
from skcsen.priors._binary import (
    compute_bernoulli_log_likelihood,
    compute_softplus,
    sample_bernoulli,
)
from skcsen.priors._machine import RestrictedBoltzmannMachine
from skcsen.priors._training import (
    TrainedRBM,
    check_training_parameters,
    train_boltzmann_machine,
)

#: The number of importance samples per row is MULTIPLICATIONS_PER_ROW divided by the
#: number of weights, clipped to [MIN_IMPORTANCE_SAMPLES, MAX_IMPORTANCE_SAMPLES].
MULTIPLICATIONS_PER_ROW = 2**21
MIN_IMPORTANCE_SAMPLES = 16
MAX_IMPORTANCE_SAMPLES = 4096


@define_estimator
class DBNSupportPrior(LayeredPrior):
    """A deep belief network over supports, trained greedily layer by layer.

    The top two layers form a restricted Boltzmann machine, and each lower layer is sampled
    conditionally on the layer above it. The probability of a mask ``v`` is therefore the
    expectation of ``p(v | h)`` over the states ``h`` of the first hidden layer.

    Parameters
    ----------
    hidden_layer_sizes : sequence of int or None, default=(None, None)
        The number of units in each hidden layer, from the bottom. ``None`` is the smaller
        of the size of the layer below and ``n_samples // 16``.
    estimate : {"importance", "top_down"}, default="importance"
        How :meth:`score_samples` estimates that expectation. ``"importance"`` samples
        ``h`` from a bottom-up pass, and its log probabilities are biased low.
        ``"top_down"`` averages over ``n_passes`` samples of ``h`` from the model: its
        probabilities sum to exactly 1 over all masks, but are far less accurate for masks
        with many atoms.
    n_passes : int, default=500
        The number of top-down passes.
    method : {"pcd", "cd"}, default="pcd"
        As in :class:`RBMSupportPrior`, for each layer.
    n_gibbs_steps : int, default=2
        As in :class:`RBMSupportPrior`.
    learning_rate : float, default=None
        As in :class:`RBMSupportPrior`.
    batch_size : int, default=64
        As in :class:`RBMSupportPrior`.
    max_iter : int, default=None
        As in :class:`RBMSupportPrior`.
    weight_decay : float, default=3.0
        As in :class:`RBMSupportPrior`.
    n_nonzero_coefs : int, default=None
        If given, only this many of each row's largest coefficients count as active.
    random_state : int, RandomState, Generator or None, default=None
        Seeds training, :meth:`sample` and the estimates of probabilities.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long runs in a terminal or
        notebook.

    Attributes
    ----------
    components_ : list of ndarray
        The weights of each hidden layer, of shape (n_units, n_units_below).
    intercepts_ : list of ndarray
        The biases of each layer, starting with the visible layer.
    pass_log_odds_ : ndarray of shape (n_passes, n_atoms)
        The log-odds of the atoms at the end of each top-down pass.
    marginals_ : ndarray of shape (n_atoms,)
        The frequency with which each atom is active.
    n_iter_ : int
        The number of epochs run for the top layer. The other layers have the same number,
        unless a callback stops them early.

    References
    ----------
    Hinton, Osindero and Teh (2006). As a prior over supports: Polania and Barner (2017).

    Examples
    --------
    >>> from skcsen import DBNSupportPrior
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(500, 32, n_blocks=1, random_state=0)
    >>> dbn = DBNSupportPrior((24, 12), random_state=0).fit(y)
    >>> dbn.transform(y).shape, dbn.sample(3).shape
    ((500, 12), (3, 32))
    """

    hidden_layer_sizes: Sequence[int | None] = (None, None)
    _: KW_ONLY
    estimate: str = "importance"
    n_passes: int = 500
    method: str = "pcd"
    n_gibbs_steps: int = 2
    learning_rate: float | None = None
    batch_size: int = 64
    max_iter: int | None = None
    weight_decay: float = 3.0
    n_nonzero_coefs: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    @classmethod
    def from_parameters(
        cls,
        components: Sequence[ArrayLike],
        intercepts: Sequence[ArrayLike],
        *,
        estimate: str = "importance",
        n_passes: int = 500,
        random_state: Seed = None,
    ) -> Self:
        """Return a fitted prior with the given ``components_`` and ``intercepts_``."""
        if not 0 < len(components) == len(intercepts) - 1:
            raise ValueError(
                "intercepts must have one more array than components, which must not be "
                f"empty; got len(intercepts)={len(intercepts)} and "
                f"len(components)={len(components)}."
            )
        biases = [check_parameter(bias, "intercepts", (None,)) for bias in intercepts]
        machines = []
        for weights, visible_bias, hidden_bias in zip(
            components, biases[:-1], biases[1:], strict=True
        ):
            shape = (len(hidden_bias), len(visible_bias))
            checked_weights = check_parameter(weights, "components", shape)
            machines.append(
                RestrictedBoltzmannMachine(checked_weights, visible_bias, hidden_bias)
            )
        sizes = tuple(len(bias) for bias in biases[1:])
        prior = cls(sizes, estimate=estimate, n_passes=n_passes, random_state=random_state)
        prior._check_scoring_parameters()
        rng = make_rng(random_state)
        prior._set_rbm_layers(machines, machines[-1].sample_equilibrium_chains(rng), rng)
        prior.marginals_ = compute_sigmoid(prior.pass_log_odds_).mean(axis=0)
        prior.n_features_in_ = len(biases[0])
        return prior

    def make_conditionals(self) -> Conditionals:
        """Return a function that computes each atom's log-odds given the others.

        They are exact for the mixture of Bernoulli distributions ``pass_log_odds_``.
        """
        log_odds = self.pass_log_odds_
        log_normalizers = compute_softplus(log_odds).sum(axis=1)
        odds = np.exp(log_odds.clip(-300, 300))
        inverse_odds = np.exp(-log_odds.clip(-300, 300))

        def compute_log_odds(masks: NDArray) -> FloatArray:
            responsibilities = softmax(masks @ log_odds.T - log_normalizers, axis=1)
            return np.where(
                masks,
                -np.log(responsibilities @ inverse_odds),
                np.log(responsibilities @ odds),
            )

        return compute_log_odds

    @property
    def components_(self) -> list[FloatArray]:
        """The weights of each hidden layer."""
        return [machine.weights for machine in self._rbm_layers]

    @property
    def intercepts_(self) -> list[FloatArray]:
        """The biases of each layer."""
        visible_biases = [machine.visible_bias for machine in self._rbm_layers]
        return [*visible_biases, self._rbm_layers[-1].hidden_bias]

    @property
    def _rbm_layers(self) -> list[RestrictedBoltzmannMachine]:
        return [RestrictedBoltzmannMachine(*layer) for layer in self.layers_]

    def _check_scoring_parameters(self) -> None:
        check_option(self.estimate, "estimate", ("importance", "top_down"))
        check_integer_range(self.n_passes, "n_passes")

    def _set_rbm_layers(
        self,
        machines: list[RestrictedBoltzmannMachine],
        chains: BoolArray,
        rng: np.random.Generator,
    ) -> None:
        self.layers_ = [list(machine) for machine in machines]
        self.chains_ = chains
        self.seed_ = draw_seed(rng)
        self.pass_log_odds_ = self._run_top_down_passes(self.n_passes, rng)

    def _fit_masks(self, masks: BoolArray, rng: np.random.Generator) -> None:
        check_training_parameters(self)
        self._check_scoring_parameters()
        sizes = np.atleast_1d(np.array(self.hidden_layer_sizes, dtype=object))
        check_integer_range(len(sizes), "The length of hidden_layer_sizes")
        for size in sizes:
            check_integer_range(1 if size is None else size, "hidden_layer_sizes")
        machines: list[RestrictedBoltzmannMachine] = []
        for size in sizes:
            if machines:
                masks = _sample_hidden_masks(machines[-1], masks, rng)
            finish_fit = partial(type(self)._finish_fit, lower_machines=machines)
            trained = train_boltzmann_machine(
                masks, n_hidden=size, estimator=self, rng=rng, finish_fit=finish_fit
            )
            machines.append(trained.machine)
        self._finish_fit(trained, rng, lower_machines=machines[:-1])

    def _finish_fit(
        self,
        trained: TrainedRBM,
        rng: np.random.Generator,
        lower_machines: list[RestrictedBoltzmannMachine],
    ) -> None:
        self.n_iter_ = trained.epoch_count
        self._set_rbm_layers([*lower_machines, trained.machine], trained.chains, rng)

    def _run_top_down_passes(self, n_passes: int, rng: np.random.Generator) -> FloatArray:
        """Return the atoms' log-odds, (n_passes, n_atoms), by ancestral sampling."""
        top = self._rbm_layers[-1]
        top_states = top.sample_visible_units(self.chains_, n_passes, rng)
        log_odds = top.compute_hidden_log_odds(top_states)
        for machine in reversed(self._rbm_layers):
            h = sample_bernoulli(compute_sigmoid(log_odds), rng)
            log_odds = machine.compute_visible_log_odds(h)
        return log_odds

    def _sample_masks(self, n_samples: int, rng: np.random.Generator) -> FloatArray:
        return sample_bernoulli(
            compute_sigmoid(self._run_top_down_passes(n_samples, rng)), rng
        )

    def _compute_log_probabilities(self, masks: FloatArray) -> FloatArray:
        if self.estimate == "top_down":
            log_odds = self.pass_log_odds_
            log_likelihoods = masks @ log_odds.T - compute_softplus(log_odds).sum(axis=1)
            return logsumexp(log_likelihoods, axis=1) - np.log(len(log_odds))
        return self._estimate_by_importance_sampling(masks)

    def _estimate_by_importance_sampling(self, masks: FloatArray) -> FloatArray:
        """Return ``log(mean(p(v, h) / q(h | v)))``, with ``q`` the bottom-up pass."""
        *lower_machines, top = self._rbm_layers
        n_draws = 1  # a single RBM requires no importance sampling
        if lower_machines:
            n_weights = sum(machine.weights.size for machine in self._rbm_layers)
            n_draws = max(MULTIPLICATIONS_PER_ROW // n_weights, MIN_IMPORTANCE_SAMPLES)
            n_draws = min(n_draws, MAX_IMPORTANCE_SAMPLES)
        # Reuse `uniforms` for all rows, so that each estimate is independent of the batch.
        rng = make_rng(self.seed_)
        uniforms = [
            rng.random((n_draws, len(machine.hidden_bias))) for machine in lower_machines
        ]
        log_sums = []
        for mask in masks:
            v = mask[None]
            log_weights = np.zeros(n_draws)
            for machine, uniform in zip(lower_machines, uniforms, strict=True):
                hidden_log_odds = machine.compute_hidden_log_odds(v)
                h = 1.0 * (uniform < compute_sigmoid(hidden_log_odds))
                visible_log_odds = machine.compute_visible_log_odds(h)
                log_weights += compute_bernoulli_log_likelihood(v, visible_log_odds)
                log_weights -= compute_bernoulli_log_likelihood(h, hidden_log_odds)
                v = h
            top_terms = top.compute_unnormalized_log_probability(v)
            log_sums.append(np.logaddexp.reduce(log_weights + top_terms))
        return np.array(log_sums) - np.log(n_draws) - self.log_partition_


def _sample_hidden_masks(
    machine: RestrictedBoltzmannMachine, masks: BoolArray, rng: np.random.Generator
) -> BoolArray:
    """Sample the hidden units for each row of ``masks``, to train the next layer on."""
    chunks = []
    for rows in generate_row_slices(*masks.shape):
        probabilities = compute_sigmoid(machine.compute_hidden_log_odds(masks[rows]))
        chunks.append(sample_bernoulli(probabilities, rng) != 0)
    return np.vstack(chunks)
