import threading

import pytest
from threadpoolctl import threadpool_limits

from skcsen._base.threads import get_blas_thread_count, limit_blas_threads, map_on_threads


def test_blas_limit_is_restored_when_last_context_exits():
    with threadpool_limits(2):
        first = limit_blas_threads()
        second = limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_blas_thread_count() == 1
        second.__exit__(None, None, None)
        assert get_blas_thread_count() == 2


def test_blas_limit_is_restored_when_threads_exit_in_entry_order():
    def hold_blas_limit(entered, exit_requested):
        with limit_blas_threads():
            entered.set()
            exit_requested.wait(30)

    events = [(threading.Event(), threading.Event()) for _ in range(2)]
    threads = [threading.Thread(target=hold_blas_limit, args=pair) for pair in events]
    with threadpool_limits(2):
        for thread, (entered, _) in zip(threads, events, strict=True):
            thread.start()
            entered.wait(30)
        for thread, (_, exit_requested) in zip(threads, events, strict=True):
            exit_requested.set()
            thread.join()
        assert get_blas_thread_count() == 2


def test_thread_local_blas_limit_applies_to_worker_threads(monkeypatch):
    class FakeMKL(threading.local):
        internal_api = "mkl"
        filepath = "libmkl"
        num_threads = 4

        def set_num_threads(self, count):
            self.num_threads = count

    library = FakeMKL()
    monkeypatch.setattr("skcsen._base.threads._find_blas_libraries", lambda: [library])
    with limit_blas_threads():
        assert set(map_on_threads(lambda _: get_blas_thread_count(), range(4), 2)) == {1}
    assert get_blas_thread_count() == 4


def test_map_on_threads_runs_concurrently_preserves_order_and_propagates_errors():
    barrier = threading.Barrier(2, timeout=30)

    def negate_after_barrier(value):
        barrier.wait()
        return -value

    assert list(map_on_threads(negate_after_barrier, range(4), 2)) == [0, -1, -2, -3]
    with pytest.raises(ZeroDivisionError):
        list(map_on_threads(lambda i: 1 / i, [0], 1))
