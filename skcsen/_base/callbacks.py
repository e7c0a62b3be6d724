"""scikit-learn's callbacks: the task tree of a ``fit``, and the state that is not saved.

The tree is ``fit`` -> one task for each training loop -> one task for each epoch.
``make_fit_atomic`` runs the root task and keeps it in a context variable,
so a training loop finds it through :func:`track_epochs` at any call depth.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial

from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.callback import CallbackContext, CallbackSupportMixin, with_callbacks
from sklearn.utils.metadata_routing import process_routing

from skcsen._base.wrappers import list_fitted_steps

#: A function that returns the estimator's fitted attributes at the current epoch, or None.
#: Called only if a callback accepts ``fitted_estimator``.
AttributeGetter = Callable[[], Mapping[str, object] | None]


class CallbackEstimator(CallbackSupportMixin, BaseEstimator):
    """An estimator with ``set_callbacks``, which is saved without callbacks once fitted.

    An unfitted one keeps them, because a parallel search pickles it for its workers.
    """

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        if not any(map(_has_callback_state, _list_estimators(self))):
            return state
        if not _is_fitted(self):
            return state
        return {
            name: _remove_callbacks(value)
            for name, value in state.items()
            if not _is_callback_attribute(name)
        }


@dataclass(frozen=True)
class CallbackTask:
    """A node of the task tree, with the arguments of its hooks."""

    estimator: BaseEstimator
    context: CallbackContext
    X: object
    y: object
    #: The routed metadata, by hook name.
    metadata: Mapping[str, Mapping[str, object]]

    def create_subtask(self, name: str, max_subtasks: int = 0) -> "CallbackTask":
        """Return the next child task, which has not begun."""
        context = self.context.subcontext(task_name=name, max_subtasks=max_subtasks)
        return replace(self, context=context)

    def begin(self) -> None:
        """Call ``on_fit_task_begin``."""
        self.context.call_on_fit_task_begin(
            estimator=self.estimator,
            X=self.X,
            y=self.y,
            metadata=self.metadata.get("on_fit_task_begin"),
        )

    def end(self, get_attributes: AttributeGetter | None = None) -> bool:
        """Call ``on_fit_task_end``, and return whether a callback requests a stop."""
        return self.context.call_on_fit_task_end(
            estimator=self.estimator,
            X=self.X,
            y=self.y,
            metadata=self.metadata.get("on_fit_task_end"),
            reconstruction_attributes=get_attributes,
        )


class EpochTracker:
    """Reports each epoch as a subtask of ``task``. Without a task it does nothing."""

    def __init__(self, task: CallbackTask | None, epoch_name: str) -> None:
        self._task = task
        self._epoch_name = epoch_name
        self._epoch: CallbackTask | None = None

    def begin_epoch(self) -> None:
        """Begin the next epoch."""
        if self._task is not None:
            self._epoch = self._task.create_subtask(self._epoch_name)
            self._epoch.begin()

    def end_epoch(self, get_attributes: AttributeGetter | None = None) -> bool:
        """End the running epoch, if any, and return whether a callback requests a stop."""
        epoch = self._epoch
        self._epoch = None
        return epoch is not None and epoch.end(get_attributes)


_fit_task: ContextVar[CallbackTask | None] = ContextVar("fit_task", default=None)


def run_fit_task[Result](
    fit: Callable[..., Result], estimator: BaseEstimator, /, *args: object, **kwargs: object
) -> Result:
    """Call ``fit(estimator, X, y, ...)`` as the root task of the estimator's callbacks.

    With metadata routing enabled, keyword arguments that ``fit`` lacks, such as ``X_val``,
    are routed to the callbacks.
    """
    outer_task = _fit_task.get()
    if outer_task is not None and outer_task.estimator is estimator:
        return fit(estimator, *args, **kwargs)  # a nested call reuses `outer_task`
    token = _fit_task.set(None)
    try:
        if not isinstance(estimator, CallbackSupportMixin):
            return fit(estimator, *args, **kwargs)
        return with_callbacks(partial(_run_root_task, fit))(estimator, *args, **kwargs)
    finally:
        _fit_task.reset(token)


@contextmanager
def track_epochs(
    max_epochs: int, *, name: str = "training", epoch_name: str = "epoch"
) -> Iterator[EpochTracker]:
    """Run a training loop as a subtask of the running ``fit``, if there is one."""
    fit_task = _fit_task.get()
    if fit_task is None:
        yield EpochTracker(None, epoch_name)
        return
    task = fit_task.create_subtask(name, max_subtasks=max_epochs)
    tracker = EpochTracker(task, epoch_name)
    task.begin()
    yield tracker
    tracker.end_epoch()  # end any epoch left open by a caught KeyboardInterrupt
    task.end()


@contextmanager
def propagate_callbacks(sub_estimator: object, *, name: str) -> Iterator[None]:
    """Run the ``fit`` of ``sub_estimator`` as a subtask, if it supports callbacks."""
    fit_task = _fit_task.get()
    if fit_task is None or not isinstance(sub_estimator, CallbackSupportMixin):
        yield
        return
    task = fit_task.create_subtask(name)
    with task.context.propagate_callback_context(sub_estimator):
        task.begin()
        yield
        task.end()


def compute_fitted_attributes(
    estimator: BaseEstimator, finish_fit: Callable[..., None], /, **kwargs: object
) -> dict[str, object]:
    """Return the attributes of a copy of ``estimator`` after ``finish_fit(copy, ...)``."""
    fitted = copy.copy(estimator)
    finish_fit(fitted, **kwargs)
    return vars(fitted)


def _run_root_task[Result](
    fit: Callable[..., Result], estimator: BaseEstimator, /, *args: object, **kwargs: object
) -> Result:
    metadata = {}
    if kwargs and get_config()["enable_metadata_routing"]:
        parameters = inspect.signature(fit).parameters
        routed = {name: kwargs.pop(name) for name in list(kwargs) if name not in parameters}
        if routed:
            metadata = process_routing(estimator, "fit", **routed).get("callback", {})
    data = dict(zip(("X", "y"), args, strict=False)) | kwargs
    task = CallbackTask(
        estimator=estimator,
        context=estimator._init_callback_context(max_subtasks=None),
        X=data.get("X"),
        y=data.get("y"),
        metadata=metadata,
    )
    _fit_task.set(task)
    task.begin()
    result = fit(estimator, *args, **kwargs)
    task.end(get_attributes=dict)  # `estimator` already has its fitted attributes
    return result


def _is_callback_attribute(name: str) -> bool:
    """Return whether ``name`` is one of scikit-learn's private callback attributes."""
    return name.startswith("_") and "callback" in name


def _has_callback_state(estimator: BaseEstimator) -> bool:
    return any(map(_is_callback_attribute, vars(estimator)))


def _is_fitted(estimator: BaseEstimator) -> bool:
    # check_is_fitted would accept an unfitted estimator that has requires_fit=False.
    last_steps = list_fitted_steps(estimator)[-1:]
    return any(name.endswith("_") for step in last_steps for name in vars(step))


def _list_estimators(value: object) -> list[BaseEstimator]:
    """Return ``value``, if it is an estimator, and the estimators in its parameters."""
    if not isinstance(value, BaseEstimator):
        return []
    candidates = [value, *value.get_params(deep=True).values()]
    return [candidate for candidate in candidates if isinstance(candidate, BaseEstimator)]


def _remove_callbacks(value: object) -> object:
    """Return a clone without callbacks if ``value`` is an unfitted estimator with some."""
    if not any(map(_has_callback_state, _list_estimators(value))) or _is_fitted(value):
        return value
    stripped = clone(value)
    for estimator in _list_estimators(stripped):
        # Skip fitted estimators, which are frozen and shared with the original object.
        if _has_callback_state(estimator) and not _is_fitted(estimator):
            estimator.set_callbacks()
    return stripped
