"""Run an algorithm over chunks of rows, in bounded memory and on several threads."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import generate_row_slices
from skcsen._base.progress import make_progress_bar
from skcsen._base.threads import count_threads, limit_blas_threads, map_on_threads
from skcsen._base.types import BoolArray, Shape

#: The multiplication count per chunk (about 0.1 s), which bounds KeyboardInterrupt latency.
CHUNK_COST = 4e8
#: The maximum element count of each array in a chunk, chosen to fit in the CPU cache.
CHUNK_VALUES = 2**18
#: The maximum element count of a row block, which bounds side-information memory usage.
BLOCK_VALUES = 2**22

#: The activation probability below which an atom's ``active_variances`` entry is scaled
#: down proportionally.
RARE_ATOM_PROBABILITY = 0.01

#: An array or ``None``. Typed as ``Any`` because the populated fields depend on the
#: run-time argument ``outputs``.
type OptionalArray = Any


class MeasurementBatch(NamedTuple):
    """Rows of measurements, with optional side information and missing values."""

    values: NDArray  # (n_rows, m), or (n_rows, n_snapshots, m)
    #: (n_rows, n_atoms): penalty weights, or a prior's probabilities.
    side_information: OptionalArray = None
    #: The mask of missing entries (zero in ``values``), or ``None`` if no entry is missing.
    missing: OptionalArray = None

    @property
    def values_with_nan(self) -> NDArray:
        """The values with NaN for missing entries, as users pass them."""
        if self.missing is None:
            return self.values
        return np.where(self.missing, np.nan, self.values)

    @property
    def observed(self) -> BoolArray:
        """Whether each row has a non-zero measurement."""
        return np.asarray(self.values.any(axis=1))

    def reshape_to_snapshots(self) -> "MeasurementBatch":
        """Return the batch with a snapshot axis, of length 1 if it had none."""
        return self._reshape_values((len(self.values), -1, self.values.shape[-1]))

    def reshape_to_rows(self) -> "MeasurementBatch":
        """Return the batch with each snapshot as a row."""
        return self._reshape_values((-1, self.values.shape[-1]))

    def _reshape_values(self, shape: Shape) -> "MeasurementBatch":
        missing = None if self.missing is None else self.missing.reshape(shape)
        return MeasurementBatch(self.values.reshape(shape), self.side_information, missing)

    def take(self, rows: slice | NDArray) -> "MeasurementBatch":
        """Return a subset of the rows."""
        return MeasurementBatch._make(
            None if array is None else array[rows] for array in self
        )


class SolverResult(NamedTuple):
    """An algorithm's outputs: each is an array with one entry for each row, or ``None``.

    ``codes``, ``signals`` and their variances keep a snapshot axis; the others do not.
    """

    codes: OptionalArray = None  # (n_rows, n_atoms)
    signals: OptionalArray = None  # (n_rows, n_features)
    variances: OptionalArray = None  # (n_rows, n_features): variances of `signals`
    probabilities: OptionalArray = None  # (n_rows, n_atoms): activation probabilities
    supports: OptionalArray = None  # (n_rows, n_atoms)
    noise: OptionalArray = None  # (n_rows,): the noise variance of one measurement
    iterations: OptionalArray = None  # (n_rows,)
    converged: OptionalArray = None  # (n_rows,)
    #: (n_rows,): the log-likelihood ratio, in nats, of the estimated support against a
    #: white-noise model; ``-inf`` for rows on which the solver failed.
    log_likelihood_ratios: OptionalArray = None
    #: (n_rows, n_atoms): a coefficient's expected squared error if its atom is active.
    active_variances: OptionalArray = None
    powers: OptionalArray = None  # (n_rows, n_atoms): the variance of each coefficient

    @classmethod
    def join(
        cls, parts: Iterable["SolverResult"], order: NDArray | slice = slice(None)
    ) -> "SolverResult":
        """Concatenate the rows of ``parts``, and index the result by ``order``."""
        return cls._make(
            None if arrays[0] is None else np.concatenate(arrays)[order]
            for arrays in zip(*parts, strict=True)
        )

    def take(self, rows: slice | NDArray) -> "SolverResult":
        """Return a subset of the rows."""
        return SolverResult._make(None if array is None else array[rows] for array in self)


class BatchSolver(NamedTuple):
    """A function that solves any batch, with the time and memory that one row takes."""

    solve: Callable[[MeasurementBatch], SolverResult]
    cost: float  # the approximate number of multiplications
    width: int  # the element count per row of the largest intermediate array
    #: The minimum chunk size, for algorithms whose matrix products need many rows.
    min_rows: int = 1
    #: A function that computes a batch's side information, run in the calling thread.
    side_information: Callable[[MeasurementBatch], NDArray] | None = None
    n_threads: int | None = None  # overrides ``n_jobs``
    #: Whether ``solve`` handles ``batch.missing``. If false, the solver is rebuilt for each
    #: distinct missing-value mask.
    supports_missing: bool = False


def solve_rows(
    batch_solver: BatchSolver,
    batch: MeasurementBatch,
    outputs: Collection[str],
    n_jobs: int | None = None,
    verbose: bool | None = False,
) -> SolverResult:
    """Solve ``batch`` in chunks, and return the fields that ``outputs`` names."""
    n_rows = len(batch.values)
    n_threads = batch_solver.n_threads or count_threads(n_jobs)
    chunk_size = min(
        max(batch_solver.min_rows, int(CHUNK_COST // batch_solver.cost)),
        CHUNK_VALUES // max(batch_solver.width, batch.values[:1].size),
        -(-n_rows // n_threads),
    )
    results: dict[str, NDArray] = {}

    def solve_chunk(indexed_chunk: tuple[int, MeasurementBatch]) -> int:
        start, chunk = indexed_chunk
        solution = batch_solver.solve(chunk)
        for name in outputs:
            values = getattr(solution, name)
            if values is None:
                continue
            if name not in results:  # setdefault is atomic, so threads share one array
                shape = (n_rows, *values.shape[1:])
                results.setdefault(name, np.empty(shape, values.dtype))
            results[name][start : start + len(values)] = values
        return len(chunk.values)

    compute_side_information = batch_solver.side_information
    block_slices: Iterable[slice] = [slice(0, None)]
    if compute_side_information:
        block_slices = generate_row_slices(n_rows, batch_solver.width, BLOCK_VALUES)
    with make_progress_bar(n_rows, "Recovering", verbose) as bar:
        for block_slice in block_slices:
            block = batch.take(block_slice)
            if compute_side_information:
                block = block._replace(side_information=compute_side_information(block))
            chunks = [
                (block_slice.start + rows.start, block.take(rows))
                for rows in generate_row_slices(len(block.values), 1, chunk_size)
            ]
            # Run high-cost chunks on a worker thread, so that the calling thread can
            # receive KeyboardInterrupt.
            is_serial = min(n_threads, len(chunks)) == 1
            row_counts: Iterable[int]
            if is_serial and batch_solver.cost < 5 * CHUNK_COST:
                row_counts = map(solve_chunk, chunks)
            else:
                row_counts = map_on_threads(solve_chunk, chunks, n_threads)
            with limit_blas_threads():
                for row_count in row_counts:
                    bar.update(row_count)
    return SolverResult(**results)
