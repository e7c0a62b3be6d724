"""Tree-structured Bayesian compressive sensing (He and Carin, 2009).

Coefficients have a spike-and-slab prior whose activation probability depends on the wavelet
level and on whether the parent is active. The posterior is estimated by Gibbs sampling.
"""

import math

import numpy as np

from skcsen._base.arrays import compute_rms, is_complex
from skcsen._base.rows import BatchSolver, MeasurementBatch, SolverResult
from skcsen._base.types import FloatArray, IntArray, Shape
from skcsen._kernels.tree import sample_tree
from skcsen.operators._sensing import MeasurementModel


def make_tree_sampler(
    measurement_model: MeasurementModel,
    tree: tuple[IntArray, IntArray],
    noise_variance: float | None,
    sweep_counts: tuple[int, int],
    seed: int,
) -> BatchSolver:
    """Return the Gibbs sampler of posterior means and probabilities, (n_rows, n_atoms).

    ``tree`` is the result of :func:`build_wavelet_tree`. ``sweep_counts`` holds the numbers
    of burn-in sweeps and of averaged sweeps.
    """
    atoms = measurement_model.atoms
    n, m = atoms.shape
    n_burn_in, n_draws = sweep_counts
    gain = compute_rms(measurement_model.norms)
    relative_norms = measurement_model.norms * atoms.any(axis=1) / gain
    variance = measurement_model.convert_noise_variance(noise_variance)
    parents = np.array(tree[0])
    levels = np.array(tree[1])
    pseudo_counts = compute_pseudo_counts(levels)
    scalar_basis = np.array([1, 1j] if is_complex(atoms) else [1.0])

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        X = measurement_model.prepare_rows(batch.values, float)
        codes = np.zeros((len(X), n), X.dtype)
        probabilities = np.zeros((len(X), n))
        for row in np.flatnonzero(batch.observed):
            scale = compute_rms(X[row])
            # Reseed ``rng`` for each row, so that results do not depend on the other rows
            # in the batch.
            rng = np.random.default_rng(seed)
            sample_tree(
                X[row] / scale,
                atoms,
                relative_norms,
                parents,
                levels,
                pseudo_counts,
                variance / scale**2,
                n_burn_in,
                n_draws,
                rng,
                scalar_basis,
                codes[row],
                probabilities[row],
            )
            codes[row] *= scale / gain
        return SolverResult(codes, probabilities=probabilities)

    return BatchSolver(solve_batch, sum(sweep_counts) * n * (m + 200.0), n)


def build_wavelet_tree(grid: Shape, depth: int) -> tuple[IntArray, IntArray]:
    """Return each coefficient's parent and level, in :func:`pywt.coeffs_to_array`'s layout.

    The approximation is level 0 and the roots are level 1; their parent is -1.
    """
    indices = np.indices(grid).reshape(len(grid), -1)
    approximation_shape = np.array([math.ceil(length / 2**depth) for length in grid])
    block_indices = (indices // approximation_shape[:, None]).max(axis=0)
    levels = np.frexp(block_indices)[1].astype(np.int64)
    parents = np.ravel_multi_index(tuple(indices // 2), grid)
    return np.where(levels > 1, parents, -1), levels


def compute_pseudo_counts(levels: IntArray) -> FloatArray:
    """Return He and Carin's Beta parameters, indexed by [level, parent state, state]."""
    level_sizes = np.bincount(levels)
    probabilities = np.tile([1 / (len(levels) + 1), 0.5], (len(level_sizes), 1))
    probabilities[:2] = np.array([[1 - 1e-6], [0.9]])[: len(level_sizes)]
    return level_sizes[:, None, None] * np.stack([1 - probabilities, probabilities], axis=2)
