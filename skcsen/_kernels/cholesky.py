"""Triangular solves and row deletion for a real lower Cholesky factor ``L[:k, :k]``."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_loop


@compile_loop
def solve_lower_triangular(L: NDArray, k: int, v: NDArray) -> None:
    """Replace ``v[:k]`` by ``inv(L) @ v``: forward substitution, unrolled by four rows."""
    for i in range(0, k - 3, 4):
        x0 = x1 = x2 = x3 = 0.0
        for j in range(i):
            x0 += L[i, j] * v[j]
            x1 += L[i + 1, j] * v[j]
            x2 += L[i + 2, j] * v[j]
            x3 += L[i + 3, j] * v[j]
        x0 = (v[i] - x0) / L[i, i]
        x1 = (v[i + 1] - x1 - L[i + 1, i] * x0) / L[i + 1, i + 1]
        x2 = (v[i + 2] - x2 - L[i + 2, i] * x0 - L[i + 2, i + 1] * x1) / L[i + 2, i + 2]
        x3 += L[i + 3, i] * x0 + L[i + 3, i + 1] * x1 + L[i + 3, i + 2] * x2
        x3 = (v[i + 3] - x3) / L[i + 3, i + 3]
        v[i] = x0
        v[i + 1] = x1
        v[i + 2] = x2
        v[i + 3] = x3
    for i in range(k - k % 4, k):
        x0 = v[i]
        for j in range(i):
            x0 -= L[i, j] * v[j]
        v[i] = x0 / L[i, i]


@compile_loop
def solve_upper_triangular(L: NDArray, k: int, v: NDArray) -> None:
    """Replace ``v[:k]`` by ``inv(L.T) @ v``: back substitution, unrolled by four rows."""
    for i in range(k - 1, k - k % 4 - 1, -1):
        x0 = v[i] / L[i, i]
        v[i] = x0
        for j in range(i):
            v[j] -= x0 * L[i, j]
    for i in range(k - k % 4 - 4, -1, -4):
        x3 = v[i + 3] / L[i + 3, i + 3]
        x2 = (v[i + 2] - L[i + 3, i + 2] * x3) / L[i + 2, i + 2]
        x1 = (v[i + 1] - L[i + 3, i + 1] * x3 - L[i + 2, i + 1] * x2) / L[i + 1, i + 1]
        x0 = (v[i] - L[i + 3, i] * x3 - L[i + 2, i] * x2 - L[i + 1, i] * x1) / L[i, i]
        v[i] = x0
        v[i + 1] = x1
        v[i + 2] = x2
        v[i + 3] = x3
        for j in range(i):
            v[j] -= x0 * L[i, j] + x1 * L[i + 1, j] + x2 * L[i + 2, j] + x3 * L[i + 3, j]


@compile_loop
def delete_row(
    L: NDArray, k: int, position: int, z: NDArray, cosines: NDArray, sines: NDArray
) -> None:
    """Delete row ``position`` of ``L``, and restore triangular form by Givens rotations.

    ``z`` is rotated too, which preserves ``z = inv(L) @ b`` for the remaining entries of
    ``b``. ``cosines`` and ``sines`` are scratch buffers of length ``k``.

    Each later row shifts up by one and receives all previous rotations. These form a
    dependency chain, so four rows are interleaved for instruction-level parallelism.
    """
    for start in range(position, k - 1, 4):
        row_count = min(4, k - 1 - start)
        for i in range(start, start + row_count):
            for j in range(i + 2):
                L[i, j] = L[i + 1, j]
        first_rotation = position
        if row_count == 4:
            i = start
            first_rotation = start
            carry0 = L[i, position]
            carry1 = L[i + 1, position]
            carry2 = L[i + 2, position]
            carry3 = L[i + 3, position]
            for j in range(position, start):
                cos = cosines[j]
                sin = sines[j]
                next0 = L[i, j + 1]
                next1 = L[i + 1, j + 1]
                next2 = L[i + 2, j + 1]
                next3 = L[i + 3, j + 1]
                L[i, j] = cos * carry0 + sin * next0
                carry0 = cos * next0 - sin * carry0
                L[i + 1, j] = cos * carry1 + sin * next1
                carry1 = cos * next1 - sin * carry1
                L[i + 2, j] = cos * carry2 + sin * next2
                carry2 = cos * next2 - sin * carry2
                L[i + 3, j] = cos * carry3 + sin * next3
                carry3 = cos * next3 - sin * carry3
            L[i, start] = carry0
            L[i + 1, start] = carry1
            L[i + 2, start] = carry2
            L[i + 3, start] = carry3
        for i in range(start, start + row_count):
            carry0 = L[i, first_rotation]
            for j in range(first_rotation, i):
                next0 = L[i, j + 1]
                rotated = cosines[j] * carry0 + sines[j] * next0
                carry0 = cosines[j] * next0 - sines[j] * carry0
                L[i, j] = rotated
            L[i, i] = np.sqrt(carry0 * carry0 + L[i, i + 1] ** 2)
            cos = carry0 / L[i, i]
            sin = L[i, i + 1] / L[i, i]
            cosines[i] = cos
            sines[i] = sin
            upper_z = cos * z[i] + sin * z[i + 1]
            lower_z = cos * z[i + 1] - sin * z[i]
            z[i] = upper_z
            z[i + 1] = lower_z
