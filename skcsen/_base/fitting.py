"""Atomic ``fit`` methods, and random number generators."""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from skcsen._base.callbacks import run_fit_task
from skcsen._base.saving import is_cached_attribute

Seed = int | np.random.RandomState | np.random.Generator | None


def make_fit_atomic[Method: Callable[..., object]](fit: Method) -> Method:
    """Delete the fitted attributes before ``fit``, and restore them if it raises.

    With ``warm_start``, the attributes that the class lists in ``_resumed`` are not
    deleted. The call is the root task of the estimator's callbacks.
    """

    @functools.wraps(fit)
    def run_fit(self: BaseEstimator, *args: object, **kwargs: object) -> object:
        previous_state = vars(self).copy()
        is_warm_start = getattr(self, "warm_start", False)
        retained_names = getattr(self, "_resumed", ()) if is_warm_start else ()
        for name in previous_state.keys() - retained_names:
            is_fitted_attribute = name.endswith("_") and not name.startswith("__")
            if is_fitted_attribute or is_cached_attribute(self, name):
                delattr(self, name)
        try:
            return run_fit_task(fit, self, *args, **kwargs)
        except BaseException:
            vars(self).clear()
            vars(self).update(previous_state)
            raise

    return cast(Method, run_fit)


def make_rng(random_state: Seed) -> np.random.Generator:
    """Return a generator for ``random_state``, without using NumPy's global state."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    # Derive a new seed from `random_state`, so that a dataset and an estimator with the
    # same seed use independent random streams.
    return np.random.default_rng(check_random_state(random_state).randint(2**31, size=4))


def make_probe_rng(stream_index: int = 0) -> np.random.Generator:
    """Return a generator with a fixed seed, which user data is unlikely to share."""
    return np.random.default_rng(int.from_bytes(b"skcsen probes") + stream_index)


def draw_seed(rng: np.random.Generator) -> int:
    """Return a seed for a library that takes no generator."""
    return int(rng.integers(2**31))
