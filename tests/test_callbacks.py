"""scikit-learn's callbacks: the task tree, stopping, scores, propagation and saving."""

import pickle

import numpy as np
import pytest
import skops.io
from discovery import (
    compute_output,
    get_fit_arguments,
    make_estimator,
    parametrize_estimators,
)
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.callback import (
    AutoPropagatedCallbackMixin,
    FitCallback,
    ProgressBar,
    ScoringMonitor,
)
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_callback_support

from skcsen import (
    KSVD,
    BoltzmannSupportPrior,
    ConformalSupportEstimator,
    CSENClassifier,
    CSENSupportEstimator,
    DBNSupportPrior,
    LAMPRecovery,
    LassoRecovery,
    LearnedSensor,
    NetworkPrior,
    Pipeline,
    ProxyTransformer,
    RBMSupportPrior,
    VAMPRecovery,
)


class Recorder(FitCallback):
    """Records each finished task, and stops each loop after ``max_epochs``."""

    def __init__(self, max_epochs=None):
        self.max_epochs = max_epochs
        self.tasks = []
        self.setup_count = 0
        self.teardown_count = 0

    def setup(self, estimator, context):
        self.setup_count += 1

    def teardown(self, estimator, context):
        self.teardown_count += 1

    def on_fit_task_end(self, estimator, context):
        self.tasks.append((context.estimator_name, context.task_name))
        return context.task_id + 1 == self.max_epochs

    def count_tasks(self, task_name):
        return sum(name == task_name for _, name in self.tasks)


class PropagatedRecorder(AutoPropagatedCallbackMixin, Recorder):
    max_propagation_depth = None


class EstimatorRecorder(FitCallback):
    """Records the ``fitted_estimator`` of each epoch."""

    def __init__(self):
        self.estimators = []

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        if context.task_name == "epoch":
            self.estimators.append(fitted_estimator)


def compute_fingerprint(estimator, X):
    if isinstance(estimator, BoltzmannSupportPrior):
        return np.vstack([estimator.couplings_, estimator.sample(5)])
    if hasattr(estimator, "sample"):
        return np.hstack([estimator.transform(X[:5]), estimator.sample(5)])
    return compute_output(estimator, X[:20])


def create_case(estimator, epoch_count):
    marks = [pytest.mark.broad] if hasattr(estimator, "validation_fraction") else []
    return pytest.param(estimator, epoch_count, marks=marks, id=type(estimator).__name__)


@pytest.mark.parametrize(
    ("estimator", "epoch_count"),
    [
        create_case(KSVD(20, max_iter=3), 3),
        create_case(RBMSupportPrior(8, method="cd", max_iter=3), 3),
        create_case(DBNSupportPrior((8,), n_passes=10, max_iter=3), 3),
        create_case(BoltzmannSupportPrior(weight_decay=4, max_iter=2), 10),
        create_case(CSENSupportEstimator(architecture="slim", max_iter=3), 3),
        create_case(CSENClassifier(kernel="linear", max_iter=3), 3),
        create_case(LAMPRecovery(n_layers=1, max_iter=3), 3),
        create_case(NetworkPrior(max_iter=150, batch_size=4), 3),
    ],
)
def test_epoch_estimator_equals_early_stopped_estimator(estimator, epoch_count, blocks):
    data = get_fit_arguments(estimator, *(array[:100] for array in blocks[1:]))
    estimator = clone(estimator).set_params(random_state=0)
    expected = compute_fingerprint(clone(estimator).fit(*data), data[0])

    recorder = EstimatorRecorder()
    observed = clone(estimator).set_callbacks(recorder).fit(*data)
    assert len(recorder.estimators) == epoch_count
    assert_array_equal(compute_fingerprint(observed, data[0]), expected)
    assert_array_equal(compute_fingerprint(recorder.estimators[-1], data[0]), expected)

    stopper = Recorder(max_epochs=2)
    stopped = clone(estimator).set_callbacks(stopper).fit(*data)
    assert stopper.count_tasks("epoch") == 2
    assert stopped.n_iter_ == recorder.estimators[1].n_iter_
    assert_array_equal(
        compute_fingerprint(stopped, data[0]),
        compute_fingerprint(recorder.estimators[1], data[0]),
    )
    assert pickle.dumps(stopped) != pickle.dumps(observed)


def test_early_stop_applies_to_each_dbn_layer(blocks):
    _, _, y = blocks
    stopper = Recorder(max_epochs=2)
    prior = DBNSupportPrior((8, 4), n_passes=10, random_state=0).set_callbacks(stopper)
    assert prior.fit(y).transform(y).shape == (400, 4)
    expected_tasks = 2 * ["epoch", "epoch", "training"] + ["fit"]
    assert [name for _, name in stopper.tasks] == expected_tasks


def test_early_stop_ends_pseudo_likelihood_iterations(blocks):
    _, _, y = blocks
    prior = BoltzmannSupportPrior(weight_decay=4, random_state=0)
    assert prior.set_callbacks(Recorder(max_epochs=3)).fit(y).n_iter_ == 3


@pytest.mark.slow
def test_early_stop_ends_step_based_training(blocks):
    _, _, y = blocks
    sensor = LearnedSensor(max_iter=150, random_state=0)
    sensor.set_callbacks(Recorder(max_epochs=1)).fit(y[:, :16])
    assert sensor.history_["step"].tolist() == [50]


def test_scoring_monitor_logs_training_and_validation_scores(blocks):
    y = blocks[2]

    def score_prior(prior, X, y=None):
        return prior.score(X)

    prior = RBMSupportPrior(8, max_iter=4, random_state=0)
    with config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_train=score_prior, scoring_val=score_prior)
        prior.set_callbacks(monitor).fit(y[:300], X_val=y[300:])
    log = monitor.get_logs()
    for rows, X in [(log.train_scores, y[:300]), (log.val_scores, y[300:])]:
        scores = [row["score"] for row in rows if row["task_name"] == "epoch"]
        assert len(scores) == 4
        assert scores[0] < scores[-1] == prior.score(X)


@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_unknown_fit_argument_raises(is_routing_enabled, blocks):
    _, _, y = blocks
    with (
        config_context(enable_metadata_routing=is_routing_enabled),
        pytest.raises(TypeError, match="X_val"),
    ):
        KSVD().set_callbacks(Recorder()).fit(y, X_val=y)


@pytest.mark.broad
@pytest.mark.filterwarnings("ignore:The training data has no zero")
@parametrize_estimators()
def test_every_estimator_follows_the_callback_protocol(cls):
    check_callback_support(cls.__name__, make_estimator(cls))


@pytest.mark.broad
def test_meta_estimators_propagate_callbacks(blocks):
    _, X, y = blocks
    csen = CSENSupportEstimator(architecture="slim", max_iter=3)
    pipeline = Pipeline([ProxyTransformer(n_components=1), csen])
    recorder = PropagatedRecorder()
    ConformalSupportEstimator(pipeline).set_callbacks(recorder).fit(X, y)
    assert recorder.tasks.count(("CSENSupportEstimator", "epoch")) == 3
    assert ("ProxyTransformer", "fit") in recorder.tasks
    assert recorder.setup_count == recorder.teardown_count == 1


def test_solver_propagates_callbacks_to_prior(blocks):
    A, X, y = blocks
    recorder = PropagatedRecorder()
    solver = LassoRecovery(A, alpha=0.01, prior=RBMSupportPrior(4, max_iter=3))
    solver.set_callbacks(recorder).fit(X, y)
    assert recorder.tasks.count(("RBMSupportPrior", "epoch")) == 3


def test_internal_clone_does_not_invoke_callbacks(blocks):
    A, X, y = blocks
    recorder = Recorder()
    solver = VAMPRecovery(A, random_state=0).set_callbacks(recorder).fit(X[:50], y[:50])
    solver.predict(2 * X[:5], sensing_matrix=2 * A)
    assert recorder.tasks == [("VAMPRecovery", "fit")]


@pytest.mark.broad
@pytest.mark.filterwarnings("error")
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_grid_search_with_progress_bar_does_not_warn(blocks, capsys):
    _, X, y = blocks
    csen = CSENSupportEstimator(architecture="slim", max_iter=2)
    pipeline = Pipeline([ProxyTransformer(n_components=1), csen])
    search = GridSearchCV(pipeline, {"csensupportestimator__threshold": [0.5]}, cv=2)
    search.set_callbacks(ProgressBar(max_propagation_depth=None)).fit(X, y)
    assert "CSENSupportEstimator - training" in capsys.readouterr().out


def test_fitted_model_is_saved_without_callbacks(blocks):
    class LocalCallback(FitCallback):
        """A local class, which cannot be pickled."""

    A, X, y = blocks
    prior = RBMSupportPrior(4, max_iter=1, random_state=0)
    pipeline = Pipeline([LassoRecovery(A, alpha=0.01, prior=prior)])
    expected_types = skops.io.get_untrusted_types(data=skops.io.dumps(pipeline.fit(X, y)))
    for estimator in (pipeline, pipeline[0], prior):
        estimator.set_callbacks(LocalCallback())
    pipeline.fit(X, y)

    loaded = pickle.loads(pickle.dumps(pipeline))
    assert_array_equal(loaded.predict(X[:5]), pipeline.predict(X[:5]))
    assert skops.io.get_untrusted_types(data=skops.io.dumps(pipeline)) == expected_types
    with pytest.raises((AttributeError, pickle.PicklingError), match="LocalCallback"):
        pickle.dumps(prior)  # the unfitted `prior` still has its callback


def test_unfitted_clone_keeps_callbacks_after_pickling(blocks):
    _, _, y = blocks
    estimator = KSVD(20, random_state=0).set_callbacks(Recorder(max_epochs=2))
    assert pickle.loads(pickle.dumps(clone(estimator))).fit(y).n_iter_ == 2


def test_callback_error_restores_estimator_state(blocks):
    _, X, y = blocks

    class FailingCallback(Recorder):
        def on_fit_task_end(self, estimator, context):
            raise RuntimeError("callback failed")

    callback = FailingCallback()
    estimator = KSVD(20, max_iter=2).fit(y).set_callbacks(callback)
    expected = vars(estimator).copy()
    with pytest.raises(RuntimeError, match="callback failed"):
        estimator.fit(X)
    assert vars(estimator).keys() == expected.keys()
    assert estimator.components_ is expected["components_"]
    assert callback.teardown_count == 1


@pytest.mark.broad
def test_warm_start_invalidates_cached_denoiser(blocks):
    y = blocks[2][:100]
    prior = NetworkPrior(max_iter=50, batch_size=4, warm_start=True, random_state=0)
    before = prior.fit(y).denoise(y[:5], 0.1)[0]
    after = prior.fit(y).denoise(y[:5], 0.1)[0]
    assert prior.n_iter_ == 100
    assert not np.array_equal(after, before)
