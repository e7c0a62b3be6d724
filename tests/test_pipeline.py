import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from discovery import ESTIMATORS
from numpy.testing import assert_array_equal
from sklearn import config_context, pipeline
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from skcsen import CompressiveSensor, CSENSupportEstimator, Pipeline, ProxyTransformer
from skcsen.datasets import fetch_mnist, make_block_sparse
from skcsen.metrics import support_calibration_error, support_f1_scorer

pytestmark = pytest.mark.broad


def make_steps():
    proxy = ProxyTransformer(random_state=0)
    csen = CSENSupportEstimator(max_iter=2, random_state=0)
    return proxy, csen


def get_step_names(model):
    return [name for name, _ in model.steps]


def test_step_names_match_make_pipeline():
    unnamed_steps = [StandardScaler(), "passthrough", StandardScaler(), ProxyTransformer()]
    assert get_step_names(Pipeline(unnamed_steps)) == get_step_names(
        pipeline.make_pipeline(*unnamed_steps)
    )


def test_generated_step_names_avoid_collisions():
    mixed_steps = [("standardscaler", None), ("standardscaler-1", None), StandardScaler()]
    assert get_step_names(Pipeline(mixed_steps)) == [
        "standardscaler",
        "standardscaler-1",
        "standardscaler-2",
    ]


def test_named_steps_list_is_not_copied():
    named_steps = [("proxy", ProxyTransformer())]
    assert Pipeline(named_steps).steps is named_steps


def test_pipeline_supports_clone_set_params_and_slicing():
    model = clone(Pipeline(list(make_steps())))
    model.set_params(proxytransformer__n_components=2)
    assert model[0].n_components == 2
    assert get_step_names(model[1:]) == ["csensupportestimator"]
    model.set_params(steps=[StandardScaler()], standardscaler__with_mean=False)
    assert not model[0].with_mean


def test_predictions_match_sklearn_pipelines(blocks):
    _, X, y = blocks
    expected = Pipeline(list(make_steps())).fit(X, y).predict(X)
    assert (expected.dtype, expected.shape) == (bool, y.shape)
    sklearn_pipeline = pipeline.Pipeline(list(zip("ab", make_steps(), strict=True)))
    for model in (sklearn_pipeline, pipeline.make_pipeline(*make_steps())):
        assert_array_equal(model.fit(X, y).predict(X), expected)


def test_pandas_output_applies_to_transform_only(blocks):
    _, X, y = blocks
    model = Pipeline(list(make_steps())).set_output(transform="pandas").fit(X, y)
    assert list(model.transform(X).columns) == list(model.get_feature_names_out())
    assert isinstance(model.predict(X), np.ndarray)


def test_output_columns_use_column_names_of_y(blocks):
    _, X, y = blocks
    expected = [f"atom{index}" for index in range(y.shape[1])]
    model = Pipeline(list(make_steps())).set_output(transform="pandas")
    assert list(model.fit_transform(X, pd.DataFrame(y, columns=expected))) == expected
    assert list(model.get_feature_names_out()) == expected
    assert list(pickle.loads(pickle.dumps(model)).transform(X)) == expected
    # Integer column labels are not names.
    assert model.fit(X, pd.DataFrame(y)).transform(X).columns[1] == "csensupportestimator1"
    assert not hasattr(model[-1], "target_names_in_")


class GroupRecorder(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None, *, sample_groups=None):
        self.sample_groups_ = sample_groups
        return self

    def transform(self, X):
        return X

    def fit_predict(self, X, y=None, *, sample_groups=None):
        return self.fit(X, y, sample_groups=sample_groups).predict(X)

    def predict(self, X):
        return X[:, 0]

    def score(self, X, y=None):
        return 0.0


@pytest.mark.parametrize("is_routing_enabled", [False, True])
@pytest.mark.parametrize("method", ["fit", "fit_transform", "fit_predict"])
def test_sample_groups_are_passed_to_steps_that_accept_them(method, is_routing_enabled):
    X = np.eye(6)
    groups = np.arange(6) // 2
    nested = Pipeline([GroupRecorder()])
    model = Pipeline([GroupRecorder(), StandardScaler(), None, nested, GroupRecorder()])
    with config_context(enable_metadata_routing=is_routing_enabled):
        getattr(model, method)(X, sample_groups=groups)
        Pipeline([StandardScaler()]).fit(X, sample_groups=groups)
    for step in (model[0], nested[0], model[-1]):
        assert_array_equal(step.sample_groups_, groups)


@config_context(enable_metadata_routing=True)
def test_grid_search_routes_sample_groups_according_to_fit_request():
    groups = np.arange(6) // 2
    model = Pipeline(
        [GroupRecorder().set_fit_request(sample_groups=False), GroupRecorder()]
    )
    search = GridSearchCV(model, {}, cv=2).fit(np.eye(6), sample_groups=groups)
    assert search.best_estimator_[0].sample_groups_ is None
    assert_array_equal(search.best_estimator_[1].sample_groups_, groups)


@pytest.mark.parametrize("method", ["fit", "fit_transform"])
def test_routed_sample_groups_give_the_same_model(method, blocks):
    _, X, y = blocks
    groups = np.arange(len(X)) // 40
    model = Pipeline(list(make_steps())).set_params(proxytransformer__n_components=1)
    expected = clone(model).fit(X, y, sample_groups=groups).predict_proba(X)
    assert not np.array_equal(clone(model).fit(X, y).predict_proba(X), expected)
    with config_context(enable_metadata_routing=True):
        getattr(model, method)(X, y, sample_groups=groups)
    assert_array_equal(model.predict_proba(X), expected)


def test_fit_methods_exist_only_if_the_last_step_has_them():
    assert not hasattr(Pipeline([StandardScaler()]), "fit_predict")
    assert not hasattr(Pipeline([GridSearchCV(BaseEstimator(), {})]), "fit_transform")


def test_sample_groups_is_keyword_only():
    kinds = {
        (cls.__name__, name): parameter.kind
        for cls in [Pipeline, *ESTIMATORS]
        for name in ("fit", "fit_transform", "fit_predict", "partial_fit")
        if hasattr(cls, name)
        for parameter in inspect.signature(getattr(cls, name)).parameters.values()
        if parameter.name == "sample_groups"
    }
    assert {("VAMPRecovery", "fit"), ("Pipeline", "fit_predict")} <= kinds.keys()
    assert set(kinds.values()) == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.slow
def test_parallel_grid_search_matches_serial():
    # The arrays exceed 1 MB, so joblib passes read-only memory maps to the workers.
    y = make_block_sparse(2400, 64, random_state=0)
    X = CompressiveSensor(measurement_rate=0.9, random_state=0).fit_transform(y)
    model = Pipeline(list(make_steps())).set_params(proxytransformer__n_components=1)
    grid = {"csensupportestimator__threshold": [0.0, 0.4]}
    parallel, serial = (
        GridSearchCV(model, grid, cv=2, n_jobs=n, scoring=scoring, refit=False).fit(X, y)
        for n, scoring in [(2, support_f1_scorer), (1, None)]
    )
    assert parallel.best_params_ == {"csensupportestimator__threshold": 0.4}
    assert parallel.best_score_ == pytest.approx(serial.best_score_, abs=1e-3)


@pytest.mark.slow
def test_unpickled_pipeline_predicts_identically_in_subprocess(
    blocks, tmp_path, run_python
):
    _, X, y = blocks
    model = Pipeline(list(make_steps())).fit(X, y)
    (tmp_path / "saved").write_bytes(pickle.dumps((model, X)))
    run_python(
        """
        import pickle, sys, numpy
        model, X = pickle.load(open("saved", "rb"))
        assert "keras" not in sys.modules
        numpy.save("result", model.predict_proba(X))
        """
    )
    assert_array_equal(np.load(tmp_path / "result.npy"), model.predict_proba(X))


def test_pipeline_meets_f1_and_calibration_bounds_on_500_mnist_images(real_data):
    digits = real_data(fetch_mnist).data[:1500] / 255
    X = CompressiveSensor(measurement_rate=0.1, random_state=0).fit_transform(digits)
    model = Pipeline(
        [ProxyTransformer(random_state=0), CSENSupportEstimator(random_state=0)]
    )
    model.fit(X[:500], digits[:500])
    assert model[1].grid_shape_ == (28, 28)
    assert model.score(X[500:], digits[500:]) > 0.86
    assert support_calibration_error(digits[500:], model.predict_proba(X[500:])) < 0.015
