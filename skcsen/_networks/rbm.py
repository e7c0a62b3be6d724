"""Contrastive divergence as a Keras model, to train an RBM on a GPU."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from skcsen._base.fitting import draw_seed
from skcsen._base.types import Tensor
from skcsen._networks.backend import keras, ops, use_build_defaults


class ContrastiveDivergence(keras.Model):
    """A centred RBM, whose output has the gradient of contrastive divergence.

    ``initial_arrays`` are the weights, the visible and hidden biases, the visible and
    hidden means, and the Gibbs chains. The first three are trainable.
    """

    def __init__(
        self,
        initial_arrays: list[NDArray],
        settings: BaseEstimator,
        weight_decay: float,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.n_sweeps = settings.n_gibbs_steps
        self.is_persistent = settings.method == "pcd"
        self.weight_decay = weight_decay
        self.seed_generator = keras.random.SeedGenerator(draw_seed(rng))
        self.arrays = [
            self.add_weight(array.shape, "zeros", trainable=index < 3)
            for index, array in enumerate(initial_arrays)
        ]
        for variable, array in zip(self.arrays, initial_arrays, strict=True):
            # Copy `array`, because a backend may alias its memory.
            variable.assign(array.copy())
        # The change in the visible biases that compensates for updates of the hidden means.
        self.bias_offset = self.add_weight(
            initial_arrays[1].shape, "zeros", trainable=False
        )
        self.built = True

    def call(self, data: Tensor) -> Tensor:
        """Advance the Gibbs chains, and return the surrogate loss of each row."""
        tensors = map(ops.convert_to_tensor, self.arrays)
        weights, visible_biases, hidden_biases, visible_means, hidden_means, chains = (
            tensors
        )
        detached_weights = ops.stop_gradient(weights)
        detached_biases = ops.stop_gradient(visible_biases) + self.bias_offset

        def compute_hidden_probabilities(visible: Tensor) -> Tensor:
            inputs = ops.matmul(visible - visible_means, ops.transpose(detached_weights))
            return ops.sigmoid(inputs + ops.stop_gradient(hidden_biases))

        def sample_bernoulli(probabilities: Tensor) -> Tensor:
            shape = chains.shape[:1] + probabilities.shape[1:]
            uniforms = keras.random.uniform(shape, seed=self.seed_generator)
            return ops.cast(uniforms < probabilities, "float32")

        data = ops.cast(data, "float32")
        samples = chains if self.is_persistent else data
        for _ in range(self.n_sweeps):
            hidden = sample_bernoulli(compute_hidden_probabilities(samples))
            log_odds = ops.matmul(hidden - hidden_means, detached_weights) + detached_biases
            samples = sample_bernoulli(ops.sigmoid(log_odds))
        data_hidden = compute_hidden_probabilities(data)
        sample_hidden = compute_hidden_probabilities(samples)
        mean_update = 0.05 * (ops.mean(data_hidden, axis=0) - hidden_means)

        def compute_negative_energy(visible: Tensor, hidden: Tensor) -> Tensor:
            visible = visible - visible_means
            hidden = hidden - hidden_means - mean_update
            visible_terms = (ops.matmul(hidden, weights) + visible_biases) * visible
            return ops.sum(visible_terms, axis=1) + ops.sum(hidden * hidden_biases, axis=1)

        negative_phase = compute_negative_energy(samples, sample_hidden)
        positive_phase = compute_negative_energy(data, data_hidden)
        loss = negative_phase - positive_phase
        self.bias_offset.assign_add(ops.matmul(mean_update[None], detached_weights)[0])
        self.arrays[4].assign(hidden_means + mean_update)
        self.arrays[5].assign(samples + 0)
        return loss + self.weight_decay / 2 * ops.sum(weights * weights)


def train_on_device(
    arrays: list[NDArray],
    rows: NDArray,
    index_chunks: Iterable[NDArray],
    n_steps: int,
    initial_learning_rate: float,
    settings: BaseEstimator,
    rng: np.random.Generator,
) -> None:
    """Train the ``arrays`` of a :class:`ContrastiveDivergence`, in place.

    Each item of ``index_chunks`` has the shape (n_batches, batch_size), and indexes
    ``rows``. ``arrays`` is updated after each chunk.
    """
    with use_build_defaults():
        weight_decay = settings.weight_decay / len(rows)
        model = ContrastiveDivergence(arrays, settings, weight_decay=weight_decay, rng=rng)
        schedule = keras.optimizers.schedules.PolynomialDecay(
            initial_learning_rate, n_steps, 0.0
        )
        optimizer = keras.optimizers.Adam(schedule, beta_1=0.5, beta_2=0.99, epsilon=1e-3)
        model.compile(optimizer=optimizer, loss=lambda _, losses: ops.mean(losses))
    for batch_indices in index_chunks:
        data = rows[batch_indices.ravel()].astype(np.uint8)
        dummy_targets = np.zeros(len(data), np.float32)
        batch_size = batch_indices.shape[1]
        model.fit(data, dummy_targets, batch_size=batch_size, shuffle=False, verbose=0)
        for array, variable in zip(arrays, model.arrays, strict=True):
            array[:] = ops.convert_to_numpy(variable)
        arrays[1] += ops.convert_to_numpy(model.bias_offset)
