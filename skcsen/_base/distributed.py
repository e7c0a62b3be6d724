"""Send blocks of rows to other processes, if joblib's backend uses processes."""

import functools
import pickle
from collections.abc import Collection
from typing import Protocol

import cloudpickle
import numpy as np
from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.parallel import get_active_backend
from numpy.typing import NDArray

from skcsen._base.arrays import generate_row_slices
from skcsen._base.rows import BLOCK_VALUES, MeasurementBatch, SolverResult
from skcsen._base.threads import is_worker

#: The number of row blocks per worker, for load balancing when row costs differ.
BLOCKS_PER_WORKER = 4
#: Cache the last unpickled solver in each worker, to reuse its cached properties.
_load_solver = functools.lru_cache(1)(pickle.loads)


class Solver(Protocol):
    """The part of a recovery estimator that :func:`solve_on_workers` uses."""

    verbose: bool | None

    def _solve(
        self,
        batch: MeasurementBatch,
        outputs: Collection[str],
        verbose: bool | None = False,
        /,
    ) -> SolverResult: ...


def solve_on_workers(
    solver: Solver, batch: MeasurementBatch, outputs: Collection[str]
) -> SolverResult:
    """Call ``solver._solve``, in this process or on joblib's workers."""
    n_jobs = getattr(solver, "n_jobs", None)
    n_rows = len(batch.values)
    backend, _ = get_active_backend(prefer="threads")
    is_local = getattr(backend, "supports_sharedmem", False) or is_worker()
    n_workers = 1 if is_local else effective_n_jobs(n_jobs)
    if min(n_workers, n_rows) == 1:
        return solver._solve(batch, outputs, solver.verbose)
    # Store the pickle in an array, which Dask scatters and loky memory-maps only once.
    pickled_solver = np.frombuffer(cloudpickle.dumps(solver), np.uint8)
    balanced_size = -(-n_rows // (BLOCKS_PER_WORKER * n_workers))
    block_size = min(balanced_size, BLOCK_VALUES // batch.values[0].size)
    solutions = Parallel(n_jobs)(
        delayed(_solve_block)(pickled_solver, outputs, *batch.take(rows))
        for rows in generate_row_slices(n_rows, width=1, n_values=block_size)
    )
    return SolverResult.join(solutions)


def _solve_block(
    pickled_solver: NDArray,
    outputs: Collection[str],
    values: NDArray,
    side_information: NDArray | None,
    missing: NDArray | None,
) -> SolverResult:
    solver = _load_solver(pickled_solver.tobytes())
    # Use one thread per worker, since the caller already runs `n_jobs` workers.
    solver.n_jobs = 1
    with parallel_config(backend="sequential"):
        return solver._solve(MeasurementBatch(values, side_information, missing), outputs)
