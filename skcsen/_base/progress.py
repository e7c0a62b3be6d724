"""Progress bars and a compilation notice, shown only in a terminal or notebook."""

import functools
import sys
from weakref import WeakSet

from numba.core import event
from tqdm import tqdm

#: The delay in seconds before a progress bar is displayed, unless ``verbose`` is set.
DELAY = 2.0
NOTICE = "skcsen is compiling kernels (once per installation) or networks (per process)."

_bars: WeakSet[tqdm] = WeakSet()


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def make_progress_bar(
    total: int | None,
    description: str,
    verbose: bool | int | None = None,
    unit: str = "row",
) -> tqdm:
    """Return a bar that appears in a terminal or notebook, or as ``verbose`` says."""
    bar = tqdm(
        total=total,
        desc=description,
        unit=unit,
        disable=not (is_interactive() if verbose is None else verbose),
        delay=0 if verbose else DELAY,
        leave=bool(verbose),
    )
    if not bar.disable:
        _bars.add(bar)
    return bar


@functools.cache
def print_compile_notice() -> None:
    """Print ``NOTICE``, at most once in a process."""
    if is_interactive():
        tqdm.write(NOTICE, sys.stderr)


def exclude_compile_time(*_: object, **__: object) -> None:
    """Exclude the time since each bar's last update from its estimate of the rate."""
    for bar in list(_bars):
        bar.unpause()


class _CompileListener(event.Listener):
    """Receives numba's events when it compiles a function that is not cached."""

    def on_start(self, event: event.Event) -> None:
        # Ignore compilation events from other packages. Generated functions have
        # `__module__` set to None.
        if (event.data["dispatcher"].py_func.__module__ or "").startswith("skcsen."):
            print_compile_notice()

    on_end = exclude_compile_time


event.register("numba:compile", _CompileListener())
