"""The posterior and the marginal likelihood of a Gaussian code on an active set of atoms.

Each active atom's coefficient has a prior variance, its power, and each measurement has a
noise variance. The covariance of the measurement ``x``, (m,), is then::

    C = diag(1 / precisions) + sum over active atoms a of power * a a'

Each atom has the quality factor ``q = a' inv(C) x`` and the sparsity factor
``s = a' inv(C) a``. The rank-one updates are those of Tipping and Faul (2003).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_inline_loop, compile_loop
from skcsen._kernels.vectors import (
    compute_energy,
    compute_squared_magnitude,
    correlate_atom,
    correlate_atoms,
    subtract_rows,
)

#: The ratio ``sparsity_factors[j] / energies[j]`` below which atom ``j`` is linearly
#: dependent on the active set.
MIN_SPARSITY_RATIO = 1e-10


class ActiveSetModel(NamedTuple):
    """One row's posterior and scratch buffers; a slot is an index into ``support``."""

    size: NDArray  # (1,): the number of active atoms
    support: NDArray  # (max_atoms,)
    slots: NDArray  # (n,): each atom's index into `support`, or -1 if inactive
    powers: NDArray  # (n,): each atom's prior variance when active
    means: NDArray  # (max_atoms,): the posterior mean
    covariance: NDArray  # (max_atoms, max_atoms): the posterior covariance
    #: (max_atoms, n): the Gram matrix of the active atoms against all atoms, weighted by
    #: `precisions`.
    gram: NDArray
    quality_factors: NDArray  # (n,): q = a' inv(C) x for each atom a
    sparsity_factors: NDArray  # (n,): s = a' inv(C) a for each atom a
    energies: NDArray  # (n,): the sparsity factors for an empty active set
    precisions: NDArray  # (m,): the reciprocal noise variances
    slot_indices: NDArray  # arange(max_atoms)
    row_buffer: NDArray  # (n,)
    column_buffer: NDArray  # (max_atoms,)
    measurement_buffer: NDArray  # (m,)
    basis_buffer: NDArray  # (max_atoms + 1, m + max_atoms + 1)
    score_buffer: NDArray  # (n,)

    @classmethod
    def allocate_arrays(
        cls, max_atoms: int, n: int, m: int, dtype: np.dtype
    ) -> "ActiveSetModel":
        """Allocate a model for up to ``max_atoms`` of ``n`` atoms of length ``m``."""
        return cls(
            size=np.zeros(1, np.int64),
            support=np.zeros(max_atoms, np.int64),
            slots=np.zeros(n, np.int64),
            powers=np.zeros(n),
            means=np.zeros(max_atoms, dtype),
            covariance=np.zeros((max_atoms, max_atoms), dtype),
            gram=np.zeros((max_atoms, n), dtype),
            quality_factors=np.zeros(n, dtype),
            sparsity_factors=np.zeros(n),
            energies=np.zeros(n),
            precisions=np.zeros(m),
            slot_indices=np.arange(max_atoms),
            row_buffer=np.zeros(n, dtype),
            column_buffer=np.zeros(max_atoms, dtype),
            measurement_buffer=np.zeros(m, dtype),
            basis_buffer=np.zeros((max_atoms + 1, m + max_atoms + 1), dtype),
            score_buffer=np.zeros(n),
        )


@compile_loop
def clear_active_set(
    model: ActiveSetModel, x: NDArray, atoms: NDArray, squared_atoms: NDArray
) -> None:
    """Empty the active set, and reset ``q`` and ``s``.

    ``squared_atoms`` is ``abs(atoms)**2``.
    """
    model.size[0] = 0
    for i in range(len(x)):
        model.measurement_buffer[i] = x[i] * model.precisions[i]
    correlate_atoms(atoms, model.measurement_buffer, model.quality_factors)
    correlate_atoms(squared_atoms, model.precisions, model.energies)
    for j in range(len(atoms)):
        model.sparsity_factors[j] = model.energies[j]
        model.slots[j] = -1


@compile_inline_loop
def can_add_atom(model: ActiveSetModel, j: int) -> bool:
    """Return whether atom ``j`` is inactive and linearly independent of the active set."""
    return (
        model.slots[j] < 0
        and model.sparsity_factors[j] >= MIN_SPARSITY_RATIO * model.energies[j]
    )


@compile_loop
def add_atom(model: ActiveSetModel, j: int, atoms: NDArray) -> None:
    """Activate atom ``j`` with the prior variance ``model.powers[j]``."""
    k = model.size[0]
    covariance = model.covariance
    row = model.row_buffer
    column = model.column_buffer
    for i in range(atoms.shape[1]):
        model.measurement_buffer[i] = atoms[j, i] * model.precisions[i]
    correlate_atoms(atoms, model.measurement_buffer, model.gram[k])
    for i in range(k):
        column[i] = 0
        for slot in range(k):
            column[i] += covariance[i, slot] * np.conj(model.gram[slot, j])
    for i in range(len(row)):
        row[i] = model.gram[k, i]
    subtract_rows(row, model.gram, model.slot_indices, column, k)
    variance = 1 / (1 / model.powers[j] + model.sparsity_factors[j])
    mean = variance * model.quality_factors[j]
    for i in range(len(row)):
        model.sparsity_factors[i] -= variance * compute_squared_magnitude(row[i])
        model.quality_factors[i] -= mean * row[i]
    for i in range(k):
        scaled_entry = variance * column[i]
        for slot in range(k):
            covariance[i, slot] += scaled_entry * np.conj(column[slot])
        covariance[i, k] = -scaled_entry
        covariance[k, i] = -np.conj(scaled_entry)
        model.means[i] -= mean * column[i]
    covariance[k, k] = variance
    model.means[k] = mean
    model.support[k] = j
    model.slots[j] = k
    model.size[0] = k + 1


@compile_inline_loop
def compute_leave_one_out_factors(model: ActiveSetModel, j: int) -> tuple[complex, float]:
    """Return ``q`` and ``s`` of atom ``j``, with that atom excluded from ``C``."""
    slot = model.slots[j]
    if slot < 0:
        return model.quality_factors[j], max(model.sparsity_factors[j], 0.0)
    precision = 1 / model.covariance[slot, slot].real
    return model.means[slot] * precision, max(precision - 1 / model.powers[j], 0.0)


@compile_loop
def compute_influence(model: ActiveSetModel, slot: int) -> None:
    """Compute the effect of decreasing the coefficient in ``slot`` by 1.

    ``model.column_buffer`` receives the change of each posterior mean, and
    ``model.row_buffer`` the change of each atom's ``q``.
    """
    k = model.size[0]
    precision = 1 / model.covariance[slot, slot].real
    for i in range(k):
        model.column_buffer[i] = -precision * model.covariance[i, slot]
    for i in range(len(model.row_buffer)):
        model.row_buffer[i] = 0
    subtract_rows(model.row_buffer, model.gram, model.slot_indices, model.column_buffer, k)


@compile_loop
def remove_atom(model: ActiveSetModel, j: int) -> None:
    """Deactivate atom ``j``, and move the last active atom to its slot."""
    slot = model.slots[j]
    last_slot = model.size[0] - 1
    covariance = model.covariance
    row = model.row_buffer
    column = model.column_buffer
    mean = model.means[slot]
    variance = covariance[slot, slot].real
    q, s = compute_leave_one_out_factors(model, j)
    compute_influence(model, slot)
    for i in range(len(row)):
        model.sparsity_factors[i] += variance * compute_squared_magnitude(row[i])
        model.quality_factors[i] += mean * row[i]
    model.quality_factors[j] = q
    model.sparsity_factors[j] = s
    for i in range(last_slot + 1):
        model.means[i] += mean * column[i]
        for other_slot in range(last_slot + 1):
            covariance[i, other_slot] -= variance * column[i] * np.conj(column[other_slot])
    for i in range(last_slot + 1):
        covariance[slot, i] = covariance[last_slot, i]
    for i in range(last_slot + 1):
        covariance[i, slot] = covariance[i, last_slot]
    for i in range(len(row)):
        model.gram[slot, i] = model.gram[last_slot, i]
    model.means[slot] = model.means[last_slot]
    model.support[slot] = model.support[last_slot]
    model.slots[model.support[last_slot]] = slot
    model.slots[j] = -1
    model.size[0] = last_slot


@compile_loop
def compute_deviance(model: ActiveSetModel, x: NDArray, atoms: NDArray) -> float:
    """Return ``log(det(C)) + x' inv(C) x`` for the model's precisions and powers."""
    k = model.size[0]
    m = len(x)
    basis = model.basis_buffer
    root_precisions = model.measurement_buffer
    deviance = 0.0
    for i in range(m):
        deviance -= np.log(model.precisions[i])
        root_precisions[i] = np.sqrt(model.precisions[i])
    # Apply modified Gram-Schmidt to the whitened active atoms, augmented with
    # diag(1 / sqrt(powers)), and then to the whitened x.
    for slot in range(k + 1):
        row = basis[slot, : m + slot + 1]
        j = model.support[min(slot, len(model.support) - 1)]
        for i in range(m):
            row[i] = (atoms[j, i] if slot < k else x[i]) * root_precisions[i]
        for i in range(m, m + slot + 1):
            row[i] = 0
        for previous_slot in range(slot):
            projection = correlate_atom(basis, previous_slot, row[: m + previous_slot + 1])
            for i in range(m + previous_slot + 1):
                row[i] -= projection * basis[previous_slot, i]
        if slot == k:
            return deviance + compute_energy(row)
        row[m + slot] = 1 / np.sqrt(model.powers[j])
        norm = np.sqrt(compute_energy(row))
        deviance += np.log(norm**2 * model.powers[j])
        for i in range(len(row)):
            row[i] *= 1 / norm
    return deviance


@compile_loop
def maximize_evidence(
    X: NDArray,
    atoms: NDArray,
    inverse_covariances: NDArray,
    powers: NDArray,
    weighted_atom: NDArray,
) -> None:
    """Run one sweep of coordinate ascent on the marginal likelihood of each row of ``X``.

    The update of Haghighatshoar, Jung and Caire (2018) is
    ``power += max((abs(q)**2 - s) / s**2, -power)``. ``powers``, (n_rows, n), and
    ``inverse_covariances``, (n_rows, m, m), which holds ``conj(inv(C))``, are updated in
    place. ``weighted_atom``, (m,), is a scratch buffer.
    """
    n, m = atoms.shape
    for row in range(len(X)):
        inverse_covariance = inverse_covariances[row]
        for j in range(n):
            correlate_atoms(inverse_covariance, atoms[j], weighted_atom)
            q = correlate_atom(X, row, weighted_atom)
            s = correlate_atom(atoms, j, weighted_atom).real
            step = (
                max((compute_squared_magnitude(q) - s) / s**2, -powers[row, j])
                if s > 0
                else 0.0
            )
            if step and 1 + step * s > 1e-9:
                powers[row, j] += step
                for i in range(m):
                    factor = np.conj(weighted_atom[i]) * (step / (1 + step * s))
                    for column in range(m):
                        inverse_covariance[i, column] -= factor * weighted_atom[column]
