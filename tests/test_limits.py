"""Problems above the documented size limits raise MemoryError before allocating."""

import sys
from pathlib import Path

import numpy as np
import pytest
from synthetic import make_gaussian_matrix

from skcsen import LAMPRecovery, MapOMPRecovery, MixtureRecovery, OMPRecovery, VAMPRecovery
from skcsen._base import validation

pytestmark = pytest.mark.broad


@pytest.mark.skipif(sys.platform != "linux", reason="Requires RLIMIT_AS and /proc.")
def test_oversized_fit_raises_before_exceeding_memory_limit(run_python):
    stdout = run_python(
        f"""
        import resource, sys
        sys.path.append({str(Path(__file__).parent)!r})
        import numpy as np
        from scipy import sparse
        from discovery import ESTIMATORS, get_fit_arguments, make_estimator
        status = open("/proc/self/status").read()
        limit = int(status.split("VmSize:")[1].split()[0]) * 1024 + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

        def try_fit(estimator, X, y):
            try:
                estimator.fit(*get_fit_arguments(estimator, X, y))
            except MemoryError as error:
                return "rejected" if "the limit is" in str(error) else repr(error)
            return "fitted"

        prefixes = "OMP CoSaMP Lasso VAMP PlugAndPlay".split()
        MATRIX_FREE = [f"{{prefix}}Recovery" for prefix in prefixes]
        signals = np.random.default_rng(0).normal(size=(4, 100_000)).clip(0)
        identity = sparse.eye(10**6, format="csr")
        for cls in ESTIMATORS:
            estimator = make_estimator(cls)
            if hasattr(estimator, "sensing_matrix") and cls.__name__ not in MATRIX_FREE:
                estimator.set_params(sensing_matrix=sparse.eye(30_000, 100_000))
                print(try_fit(estimator, signals[:, :30_000], signals))
            print(try_fit(make_estimator(cls), identity, identity))
        for name, parameters in [
            ("CompressiveSensor", {{"kind": "pca"}}),
            ("BoltzmannSupportPrior", {{}}),
            ("RBMSupportPrior", {{"n_components": 10_000}}),
            ("DBNSupportPrior", {{"hidden_layer_sizes": [10_000]}}),
            ("ProxyTransformer", {{}}),
            ("MixtureRecovery", {{}}),
        ]:
            cls = next(cls for cls in ESTIMATORS if cls.__name__ == name)
            print(try_fit(cls(**parameters), signals[:, :30_000], signals))
        """,
        OPENBLAS_NUM_THREADS=1,
    )
    assert set(stdout.splitlines()) == {"rejected"}


@pytest.mark.parametrize(
    ("solver", "element_count", "message"),
    [
        (OMPRecovery(np.ones((40, 60))), 40 * 60, "dense form of sensing_matrix"),
        (OMPRecovery(np.ones((40, 2)), np.ones((70, 2))), 70 * 40, "sensed dictionary"),
        (VAMPRecovery(make_gaussian_matrix(40, 90)), 3 * 40 * 90, "SVD"),
        (MapOMPRecovery(make_gaussian_matrix(40, 90)), 3 * 40 * 90, "SVD"),
        (LAMPRecovery(make_gaussian_matrix(40, 60)), 12 * 40 * 60, "optimiser"),
        (MixtureRecovery(np.ones((40, 60)), n_components=5), 5 * 40 * 100, "mixture"),
    ],
)
def test_solver_checks_size_of_internal_arrays(solver, element_count, message, monkeypatch):
    monkeypatch.setattr(
        validation.check_memory_limit, "__defaults__", (8 * element_count - 1,)
    )
    y = np.random.default_rng(0).normal(size=(30, solver.sensing_matrix.shape[1]))
    with pytest.raises(MemoryError, match=message):
        solver.fit(y @ solver.sensing_matrix.T, y)
