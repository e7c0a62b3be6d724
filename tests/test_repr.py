"""``repr``, ``dir`` and the HTML repr of an estimator compute nothing."""

import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
from discovery import get_fit_arguments, make_estimator, parametrize_estimators
from sklearn.utils import estimator_html_repr

import skcsen

PACKAGE_DIRECTORY = str(Path(skcsen.__file__).parent)


def record_package_calls(function):
    """Return the names of the package's functions that ``function()`` calls."""
    names = set()

    def record_call(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            names.add(frame.f_code.co_name)

    sys.setprofile(record_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def compute_representations(estimator):
    return repr(estimator), dir(estimator), estimator_html_repr(estimator)


@pytest.mark.broad
@parametrize_estimators()
def test_display_evaluates_no_cached_or_public_property(cls, blocks):
    A, X, y = blocks
    estimator = make_estimator(cls, A)
    estimator.fit(*get_fit_arguments(estimator, X[:40], y[:40]))
    attribute_names = set(vars(estimator))
    called_names = record_package_calls(lambda: compute_representations(estimator))
    for name in called_names:
        attribute = getattr(cls, name, None)
        assert not isinstance(attribute, cached_property), name
        assert not (isinstance(attribute, property) and name.endswith("_")), name
    assert set(vars(estimator)) == attribute_names


def test_display_applies_no_operator():
    A = skcsen.FourierOperator(skcsen.radial_mask((128, 128), 0.3))
    dictionary = skcsen.WaveletOperator((128, 128))
    solver = skcsen.LassoRecovery(A, dictionary, alpha=0.1).fit(np.ones((1, A.shape[0])))
    pipeline = skcsen.Pipeline([solver])
    called_names = record_package_calls(
        lambda: (compute_representations(solver), compute_representations(pipeline))
    )
    assert "__dir__" in called_names
    assert not called_names & {"apply", "apply_adjoint", "toarray", "_solve"}


def test_dir_lists_available_methods_and_stored_attributes(blocks):
    A, X, _ = blocks
    names = dir(skcsen.CoSaMPRecovery(A).fit(X[:4]))
    assert {"predict", "sensing_matrix", "n_iter_", "n_features_in_"} <= set(names)
    assert "predict_proba" not in names
