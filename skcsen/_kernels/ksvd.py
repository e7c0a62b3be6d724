"""The dictionary update step of K-SVD."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_kernel
from skcsen._kernels.vectors import compute_energy, correlate_atom


@compile_kernel
def update_atoms(
    atoms: NDArray,
    indptr: NDArray,
    row_indices: NDArray,
    coefs: NDArray,
    residuals: NDArray,
) -> None:
    """Refit each atom and its coefficients in place, and update ``residuals`` to match.

    ``atoms`` has shape (n_atoms, n_features), and ``residuals`` (n_samples, n_features).
    ``indptr``, ``row_indices`` and ``coefs`` hold the codes in compressed sparse column
    format. For the samples that use an atom, let ``E = residuals + outer(coefs, atom)``.
    One power iteration from the current atom approximates the minimiser of
    ``norm(E - outer(coefs, atom))``, and never increases that error.
    """
    n_features = atoms.shape[1]
    new_atom = np.empty((1, n_features), atoms.dtype)
    for j in range(len(atoms)):
        old_atom = atoms[j]
        entries = range(indptr[j], indptr[j + 1])
        coef_energy = compute_energy(coefs[indptr[j] : indptr[j + 1]])
        for feature in range(n_features):
            new_atom[0, feature] = coef_energy * old_atom[feature]
        for entry in entries:
            coef = coefs[entry]
            residual = residuals[row_indices[entry]]
            for feature in range(n_features):
                new_atom[0, feature] += coef * residual[feature]
        norm = np.sqrt(compute_energy(new_atom[0]))
        if norm == 0:
            continue
        for feature in range(n_features):
            new_atom[0, feature] /= norm
        correlation = correlate_atom(new_atom, 0, old_atom)
        for entry in entries:
            old_coef = coefs[entry]
            residual = residuals[row_indices[entry]]
            new_coef = correlate_atom(new_atom, 0, residual) + old_coef * correlation
            coefs[entry] = new_coef
            for feature in range(n_features):
                residual[feature] += (
                    old_coef * old_atom[feature] - new_coef * new_atom[0, feature]
                )
        for feature in range(n_features):
            old_atom[feature] = new_atom[0, feature]
