"""The parameters of a restricted Boltzmann machine, and inference with them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.special import logit, logsumexp

from skcsen._base.arrays import compute_sigmoid
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import BoolArray, FloatArray
from skcsen.priors._binary import (
    MAX_ENUMERATED_UNITS,
    N_BURN_IN_SWEEPS,
    N_CHAINS,
    N_TEMPERATURES,
    compute_softplus,
    enumerate_states,
    run_annealed_importance_sampling,
    sample_bernoulli,
)


class RestrictedBoltzmannMachine(NamedTuple):
    """A restricted Boltzmann machine over visible units ``v`` and hidden units ``h``.

    ``p(v, h) = exp(h @ weights @ v + visible_bias @ v + hidden_bias @ h) / Z``.
    """

    weights: FloatArray  # (n_hidden, n_visible)
    visible_bias: FloatArray  # (n_visible,)
    hidden_bias: FloatArray  # (n_hidden,)

    def compute_hidden_log_odds(self, v: NDArray) -> FloatArray:
        """Return the log-odds of the hidden units given ``v``."""
        return v @ self.weights.T + self.hidden_bias

    def compute_visible_log_odds(self, h: NDArray) -> FloatArray:
        """Return the log-odds of the visible units given ``h``."""
        return h @ self.weights + self.visible_bias

    def astype(self, dtype: DTypeLike) -> "RestrictedBoltzmannMachine":
        """Return a copy whose arrays are cast to ``dtype``."""
        return RestrictedBoltzmannMachine(*(array.astype(dtype) for array in self))

    def run_gibbs_sweeps(
        self, v: FloatArray, rng: np.random.Generator, n_sweeps: int
    ) -> FloatArray:
        """Return the visible units after ``n_sweeps`` sweeps of block Gibbs sampling."""
        for _ in range(n_sweeps):
            h = sample_bernoulli(compute_sigmoid(self.compute_hidden_log_odds(v)), rng)
            v = sample_bernoulli(compute_sigmoid(self.compute_visible_log_odds(h)), rng)
        return v

    def sample_visible_units(
        self, chains: BoolArray, n_samples: int, rng: np.random.Generator
    ) -> FloatArray:
        """Sample visible units, starting from ``chains``, which are near equilibrium."""
        v = chains[rng.integers(len(chains), size=n_samples)].astype(np.float32)
        return self.astype(np.float32).run_gibbs_sweeps(v, rng, N_BURN_IN_SWEEPS)

    def compute_unnormalized_log_probability(self, v: FloatArray) -> FloatArray:
        """Return ``log(Z * p(v))``, the negative free energy of each row of ``v``."""
        hidden_terms = compute_softplus(self.compute_hidden_log_odds(v))
        return v @ self.visible_bias + hidden_terms.sum(axis=-1, dtype=float)

    def compute_log_partition(self, chains: BoolArray, rng: np.random.Generator) -> float:
        """Return ``log(Z)``, by enumeration if a layer is small, and else by annealing."""
        n_hidden, n_visible = self.weights.shape
        if min(n_hidden, n_visible) <= MAX_ENUMERATED_UNITS:
            # Enumerate the smaller layer: the partition function is symmetric in v and h.
            transposed = RestrictedBoltzmannMachine(
                self.weights.T, self.hidden_bias, self.visible_bias
            )
            machine = self if n_visible <= n_hidden else transposed
            chunks = np.array_split(enumerate_states(len(machine.visible_bias)), 16)
            log_terms = [machine.compute_unnormalized_log_probability(v) for v in chunks]
            return float(logsumexp(np.concatenate(log_terms)))
        initial_log_odds = logit(estimate_atom_frequencies(chains))
        log_ratio, _ = self.run_annealing(initial_log_odds, rng)
        return log_ratio + compute_softplus(initial_log_odds).sum() + n_hidden * np.log(2)

    def run_annealing(
        self,
        initial_log_odds: FloatArray,
        rng: np.random.Generator,
        n_chains: int = N_CHAINS,
        n_temperatures: int = N_TEMPERATURES,
    ) -> tuple[float, FloatArray]:
        """Run :func:`run_annealed_importance_sampling` from independent visible units."""
        machine = self.astype(np.float32)
        initial_log_odds = initial_log_odds.astype(np.float32)

        def run_transition(
            v: FloatArray, old_beta: float, new_beta: float
        ) -> tuple[FloatArray, FloatArray]:
            hidden_log_odds = machine.compute_hidden_log_odds(v)
            increments = (
                compute_softplus(new_beta * hidden_log_odds)
                - compute_softplus(old_beta * hidden_log_odds)
            ).sum(axis=1, dtype=float)
            bias_difference = machine.visible_bias - initial_log_odds
            increments += (new_beta - old_beta) * (v @ bias_difference)
            h = sample_bernoulli(compute_sigmoid(new_beta * hidden_log_odds), rng)
            visible_log_odds = (
                new_beta * machine.compute_visible_log_odds(h)
                + (1 - new_beta) * initial_log_odds
            )
            return increments, sample_bernoulli(compute_sigmoid(visible_log_odds), rng)

        return run_annealed_importance_sampling(
            initial_log_odds,
            run_transition,
            rng,
            n_chains=n_chains,
            n_temperatures=n_temperatures,
        )

    def sample_equilibrium_chains(self, rng: np.random.Generator) -> BoolArray:
        """Return chains near equilibrium, for a machine that has none from training."""
        _, chains = self.run_annealing(
            self.visible_bias, rng, n_chains=512, n_temperatures=500
        )
        return chains != 0
