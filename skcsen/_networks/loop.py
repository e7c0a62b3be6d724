"""Run ``NetworkVAMP`` as one compiled loop."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from skcsen._base.types import Tensor
from skcsen._networks.backend import keras, ops, use_build_defaults
from skcsen._networks.iterations import IterationConstants, IterationState, NetworkVAMP
from skcsen._networks.network import NetworkState
from skcsen._networks.posterior import DenoiserLayout
from skcsen._networks.running import acquire_runner, map_batches

#: The fraction of initially active rows at or below which ``IterationLoop`` returns, so
#: that the unconverged rows can be rebatched.
MIN_ACTIVE_FRACTION = 0.7


class IterationLoop(keras.Model):
    """A model that maps a state and the constants to the state after several steps."""

    def __init__(self, network: keras.Model, layout: DenoiserLayout, anneals: bool) -> None:
        super().__init__()
        self.network = network
        # Store `layout` in a closure to exclude it from Keras's attribute tracking.
        self.get_settings = lambda: (layout, anneals)
        self.built = True

    def call(self, inputs: tuple[tuple[Tensor, ...], ...]) -> tuple[Tensor, ...]:
        """Iterate while more than ``MIN_ACTIVE_FRACTION`` of the active rows remain so."""
        initial_state, constants = inputs
        layout, anneals = self.get_settings()
        iterations = NetworkVAMP(self.network, layout, IterationConstants(*constants), ops)

        def count_active_rows(state: tuple[Tensor, ...]) -> Tensor:
            return ops.sum(ops.cast(IterationState(*state).steps_left > 0.5, "float32"))

        min_active_count = MIN_ACTIVE_FRACTION * count_active_rows(initial_state)
        return ops.while_loop(
            lambda *state: count_active_rows(state) > min_active_count,
            lambda *state: tuple(iterations.step(IterationState(*state), anneals)),
            tuple(initial_state),
        )


def iterate_until_converged(
    network: NetworkState,
    constants: IterationConstants,
    state: IterationState,
    anneals: bool,
) -> IterationState[NDArray]:
    """Iterate until each row has converged or has reached its step limit."""
    boundaries = np.cumsum([0, *(field.shape[1] for field in state)])
    field_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
    packed_state = np.hstack(state, dtype=np.float32)
    # The fields of `state` are views of `packed_state`, and reflect its in-place updates.
    state = IterationState(*(packed_state[:, columns] for columns in field_slices))
    with acquire_runner(network) as runner:
        runner.load_weights(network.weights)
        if anneals not in runner.loops:
            with use_build_defaults():
                layout = DenoiserLayout(*network.settings)
                runner.loops[anneals] = IterationLoop(runner.model, layout, anneals)

        def advance_batch(batch: NDArray) -> NDArray:
            batch_state = tuple(batch[:, columns] for columns in field_slices)
            inputs = (batch_state, tuple(constants))
            return np.hstack(runner.loops[anneals].predict_on_batch(inputs))

        while len(active_indices := np.flatnonzero(state.steps_left > 0.5)):
            packed_state[active_indices] = map_batches(
                advance_batch,
                packed_state[active_indices],
                row_cost=4 * len(constants.scales),
            )
    return state
