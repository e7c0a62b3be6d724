"""Thread pools, and the limit of one BLAS thread that applies while they run."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool

from joblib import cpu_count
from joblib.parallel import get_active_backend
from threadpoolctl import LibController, ThreadpoolController

_lock = threading.Lock()
#: For each active limit: its reference count, and the thread count to restore.
_active_limits: dict[tuple[str, int | None], tuple[int, int]] = {}


@functools.cache
def _find_blas_libraries() -> list[LibController]:
    """Return the loaded BLAS libraries. The search takes longer than a small job."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


def get_blas_thread_count() -> int:
    """Return the number of threads that BLAS is currently allowed."""
    return max((library.num_threads for library in _find_blas_libraries()), default=1)


def _get_limit_key(library: LibController) -> tuple[str, int | None]:
    """Return the key of a limit, which is per thread for MKL and OpenMP, else global."""
    layer = getattr(library, "threading_layer", None)
    is_local = library.internal_api == "mkl" or layer == "openmp"
    return library.filepath, threading.get_ident() if is_local else None


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread until the last concurrent context exits."""
    # Use reference counts, since a threadpoolctl limit can be restored only by the thread
    # that set the limit.
    libraries = {_get_limit_key(library): library for library in _find_blas_libraries()}
    with _lock:
        for key, library in libraries.items():
            reference_count, n_threads = _active_limits.get(key) or (0, library.num_threads)
            _active_limits[key] = reference_count + 1, n_threads
            library.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            for key, library in libraries.items():
                reference_count, n_threads = _active_limits.pop(key)
                if reference_count > 1:
                    _active_limits[key] = reference_count - 1, n_threads
                else:
                    library.set_num_threads(n_threads)


def is_worker() -> bool:
    """Return whether this code runs inside a task of joblib or Dask."""
    if "distributed" in sys.modules:  # Dask workers do not set joblib's nesting_level
        with suppress(ValueError):
            return sys.modules["distributed"].get_worker() is not None
    return bool(get_active_backend()[0].nesting_level)


def count_threads(n_jobs: int | None) -> int:
    """Return the number of local threads for ``n_jobs``, even under a remote backend."""
    if n_jobs is None:
        n_jobs = 1 if is_worker() else get_active_backend()[1] or 1
    return n_jobs if n_jobs > 0 else max(1, cpu_count() + 1 + n_jobs)


def map_on_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], n_threads: int
) -> Iterator[Result]:
    """Yield ``function(item)`` from a thread pool. The caller stays interruptible."""
    with ThreadPool(n_threads) as pool:
        task = limit_blas_threads()(function)
        for result in [pool.apply_async(task, (item,)) for item in items]:
            while not result.ready():
                result.wait(0.1)  # on Windows, Ctrl-C cannot interrupt an untimed wait
            yield result.get()
