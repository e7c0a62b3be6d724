import shutil
from pathlib import Path

import numba
import numpy as np
import pytest

import skcsen
from skcsen._kernels.compile import (
    DEFAULT_JIT_OPTIONS,
    DIGEST,
    compile_loop,
    delete_stale_cache_files,
)

pytestmark = pytest.mark.broad

PROGRAM = """
import numpy as np
from skcsen._kernels.vectors import compute_energy
print(compute_energy(np.ones(3)), len(compute_energy.entry.stats.cache_hits))
"""


@pytest.mark.slow
def test_kernels_are_cached_across_processes(run_python, tmp_path):
    assert run_python(PROGRAM, NUMBA_CACHE_DIR=tmp_path) == "3.0 0"
    assert run_python(PROGRAM, NUMBA_CACHE_DIR=tmp_path) == "3.0 1"


def test_compile_loop_vectorises_only_inside_caller():
    @compile_loop
    def compute_sum(values):
        result = 0.0
        for i in range(len(values)):
            result += values[i]
        return result

    caller = numba.njit(lambda values: 2 * compute_sum(values), **DEFAULT_JIT_OPTIONS)
    assert caller(np.arange(100.0)) == 9900
    helper_code, caller_code = (
        function.inspect_llvm(function.signatures[0])
        for function in (compute_sum.internal_dispatcher, caller)
    )
    assert " x double>" in caller_code
    assert " x double>" not in helper_code


def test_kernels_run_without_writable_cache_directory(run_python):
    disable_cache_source = """
import numba.core.caching

def raise_permission_error(self):
    raise PermissionError

for locator in vars(numba.core.caching).values():
    if hasattr(locator, "ensure_cache_path"):
        locator.ensure_cache_path = raise_permission_error
"""
    assert run_python(disable_cache_source + PROGRAM) == "3.0 0"


def test_changing_callee_invalidates_cached_caller(run_python, tmp_path):
    package = tmp_path / "skcsen" / "_kernels"
    source = Path(skcsen.__file__).parent / "_kernels"
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package.parent / "__init__.py").touch()
    header = "from skcsen._kernels.compile import compile_kernel\n"
    caller_source = "from skcsen._kernels.helper import get_value\n"
    caller_source += "@compile_kernel\ndef call_helper(): return get_value()"
    (package / "caller.py").write_text(header + caller_source)
    for value in ("1", "22"):
        (package / "helper.py").write_text(
            f"{header}@compile_kernel\ndef get_value(): return {value}"
        )
        program = "from skcsen._kernels.caller import call_helper; print(call_helper())"
        assert run_python(program) == value


def test_only_stale_cache_files_are_deleted(tmp_path):
    kept_names = {f"omp.solve_{DIGEST}-9.py314.nbi", "user.function-9.py314.nbi"}
    stale_names = {f"omp.solve_{'0' * 12}-9.py314.{suffix}" for suffix in ("nbi", "1.nbc")}
    for name in kept_names | stale_names:
        (tmp_path / name).touch()
    delete_stale_cache_files(str(tmp_path))
    assert {path.name for path in tmp_path.iterdir()} == kept_names


def test_solvers_run_with_jit_disabled(run_python):
    program = """
        import numpy as np
        from skcsen import LassoRecovery, OMPRecovery
        from skcsen.datasets import make_sparse_signals

        y = make_sparse_signals(2, 48, n_nonzero_coefs=2, random_state=0)
        real, imaginary = np.random.default_rng(0).normal(size=(2, 20, 48))
        for A in (real, real + 1j * imaginary):
            for solver in (OMPRecovery(A), LassoRecovery(A, alpha=1e-4)):
                print(solver.fit(y @ A.T).score(y @ A.T, y) > 0.9999)
    """
    assert run_python(program, NUMBA_DISABLE_JIT=1).split() == 4 * ["True"]
