"""The restricted Boltzmann machine as a support prior."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from skcsen._base.fitting import Seed, draw_seed, make_rng
from skcsen._base.saving import define_estimator
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import BoolArray, FloatArray
from skcsen._base.validation import check_integer_range, check_optional_parameters
from skcsen._kernels.gibbs import add_hidden_log_odds
from skcsen.priors._base import Conditionals, LayeredPrior, check_parameter
from skcsen.priors._machine import RestrictedBoltzmannMachine
from skcsen.priors._training import (
    TrainedRBM,
    check_training_parameters,
    train_boltzmann_machine,
)


@define_estimator
class RBMSupportPrior(LayeredPrior):
    """A restricted Boltzmann machine over supports.

    With ``W = components_``, a mask ``v`` has the log probability::

        intercept_visible_ @ v + sum(softplus(W @ v + intercept_hidden_)) - log_partition_

    Training maximizes the mean log probability of the training masks minus
    ``weight_decay * norm(W)**2 / (2 * n_samples)``.

    Parameters
    ----------
    n_components : int, default=None
        The number of hidden units. ``None`` is the smaller of ``n_atoms`` and
        ``n_samples // 16``.
    method : {"pcd", "cd"}, default="pcd"
        Persistent contrastive divergence, or contrastive divergence, whose chains restart
        at the data in each step. ``"pcd"`` gives the higher likelihood.
    n_gibbs_steps : int, default=2
        The number of Gibbs sweeps per gradient step.
    learning_rate : float, default=None
        Adam's initial learning rate, which decays linearly to zero. ``None`` selects a
        rate that decreases with the number of weights.
    batch_size : int, default=64
        The number of rows, and of Gibbs chains, per gradient step.
    max_iter : int, default=None
        The number of epochs. ``None`` gives about 6,000 steps, but at most 100 epochs.
    weight_decay : float, default=3.0
        The precision of a Gaussian prior on each weight.
    n_nonzero_coefs : int, default=None
        If given, only this many of each row's largest coefficients count as active.
    random_state : int, RandomState, Generator or None, default=None
        Seeds training, :meth:`sample` and the estimate of the partition function.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long runs in a terminal or
        notebook.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_atoms)
        The weights.
    intercept_visible_ : ndarray of shape (n_atoms,)
        The biases of the visible units, which are the atoms.
    intercept_hidden_ : ndarray of shape (n_components,)
        The biases of the hidden units.
    marginals_ : ndarray of shape (n_atoms,)
        The frequency with which each atom is active.
    n_iter_ : int
        The number of epochs run.

    References
    ----------
    Tieleman (2008), for the training. As a prior over supports: Polania and Barner (2017).

    Examples
    --------
    >>> from skcsen import IndependentSupportPrior, RBMSupportPrior
    >>> from skcsen.datasets import make_block_sparse
    >>> y = make_block_sparse(600, 32, n_blocks=1, random_state=0)
    >>> rbm = RBMSupportPrior(random_state=0).fit(y[:500])
    >>> rbm.score(y[500:]) > IndependentSupportPrior().fit(y[:500]).score(y[500:])
    True
    """

    n_components: int | None = None
    _: KW_ONLY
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
        components: ArrayLike,
        intercept_visible: ArrayLike,
        intercept_hidden: ArrayLike,
        *,
        random_state: Seed = None,
    ) -> Self:
        """Return a fitted prior with the given parameters, shaped like the attributes."""
        weights = check_parameter(components, "components", (None, None))
        machine = RestrictedBoltzmannMachine(
            weights,
            check_parameter(intercept_visible, "intercept_visible", weights.shape[1:]),
            check_parameter(intercept_hidden, "intercept_hidden", weights.shape[:1]),
        )
        prior = cls(len(weights), random_state=random_state)
        rng = make_rng(random_state)
        prior._set_rbm(machine, machine.sample_equilibrium_chains(rng), rng)
        prior.marginals_ = estimate_atom_frequencies(prior.chains_)
        prior.n_features_in_ = weights.shape[1]
        return prior

    def make_conditionals(self) -> Conditionals:
        """Return a function that computes each atom's exact log-odds given the others."""
        machine = self._rbm_layers[0]
        weights = np.ascontiguousarray(machine.weights.T).clip(-20, 20)
        activation_factors = np.expm1(weights)
        deactivation_factors = np.expm1(-weights)

        def compute_log_odds(masks: NDArray) -> FloatArray:
            log_odds = np.tile(machine.visible_bias, (len(masks), 1))
            hidden_probabilities = expit(machine.compute_hidden_log_odds(masks))
            add_hidden_log_odds(
                masks,
                hidden_probabilities,
                activation_factors,
                deactivation_factors,
                log_odds,
            )
            return log_odds

        return compute_log_odds

    @property
    def _rbm_layers(self) -> list[RestrictedBoltzmannMachine]:
        return [
            RestrictedBoltzmannMachine(
                self.components_, self.intercept_visible_, self.intercept_hidden_
            )
        ]

    def _set_rbm(
        self,
        machine: RestrictedBoltzmannMachine,
        chains: BoolArray,
        rng: np.random.Generator,
    ) -> None:
        self.components_ = machine.weights
        self.intercept_visible_ = machine.visible_bias
        self.intercept_hidden_ = machine.hidden_bias
        self.chains_ = chains
        self.seed_ = draw_seed(rng)

    def _fit_masks(self, masks: BoolArray, rng: np.random.Generator) -> None:
        check_training_parameters(self)
        check_optional_parameters(self, check_integer_range, "n_components")
        trained = train_boltzmann_machine(
            masks,
            n_hidden=self.n_components,
            estimator=self,
            rng=rng,
            finish_fit=type(self)._finish_fit,
        )
        self._finish_fit(trained, rng)

    def _finish_fit(self, trained: TrainedRBM, rng: np.random.Generator) -> None:
        self.n_iter_ = trained.epoch_count
        self._set_rbm(trained.machine, trained.chains, rng)

    def _compute_log_probabilities(self, masks: FloatArray) -> FloatArray:
        machine = self._rbm_layers[0]
        return machine.compute_unnormalized_log_probability(masks) - self.log_partition_

    def _sample_masks(self, n_samples: int, rng: np.random.Generator) -> FloatArray:
        return self._rbm_layers[0].sample_visible_units(self.chains_, n_samples, rng)
