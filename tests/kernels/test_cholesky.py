import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skcsen._kernels.cholesky import (
    delete_row,
    solve_lower_triangular,
    solve_upper_triangular,
)


@given(st.integers(1, 14), st.integers(0, 2**32 - 1))
def test_triangular_solves_and_row_deletion_match_lapack(k, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(k, 20))
    b = rng.normal(size=k)
    gram = rows @ rows.T
    deleted_index = int(rng.integers(k))
    L = np.linalg.cholesky(gram)
    z = b.copy()
    solve_lower_triangular(L, k, z)
    solution = z.copy()
    solve_upper_triangular(L, k, solution)
    assert_allclose(solution, np.linalg.solve(gram, b))

    delete_row(L, k, deleted_index, z, np.empty(k), np.empty(k))
    remaining_mask = np.arange(k) != deleted_index
    expected = np.linalg.cholesky(gram[remaining_mask][:, remaining_mask])
    assert_allclose(np.tril(L[:-1, :-1]), expected, atol=1e-12)
    assert_allclose(expected @ z[:-1], b[remaining_mask], atol=1e-12)
