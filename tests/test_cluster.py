"""Searches and batch recovery on a two-worker Dask cluster, through joblib."""

import pickle
from functools import partial

import numpy as np
import pytest
from discovery import has_attributes, make_estimator, parametrize_estimators
from joblib import parallel_config
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV

from skcsen import FourierOperator, LassoRecovery, NetworkPrior, OMPRecovery, VAMPRecovery
from skcsen._base.rows import SolverResult
from skcsen._base.threads import count_threads, is_worker
from skcsen.datasets import make_activity_frames, make_sparse_signals
from skcsen.metrics import snr_scorer

pytestmark = pytest.mark.broad

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


def run_on_workers(client, function, *args, **kwargs):
    """Call `function` with the Dask backend, and assert that workers executed tasks."""

    def count_executed_tasks():
        counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
        return sum(counts.values())

    initial_count = count_executed_tasks()
    with parallel_config(backend="dask"):
        result = function(*args, **kwargs)
    assert count_executed_tasks() > initial_count
    return result


@parametrize_estimators(
    has_attributes("sensing_matrix", "predict"),
    lambda e: not has_attributes("architecture")(e),
)
def test_dask_predict_matches_local(client, cls, blocks):
    A, X, y = blocks
    solver = make_estimator(cls, A).fit(X[:100], y[:100])
    result = run_on_workers(client, solver.predict, X[:40])
    assert_allclose(result, solver.predict(X[:40]), atol=1e-6)


@parametrize_estimators(
    has_attributes("sensing_matrix", "predict"),
    lambda e: not has_attributes("architecture")(e),
)
def test_dask_predict_with_missing_values_matches_local(client, cls, blocks):
    A, X, y = blocks
    solver = make_estimator(cls, A).fit(X[:100], y[:100])
    missing_mask = np.arange(32) % 11 == np.arange(12)[:, None]
    rows = np.where(missing_mask, np.nan, X[:12])
    rows[3] = np.nan
    assert_allclose(
        run_on_workers(client, solver.predict, rows), solver.predict(rows), atol=1e-5
    )


@parametrize_estimators(lambda estimator: getattr(estimator, "_supports_snapshots", False))
def test_dask_snapshot_predictions_match_local(client, cls):
    X, gains, pilots = make_activity_frames(
        46, 24, n_measurements=12, n_antennas=3, random_state=0
    )
    solver = make_estimator(cls, pilots).fit(X[6:], gains[6:])
    X = X[:6]
    X[0, 1] = np.nan
    X[1, :, 2] = np.nan
    method_names = ["predict", "predict_support", "predict_power"]
    for name in filter(partial(hasattr, solver), method_names):
        expected = getattr(solver, name)(X)
        assert expected.any()
        assert_allclose(
            run_on_workers(client, getattr(solver, name), X), expected, atol=1e-5
        )


@pytest.mark.parametrize("cls", [LassoRecovery, OMPRecovery, VAMPRecovery])
def test_dask_predict_with_matrix_free_operator_matches_local(client, cls):
    A = FourierOperator(np.random.default_rng(0).random(8192) < 0.3)
    y = make_sparse_signals(2, 8192, n_nonzero_coefs=5, random_state=0)
    X = A.apply(y)
    solver = cls(A, real=True).fit(X)
    assert solver.sensing_.is_matrix_free
    assert_allclose(run_on_workers(client, solver.predict, X), solver.predict(X), atol=1e-6)
    assert solver.score(X, y) > 0.99


@pytest.mark.slow
def test_dask_predict_with_network_prior_matches_local(client, blocks):
    A, X, y = blocks
    solver = VAMPRecovery(A, prior=NetworkPrior(max_iter=30, random_state=0)).fit(X, y)
    assert_allclose(
        run_on_workers(client, solver.predict, X[:8]), solver.predict(X[:8]), atol=1e-3
    )


def test_dask_predict_with_weights_or_return_std_matches_local(client, blocks):
    A, X, _ = blocks
    weights = np.random.default_rng(0).random((40, 64))
    for solver, options in [
        (LassoRecovery(A, alpha=0.1), {"weights": weights}),
        (VAMPRecovery(A), {"return_std": True}),
    ]:
        expected = solver.fit(X[:5]).predict(X[:40], **options)
        assert_allclose(
            run_on_workers(client, solver.predict, X[:40], **options), expected, atol=1e-6
        )


def test_dask_grid_search_matches_local(client, blocks):
    A, X, y = blocks
    search = GridSearchCV(
        OMPRecovery(A), {"n_nonzero_coefs": [2, 4, 6]}, scoring=snr_scorer, n_jobs=-1
    )
    result = run_on_workers(client, search.fit, X, y).cv_results_["mean_test_score"]
    expected = search.set_params(n_jobs=None).fit(X, y).cv_results_["mean_test_score"]
    assert_allclose(result, expected)


def test_dask_predict_transfers_model_once(client, monkeypatch):
    A = np.random.default_rng(0).normal(size=(200, 3000))
    solver = OMPRecovery(A, n_nonzero_coefs=2).fit(A.T[:8])
    sizes = []
    original_write = distributed.comm.tcp.TCP.write

    async def write_and_record_size(*args, **kwargs):
        sizes.append(await original_write(*args, **kwargs))
        return sizes[-1]

    monkeypatch.setattr(distributed.comm.tcp.TCP, "write", write_and_record_size)
    run_on_workers(client, solver.predict_support, A.T[:16])  # 8 batches
    # `sizes` counts the client's upload and the in-process scheduler's forwarding.
    assert 1 <= sum(sizes) / len(pickle.dumps(solver)) < 3.5


def test_dask_worker_uses_one_thread_and_client_counts_local_cpus(client, monkeypatch):
    def get_thread_state():
        with parallel_config(backend="dask"):
            return is_worker(), count_threads(None)

    assert client.submit(get_thread_state).result() == (True, 1)
    monkeypatch.setattr("skcsen._base.threads.cpu_count", lambda: 7)
    with parallel_config(backend="dask"):
        assert (is_worker(), count_threads(-1), count_threads(3)) == (False, 7, 3)


@pytest.mark.parametrize(
    "config",
    [{"prefer": "processes"}, {"backend": "multiprocessing"}, {"backend": "loky"}],
    ids=str,
)
@pytest.mark.slow
def test_process_backends_match_local(config, run_python):
    run_python(
        f"""
        import joblib, numpy as np
        from skcsen import MixtureRecovery, OMPRecovery
        from skcsen.metrics import phase_transition

        def compute_results():
            solvers = OMPRecovery(A, n_jobs=2), MixtureRecovery(A, random_state=0)
            estimates = [solver.fit(y @ A.T, y).predict(y @ A.T) for solver in solvers]
            grid = [0.3, 0.6], [0.05, 0.5]
            curve = phase_transition(OMPRecovery(), *grid, n_jobs=2, random_state=0)
            return np.concatenate([*estimates, curve.success], axis=None)

        A, y = np.random.default_rng(0).normal(size=(6, 8)), np.tile(np.eye(8), (5, 1))
        expected = compute_results()
        with joblib.parallel_config(n_jobs=2, **{config}):
            np.testing.assert_allclose(compute_results(), expected, atol=1e-6)
        """
    )


def test_each_worker_uses_one_thread(client):
    class ThreadCountRecovery(OMPRecovery):
        def _make_batch_solver(self, dtype, outputs):
            batch_solver = super()._make_batch_solver(dtype, outputs)
            thread_count = float(count_threads(self.n_jobs))
            return batch_solver._replace(
                solve=lambda batch: SolverResult(
                    codes=np.full_like(batch.values, thread_count)
                )
            )

    X = np.ones((8, 4))
    solver = ThreadCountRecovery(np.eye(4), n_jobs=2).fit(X)
    assert_allclose(run_on_workers(client, solver.transform, X), 1)
    assert_allclose(solver.transform(X), 2)
