"""Serialization with pickle, joblib and skops, and migration from earlier formats."""

import io
import pickle
import re
from pathlib import Path

import joblib
import numpy as np
import pytest
import skops.io
from discovery import ESTIMATORS, has_attributes, make_estimator, parametrize_estimators
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import SAVED_DIRECTORY, compute_outputs, fit_models
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import estimator_html_repr

import skcsen
from skcsen._base.saving import FORMAT_KEY, FORMAT_VERSION, MIGRATIONS, RECORD_KEY
from skcsen.datasets import make_block_sparse

# Some models contain scikit-learn estimators, which warn if its version has changed.
pytestmark = [
    pytest.mark.broad,
    pytest.mark.filterwarnings("ignore:Trying to unpickle estimator"),
]


@pytest.fixture(scope="module")
def cases():
    return fit_models()


#: These cases' outputs changed after format 1, so only their scores are compared.
IMPROVED_CASES = "CoSaMPRecovery", "learned dictionary"
#: format2.joblib predates release 0.3.0, which reports these n_iter_ values.
RELEASED_ITERATION_COUNTS = {"LassoRecovery, complex": 39, "group lasso": 63}


def assert_outputs_match(name, model, data, expected, version=FORMAT_VERSION):
    outputs = compute_outputs(model, data)
    if version < 2 and name.startswith(IMPROVED_CASES):
        assert outputs["score"] > min(expected["score"], 0.9999), name
        return
    for key in expected:
        value = np.asarray(outputs[key])
        expected_value = np.asarray(expected[key])
        label = f"{name}: {key}"
        assert value.dtype.kind == expected_value.dtype.kind, label
        if key == "deviations" and version < 2:
            # Since format 2, standard deviations are also calibrated on active atoms.
            assert (value > expected_value - 2e-3 * expected_value.max()).all(), label
            assert np.linalg.norm(value) < 4 * np.linalg.norm(expected_value), label
        elif expected_value.dtype.kind in "fc":
            peak = np.abs(expected_value).max(initial=0)
            assert_allclose(value, expected_value, atol=2e-3 * peak, err_msg=label)
        elif expected_value.dtype.kind != "O":
            assert_array_equal(value, expected_value, err_msg=label)


@pytest.mark.parametrize("version", [0, 1])
def test_pickles_of_earlier_formats_load(version):
    cases = pickle.loads((SAVED_DIRECTORY / f"format{version}.pickle").read_bytes())
    for model, method, rows, expected in cases:
        assert_allclose(getattr(model, method)(rows), expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("stem", "version"),
    [("format0", 0), ("format1", 1), ("format2", 2), ("format2_supplement", 2)],
)
def test_released_formats_load_with_unchanged_outputs(stem, version):
    cases = joblib.load(SAVED_DIRECTORY / f"{stem}.joblib")
    if stem == "format2":
        for name, iteration_count in RELEASED_ITERATION_COUNTS.items():
            cases[name][2]["n_iter_"] = iteration_count
    skops_file = SAVED_DIRECTORY / f"{stem}.skops"
    trusted = skops.io.get_untrusted_types(file=skops_file)
    skops_models = skops.io.load(skops_file, trusted=trusted)
    for name, (model, data, expected) in cases.items():
        # A migrated model must also give the same outputs after a pickle round trip.
        for loaded in (model, pickle.loads(pickle.dumps(skops_models[name]))):
            assert_outputs_match(name, loaded, data, expected, version)
        assert repr(clone(model)) == repr(model)


def test_operators_pickled_with_earlier_scipy_load():
    cases = joblib.load(SAVED_DIRECTORY / "format2_scipy_operators.joblib")
    assert len(cases) == 4
    for name, (model, (X, y), expected) in cases.items():
        assert_outputs_match(name, pickle.loads(pickle.dumps(model)), (X, y), expected)
        assert_allclose(y @ model.sensing_matrix.T, X, atol=1e-12)
        assert clone(model).fit(X).score(X, y) == pytest.approx(expected["score"])


def test_migrations_return_plain_records():
    state = {"architecture_": "slim", "weights_": [], "grid_shape_": (4,)}
    network = MIGRATIONS[1]("CSENSupportEstimator", state)["network_"]
    assert type(network) is dict
    assert network[RECORD_KEY] == "network"


def test_deferred_iteration_count_replaces_the_stored_rows():
    solver, _, expected = joblib.load(SAVED_DIRECTORY / "format2.joblib")["CoSaMPRecovery"]
    row_bytes = solver._uncounted_rows_[0].tobytes()
    estimator_html_repr(solver)
    assert row_bytes in pickle.dumps(solver)  # the HTML repr did not evaluate n_iter_
    assert solver.n_iter_ == expected["n_iter_"]
    assert row_bytes not in pickle.dumps(solver)
    assert pickle.loads(pickle.dumps(solver)).n_iter_ == expected["n_iter_"]


def test_cases_cover_every_estimator(cases):
    assert {type(model) for model, *_ in cases.values()} >= set(ESTIMATORS)


def test_migrated_mixture_is_reusable_as_frozen_prior():
    solver, (X, y), _ = joblib.load(SAVED_DIRECTORY / "format1.joblib")["joined, pooled"]
    B = np.random.default_rng(0).normal(size=solver.sensing_matrix_.shape)
    reused = skcsen.VAMPRecovery(B, prior=FrozenEstimator(solver.prior_)).fit(y @ B.T)
    assert reused.score(y @ B.T, y) > solver.score(X, y) - 0.02 > 0.9


def test_pickle_joblib_and_skops_models_load_in_subprocess(cases, tmp_path, run_python):
    models = {name: model for name, (model, *_) in cases.items() if name != "search"}
    (tmp_path / "pickle").write_bytes(pickle.dumps(models))
    joblib.dump(models, tmp_path / "joblib")
    skops.io.dump(models, tmp_path / "skops")
    joblib.dump({name: cases[name][1:] for name in models}, tmp_path / "outputs")
    manual = (Path(__file__).parents[1] / "doc/deploying.md").read_text(encoding="utf-8")
    trusted_types_statement = re.search(r"^trusted = .*$", manual, re.MULTILINE)[0]
    stdout = run_python(
        f"""
        import pickle, sys, joblib, skops.io, skcsen
        {trusted_types_statement}
        files = [pickle.load(open("pickle", "rb")), joblib.load("joblib")]
        files.append(skops.io.load("skops", trusted=trusted))
        print("keras" in sys.modules)
        sys.path.append({str(Path(__file__).parent)!r})
        from test_saving import assert_outputs_match
        for models in files:
            for name, (data, expected) in joblib.load("outputs").items():
                assert_outputs_match(name, models[name], data, expected)
            print(len(models))
        """
    )
    assert stdout.split() == ["False"] + 3 * [str(len(models))]


def test_pickle_excludes_private_modules_and_caches(cases):
    module_names = set()

    class ModuleRecorder(pickle.Unpickler):
        def find_class(self, module, name):
            module_names.add(module)
            return super().find_class(module, name)

    for model, data, _ in cases.values():
        ModuleRecorder(io.BytesIO(pickle.dumps(model))).load()
        loaded = pickle.loads(pickle.dumps(model))
        initial_size = len(pickle.dumps(loaded))
        compute_outputs(loaded, data)
        assert len(pickle.dumps(loaded)) == pytest.approx(initial_size, abs=300)
    assert {name for name in module_names if name.startswith("skcsen")} == {
        "skcsen",
        "skcsen.metrics",
    }


@parametrize_estimators(
    has_attributes("predict_support"), lambda e: not has_attributes("n_layers")(e)
)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_solver_pickle_size_is_about_twice_matrix_size(cls, dtype):
    A = np.random.default_rng(0).normal(size=(60, 1500)).astype(dtype)
    y = make_block_sparse(10, 1500, block_length=2, random_state=0).astype(dtype)
    solver = make_estimator(cls, A).fit(y @ A.T, y)
    solver.predict(y[:2] @ A.T)
    assert A.nbytes < len(pickle.dumps(solver)) < 2.25 * A.nbytes + y.nbytes


@parametrize_estimators()
def test_newer_format_version_raises(cls):
    state = cls().__getstate__()
    assert state[FORMAT_KEY] == FORMAT_VERSION
    with pytest.raises(ValueError, match=r"saved in format 99.*Upgrade"):
        cls().__setstate__(state | {FORMAT_KEY: 99})
