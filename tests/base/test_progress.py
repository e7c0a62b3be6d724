import io
import sys

import numba
import pytest

from skcsen import ProxyTransformer
from skcsen._base import progress


class FakeTerminalStream(io.StringIO):
    def isatty(self):
        return True


class FakeNotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream_class", "exceeds_delay", "verbose", "expected_visible"),
    [
        (FakeTerminalStream, True, None, True),
        (FakeNotebookStream, True, None, True),
        (io.StringIO, True, None, False),
        (FakeTerminalStream, False, None, False),
        (FakeTerminalStream, True, False, False),
        (io.StringIO, False, True, True),
    ],
)
def test_progress_bar_visibility_depends_on_stream_delay_and_verbose(
    monkeypatch, blocks, stream_class, exceeds_delay, verbose, expected_visible
):
    monkeypatch.setattr(sys, "stderr", stream_class())
    monkeypatch.setattr(progress, "DELAY", 0 if exceeds_delay else 1000)
    ProxyTransformer(verbose=verbose).fit(*blocks[1:])
    assert bool(sys.stderr.getvalue()) == expected_visible


@pytest.mark.parametrize("stream_class", [FakeTerminalStream, io.StringIO])
def test_compilation_is_reported_once_and_excluded_from_elapsed_time(
    monkeypatch, stream_class
):
    monkeypatch.setattr(sys, "stderr", stream_class())
    progress.print_compile_notice.cache_clear()
    current_time = [0.0]
    with progress.make_progress_bar(10, "Work", verbose=True) as bar:
        bar._time = lambda: current_time[0]
        bar.start_t = 0.0
        bar.last_print_t = 0.0
        for function in (lambda x: x + 1, lambda x: x + 2):
            function.__module__ = "skcsen._kernels"
            current_time[0] = current_time[0] + 100
            numba.njit(function)(1)
        assert bar.format_dict["elapsed"] == 0
    assert sys.stderr.getvalue().count("compiling") == (stream_class is FakeTerminalStream)


def test_compilation_in_other_packages_is_not_reported(monkeypatch):
    monkeypatch.setattr(sys, "stderr", FakeTerminalStream())
    progress.print_compile_notice.cache_clear()

    @numba.experimental.jitclass([("count", numba.int64)])
    class Counter:
        def __init__(self):
            self.count = 3

    assert Counter().count == 3
    assert sys.stderr.getvalue() == ""
