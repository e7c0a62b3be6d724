"""Sparse representation based classification (SRC)."""

import copy
from dataclasses import KW_ONLY

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import get_tags

from skcsen._base.arrays import compute_row_energies
from skcsen._base.saving import define_estimator
from skcsen._base.types import FloatArray
from skcsen._base.validation import check_option
from skcsen.classification._base import ResidualClassifier
from skcsen.recovery import LassoRecovery, OMPRecovery


@define_estimator
class SRCClassifier(ResidualClassifier):
    """Classify a query by the class-wise residuals of its sparse code.

    The atoms ``D``, (n_atoms, n_features), are training samples. The atoms and the query
    ``x`` are scaled to unit norm. With ``c`` the code that ``solver`` computes, the class
    ``k`` minimises::

        norm(x - c[k] @ D[k])

    To reduce the bias towards large classes, the atoms passed to the solver have norms
    proportional to ``class_size ** -0.25``.

    With fewer than five features, a constant feature is appended before normalisation, so
    that the prediction also depends on the norm of the query.

    Parameters
    ----------
    solver : {"lasso", "group_lasso", "omp"} or estimator, default="lasso"
        A sparse solver that needs no training signals. It is cloned, and its ``dictionary``
        is set to the atoms. A lasso with ``groups="classes"`` has one group per class. The
        strings select ``LassoRecovery(alpha=1e-3)``, ``LassoRecovery(alpha=1e-2,
        groups="classes")`` and ``OMPRecovery()`` with up to 30 active atoms.
    rule : {"residual", "regularised"}, default="residual"
        The decision rule. ``"regularised"`` divides each residual by ``norm(c[k])``.
    n_atoms_per_class : int, default=None
        The maximum number of training samples per class that are used as atoms. ``None``
        uses all, up to 4,096 in total.
    n_jobs : int, default=None
        The number of threads, which overrides ``solver.n_jobs``. -1 uses all processors.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    atom_indices_ : ndarray of shape (n_atoms,)
        The training row index of each atom. Atoms are sorted by class.
    atom_classes_ : ndarray of shape (n_atoms,)
        The index in ``classes_`` of each atom.
    solver_ : estimator
        The fitted solver.

    References
    ----------
    Wright, Yang, Ganesh, Sastry and Ma (2009), "Robust face recognition via sparse
    representation".

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skcsen import SRCClassifier
    >>> X, labels = load_digits(return_X_y=True)
    >>> SRCClassifier().fit(X[:500], labels[:500]).score(X[500:600], labels[500:600]) > 0.8
    True
    """

    solver: str | BaseEstimator = "lasso"
    _: KW_ONLY
    rule: str = "residual"
    n_atoms_per_class: int | None = None
    n_jobs: int | None = None

    def _fit_encoder(self, atom_gains: FloatArray) -> None:
        atoms = self.dictionary_ * atom_gains[:, None]
        n_atoms, n_features = atoms.shape
        builtin_solvers: dict[str, BaseEstimator] = {
            "lasso": LassoRecovery(alpha=1e-3),
            "group_lasso": LassoRecovery(alpha=1e-2, groups="classes"),
            "omp": OMPRecovery(n_nonzero_coefs=min(30, n_atoms, (n_features + 1) // 2)),
        }
        if not hasattr(self.solver, "dictionary"):
            check_option(
                self.solver, "solver, unless it is a sparse solver,", builtin_solvers
            )
        if isinstance(self.solver, str):
            solver = builtin_solvers[self.solver]
        else:
            solver = clone(self.solver)
        solver.set_params(sensing_matrix=None, dictionary=atoms)
        requires_targets = get_tags(solver).target_tags.required
        if requires_targets or getattr(solver, "prior", None) is not None:
            raise ValueError(
                "solver must not require y or have a prior, because it is fitted without "
                f"training signals; got solver={type(solver).__name__}, which "
                + ("requires y." if requires_targets else "has a prior.")
            )
        groups = getattr(solver, "groups", None)
        if isinstance(groups, str) and groups == "classes":
            solver.set_params(groups=self.atom_classes_)
        self.solver_ = solver.set_output(transform="default").fit(atoms[:64])

    def _encode_queries(self, queries: FloatArray) -> FloatArray:
        solver = self.solver_
        if self.n_jobs is not None:
            solver = copy.copy(solver).set_params(n_jobs=self.n_jobs)
        # Multiply by the atom norms to get the coefficients of the unit-norm dictionary_.
        return solver.transform(queries) * np.sqrt(compute_row_energies(solver.dictionary_))
