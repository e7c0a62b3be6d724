"""``sample_groups`` with a single label, or with missing labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from synthetic import make_gaussian_matrix, make_random_walks

from skcsen import MixtureRecovery, VAMPRecovery


def test_single_group_matches_fit_without_groups():
    A = make_gaussian_matrix(16)
    y = make_random_walks(60)
    X = y @ A.T
    solver = VAMPRecovery(A, random_state=0)
    expected = solver.fit(X, y).predict(X[:3])
    solver.fit(X, y, sample_groups=["patient"] * 60)
    assert solver.method_ == "mixture"  # selecting it requires validation rows
    assert_array_equal(solver.predict(X[:3]), expected)


def test_missing_group_label_raises():
    y = make_random_walks(4)
    labels = pd.Series(["a", None, "b", "b"])
    with pytest.raises(ValueError, match=r"sample_groups must be.*no missing label"):
        MixtureRecovery().fit(y[:, :8], y, sample_groups=labels)


def test_numeric_labels_in_an_object_array_are_accepted():
    y = make_random_walks(4)
    labels = np.array([1, 1, 2, 2], dtype=object)
    solver = MixtureRecovery(random_state=0)
    expected = solver.fit(y[:, :8], y, sample_groups=[1, 1, 2, 2]).predict(y[:, :8])
    result = solver.fit(y[:, :8], y, sample_groups=labels).predict(y[:, :8])
    assert_array_equal(result, expected)
