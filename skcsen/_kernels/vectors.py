"""Real and complex vector operations, written as loops that LLVM vectorises.

The correlation of an atom ``a`` with a vector ``x`` is ``conj(a) @ x``.
"""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.simd import compute_elementwise_maximum


@compile_inline_loop
def compute_squared_magnitude(value: complex) -> float:
    """Return the squared magnitude of ``value``."""
    return (value * np.conj(value)).real


@compile_inline_loop
def compute_energy(x: NDArray) -> float:
    """Return the squared Euclidean norm of ``x``, accumulated in float64."""
    total = 0.0
    for i in range(len(x)):
        total += compute_squared_magnitude(x[i] * np.float64(1))
    return total


@compile_inline_loop
def copy_vector(source: NDArray, out: NDArray) -> None:
    """Copy ``source`` to ``out``; ``out[:] = source`` takes seconds to compile."""
    for i in range(len(source)):
        out[i] = source[i]


@compile_loop
def find_peak_index(values: NDArray, positive: bool) -> int:
    """Return the first index of the maximum magnitude, or real part if ``positive``."""
    n = len(values)
    peak = values[0].real
    index = np.int32(n)
    if positive:
        for i in range(n):
            peak = compute_elementwise_maximum(peak, values[i].real)
        for i in range(n):
            index = np.int32(min(index, np.int32(i if values[i].real >= peak else n)))
    else:
        peak = compute_squared_magnitude(values[0])
        for i in range(n):
            peak = compute_elementwise_maximum(peak, compute_squared_magnitude(values[i]))
        for i in range(n):
            index = np.int32(
                min(
                    index,
                    np.int32(i if compute_squared_magnitude(values[i]) >= peak else n),
                )
            )
    return int(index) if index < n else 0


@compile_loop
def subtract_rows(
    out: NDArray, matrix: NDArray, row_indices: NDArray, weights: NDArray, row_count: int
) -> None:
    """Subtract ``weights[i] * matrix[row_indices[i]]`` from ``out``, for i < ``row_count``.

    The loop is unrolled over four rows, which saves most loads and stores of ``out``.
    """
    n = len(out)
    n_blocks = row_count // 4
    for block in range(n_blocks):
        i = 4 * block
        row0 = row_indices[i]
        row1 = row_indices[i + 1]
        row2 = row_indices[i + 2]
        row3 = row_indices[i + 3]
        weight0 = weights[i]
        weight1 = weights[i + 1]
        weight2 = weights[i + 2]
        weight3 = weights[i + 3]
        for j in range(n):
            out[j] -= (
                weight0 * matrix[row0, j]
                + weight1 * matrix[row1, j]
                + weight2 * matrix[row2, j]
                + weight3 * matrix[row3, j]
            )
    for i in range(4 * n_blocks, row_count):
        row0 = row_indices[i]
        weight0 = weights[i]
        for j in range(n):
            out[j] -= weight0 * matrix[row0, j]


@compile_loop
def correlate_atom(atoms: NDArray, j: int, x: NDArray) -> complex:
    """Return ``conj(atoms[j]) @ x``."""
    total = x.dtype.type(0)
    for i in range(len(x)):
        total += np.conj(atoms[j, i]) * x[i]
    return total


@compile_loop
def correlate_atoms(atoms: NDArray, x: NDArray, out: NDArray) -> None:
    """Write ``conj(atoms) @ x`` to ``out``. The loop is unrolled over four atoms."""
    n = len(atoms)
    for j in range(0, n - 3, 4):
        sum0 = sum1 = sum2 = sum3 = x.dtype.type(0)
        for i in range(len(x)):
            sum0 += np.conj(atoms[j, i]) * x[i]
            sum1 += np.conj(atoms[j + 1, i]) * x[i]
            sum2 += np.conj(atoms[j + 2, i]) * x[i]
            sum3 += np.conj(atoms[j + 3, i]) * x[i]
        out[j] = sum0
        out[j + 1] = sum1
        out[j + 2] = sum2
        out[j + 3] = sum3
    for j in range(n - n % 4, n):
        out[j] = correlate_atom(atoms, j, x)


@compile_loop
def write_gram_entries(
    atoms: NDArray, gram: NDArray, j: int, indices: NDArray, count: int, out: NDArray
) -> None:
    """Write ``conj(atoms[indices[:count]]) @ atoms[j]`` to ``out[:count]``."""
    if len(gram):
        for i in range(count):
            out[i] = gram[j, indices[i]]
    else:
        for i in range(count):
            out[i] = correlate_atom(atoms, indices[i], atoms[j])


@compile_loop
def compute_residual(
    x: NDArray, atoms: NDArray, support: NDArray, coefs: NDArray, k: int, out: NDArray
) -> float:
    """Write ``x - coefs[:k] @ atoms[support[:k]]`` to ``out``, and return its energy."""
    copy_vector(x, out)
    subtract_rows(out, atoms, support, coefs, k)
    return compute_energy(out)
