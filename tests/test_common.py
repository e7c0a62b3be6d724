"""scikit-learn's estimator checks, on every public estimator with default parameters."""

import inspect

import pytest
from discovery import ESTIMATORS
from sklearn.utils.estimator_checks import parametrize_with_checks

pytestmark = pytest.mark.broad


# The checks often pass a dense `y`, for which this warning is expected.
@pytest.mark.filterwarnings("ignore:The training data has no zero")
@parametrize_with_checks([cls() for cls in ESTIMATORS])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_docstring_describes_every_parameter(cls):
    missing = [
        name for name in cls().get_params() if f"\n{name} : " not in inspect.getdoc(cls)
    ]
    assert not missing


def test_import_loads_no_backend(run_python):
    loaded = run_python(
        """
        import sys, skcsen
        print(*{"keras", "jax", "torch", "tensorflow", "matplotlib"} & set(sys.modules))
        """
    )
    assert loaded == ""
