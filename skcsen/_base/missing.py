"""Index missing measurements, and solve rows without them.

A missing measurement is equivalent to noise of infinite variance along one direction. In
whitened or rotated coordinates that direction is not an axis, and the observed part of a
row is its projection on the orthogonal complement.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from skcsen._base.arrays import CoordinateTransform
from skcsen._base.rows import MeasurementBatch, SolverResult
from skcsen._base.types import BoolArray, IntArray


class MissingIndices(NamedTuple):
    """The indices of each row's missing measurements, padded to a common length."""

    indices: NDArray  # (n_rows, max_missing): measurement indices, padded with -1

    @classmethod
    def from_mask(cls, missing: BoolArray, is_split: bool = False) -> "MissingIndices":
        """Convert a mask. If ``is_split``, both parts of a complex value are missing."""
        missing = np.tile(missing, 1 + is_split)
        max_missing = missing.sum(axis=1).max()
        order = np.argsort(~missing, axis=1, kind="stable")[:, :max_missing]
        return cls(np.where(np.take_along_axis(missing, order, axis=1), order, -1))

    def take(self, rows: NDArray | slice) -> "MissingIndices":
        """Return the indices of a subset of the rows."""
        return MissingIndices(self.indices[rows])

    def select_directions(self, directions: NDArray) -> NDArray:
        """Return each row's missing directions, (n_rows, max_missing, m), zero-padded."""
        return directions[self.indices] * (self.indices >= 0)[:, :, None]


def compute_measurement_directions(coordinates: CoordinateTransform, m: int) -> NDArray:
    """Return the direction of each of ``m`` measurements in ``coordinates``, as rows.

    They are in the order that :class:`MissingIndices` uses.
    """
    inputs = CoordinateTransform(is_split=coordinates.is_split)
    return coordinates.transform_matrix(np.eye(m), inputs).T


def solve_padded_systems(grams: NDArray, targets: NDArray) -> NDArray:
    """Solve a stack of Gram systems whose directions may be zero or linearly dependent."""
    diagonals = np.einsum("rii->ri", grams).real
    ridges = np.where(diagonals > 0, 1e-13 * diagonals, 1)
    return np.linalg.solve(grams + ridges[:, None] * np.eye(grams.shape[1]), targets)


def solve_missing_shifts(
    rows: NDArray, directions: NDArray, weighted_directions: NDArray
) -> NDArray:
    """Return ``t``, (n_rows, 1, max_missing), minimising ``norm(row + t @ directions)``.

    The norm is that of a precision matrix ``P``, and ``weighted_directions`` is
    ``directions @ P``.
    """
    conjugates = weighted_directions.conj()
    grams = conjugates @ directions.swapaxes(1, 2)
    correlations = conjugates @ rows[:, :, None]
    return -solve_padded_systems(grams, correlations).swapaxes(1, 2)


def project_out_directions(rows: NDArray, directions: NDArray) -> NDArray:
    """Remove each row's component along its ``directions``, (n_rows, max_missing, m)."""
    shifts = solve_missing_shifts(rows, directions, directions)
    return rows + (shifts @ directions)[:, 0].astype(rows.dtype)


def compute_observed_basis(coordinates: CoordinateTransform, missing: BoolArray) -> NDArray:
    """Return orthonormal columns that span the observed subspace, in ``coordinates``."""
    missing_mask = np.tile(missing, 1 + coordinates.is_split)
    is_diagonal = coordinates.whitener is None or coordinates.whitener.ndim == 1
    if coordinates.rotation is None and is_diagonal:
        return np.eye(len(missing_mask))[:, ~missing_mask]
    directions = compute_measurement_directions(coordinates, len(missing))
    return linalg.null_space(directions[missing_mask])


def restrict_to_subspace(
    coordinates: CoordinateTransform, basis: NDArray
) -> CoordinateTransform:
    """Return ``coordinates`` followed by the projection on the columns of ``basis``."""
    rotation = basis if coordinates.rotation is None else coordinates.rotation @ basis
    return replace(coordinates, rotation=rotation)


def label_patterns(missing: BoolArray) -> IntArray:
    """Return a label for each row, shared by rows with the same ``missing`` mask."""
    keys = np.packbits(missing.reshape(len(missing), -1), axis=1)
    labels: dict[bytes, int] = {}
    return np.array([labels.setdefault(key.tobytes(), len(labels)) for key in keys])


def group_by_pattern(missing: BoolArray) -> Iterator[tuple[NDArray, BoolArray]]:
    """Yield the indices of the rows that have the same ``missing`` mask, and that mask."""
    labels = label_patterns(missing)
    order = np.argsort(labels, kind="stable")
    for indices in np.split(order, np.cumsum(np.bincount(labels))[:-1]):
        yield indices, missing[indices[0]]


def merge_solutions(parts: Iterable[tuple[NDArray, SolverResult]]) -> SolverResult:
    """Combine pairs of row indices and their solution into one, in the rows' order."""
    indices, solutions = zip(*parts, strict=True)
    return SolverResult.join(solutions, np.argsort(np.concatenate(indices)))


def make_pattern_solver(
    make_solver: Callable[[NDArray], Callable[[MeasurementBatch], SolverResult]],
) -> Callable[[MeasurementBatch], SolverResult]:
    """Return a solver for any masks, given ``make_solver(missing_mask)`` for one mask."""

    @lru_cache(4)  # consecutive chunks often have the same missing-value mask
    def get_solver(pattern: bytes) -> Callable[[MeasurementBatch], SolverResult]:
        return make_solver(np.frombuffer(pattern, bool))

    def solve_batch(batch: MeasurementBatch) -> SolverResult:
        return merge_solutions(
            (indices, get_solver(pattern.tobytes())(batch.take(indices)))
            for indices, pattern in group_by_pattern(batch.missing)
        )

    return solve_batch
