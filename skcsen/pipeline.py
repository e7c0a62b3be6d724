"""A pipeline that names its own steps."""

import copy
from collections import Counter
from typing import Self

from numpy.typing import ArrayLike, NDArray
from sklearn import get_config, pipeline
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import has_fit_parameter

from skcsen._base.saving import SerializableEstimator


class Pipeline(pipeline.Pipeline, SerializableEstimator):
    """scikit-learn's pipeline, which also accepts steps without names.

    An unnamed step is named as by :func:`sklearn.pipeline.make_pipeline`: after its class,
    in lower case, with a number where that name occurs more than once.

    Parameters
    ----------
    steps : list
        Estimators, ``(name, estimator)`` pairs, or both.
    transform_input : list of str, default=None
        As in :class:`sklearn.pipeline.Pipeline`.
    memory : str or joblib.Memory, default=None
        Where to cache fitted transformers.
    verbose : bool, default=False
        Whether to print the time that each step takes.

    Examples
    --------
    >>> from skcsen import CSENSupportEstimator, Pipeline, ProxyTransformer
    >>> list(Pipeline([ProxyTransformer(), CSENSupportEstimator()]).named_steps)
    ['proxytransformer', 'csensupportestimator']
    """

    __module__ = "skcsen"

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sample_groups: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Fit as scikit-learn does, giving ``sample_groups`` to each step that takes it."""
        params |= self._route_sample_groups(sample_groups, method="fit")
        return super().fit(X, y, **params)

    @available_if(lambda self: hasattr(super(), "fit_transform"))
    def fit_transform(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sample_groups: ArrayLike | None = None,
        **params: object,
    ) -> ArrayLike:
        """Fit as :meth:`fit` does, and return the output of the last step."""
        params |= self._route_sample_groups(sample_groups, method="fit_transform")
        return super().fit_transform(X, y, **params)

    @available_if(lambda self: hasattr(super(), "fit_predict"))
    def fit_predict(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sample_groups: ArrayLike | None = None,
        **params: object,
    ) -> NDArray:
        """Fit as :meth:`fit` does, and return the last step's ``fit_predict``."""
        params |= self._route_sample_groups(sample_groups, method="fit_predict")
        return super().fit_predict(X, y, **params)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the router, in which steps request ``sample_groups`` by default.

        A request that was set on a step, with ``set_fit_request``, takes precedence.
        """
        if not get_config()["enable_metadata_routing"]:
            return super().get_metadata_routing()
        requester = copy.copy(self)
        requester.steps = [
            (name, _request_sample_groups(step)) for name, step in self.steps
        ]
        return super(Pipeline, requester).get_metadata_routing()

    def _route_sample_groups(
        self, sample_groups: ArrayLike | None, *, method: str
    ) -> dict[str, ArrayLike]:
        """Return the keyword arguments that make ``method`` pass ``sample_groups`` on."""
        if sample_groups is None:
            return {}
        if get_config()["enable_metadata_routing"]:
            names = self.get_metadata_routing().consumes(method, ["sample_groups"])
            return dict.fromkeys(names, sample_groups)
        return {
            f"{name}__sample_groups": sample_groups
            for name, step in self.steps
            if has_fit_parameter(step, "sample_groups")
        }

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, _name_steps(value) if name == "steps" else value)


def _request_sample_groups(step: object) -> object:
    """Return ``step``, or a copy that requests ``sample_groups`` if it takes them unset."""
    if not isinstance(step, BaseEstimator):
        return step
    # Call the base method to get the metadata requests of `step`, since a subclass may
    # return a MetadataRouter.
    requests = BaseEstimator.get_metadata_routing(step).fit.requests
    if requests.get("sample_groups", False) is not None:
        return step
    return copy.copy(step).set_fit_request(sample_groups=True)


def _name_steps(steps: object) -> object:
    """Name the unnamed steps. If there are none, return ``steps``, as ``clone`` needs."""
    if not isinstance(steps, list | tuple) or not any(map(_is_unnamed, steps)):
        return steps
    names = [_get_default_name(step) if _is_unnamed(step) else step[0] for step in steps]
    name_counts = Counter(names)
    suffixes = Counter[str]()
    named_steps = []
    for name, step in zip(names, steps, strict=True):
        if _is_unnamed(step) and name_counts[name] > 1:
            stem = name
            while name in name_counts:
                suffixes[stem] += 1
                name = f"{stem}-{suffixes[stem]}"
        named_steps.append((name, step) if _is_unnamed(step) else step)
    return named_steps


def _is_unnamed(step: object) -> bool:
    return (
        step is None
        or hasattr(step, "fit")
        or (isinstance(step, str) and step == "passthrough")
    )


def _get_default_name(step: object) -> str:
    return step if isinstance(step, str) else type(step).__name__.lower()
