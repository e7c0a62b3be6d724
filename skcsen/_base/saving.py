"""Serialisation of estimators: plain data with a format version, without caches."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self, dataclass_transform

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from skcsen._base.callbacks import CallbackEstimator

FORMAT_VERSION = 3
FORMAT_KEY = "_skcsen_format"
RECORD_KEY = "_skcsen_record"

State = dict[str, Any]

#: Migration functions by format version. Each maps (class name, state) to the state in the
#: next format version.
MIGRATIONS: dict[int, Callable[[str, State], State]] = {}


@dataclass_transform(eq_default=False)
class SavedRecord:
    """A dataclass of fitted arrays, which is saved as a dict of its fields.

    The dict names the record's ``kind`` and not its class, so the class can be renamed.
    """

    kinds: ClassVar[dict[str, type]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        SavedRecord.kinds[kind] = dataclass(cls, eq=False, repr=False)


@dataclass_transform(eq_default=False)
def define_estimator[Class: type](cls: Class) -> Class:
    """Make a public estimator, whose annotated attributes are its parameters."""
    dataclass(cls, eq=False, repr=False)
    cls.__module__ = "skcsen"  # the only module path that saved files refer to
    return cls


class LazyAttribute:
    """Base of descriptors that compute a value on first access, which is then saved."""


class SerializableEstimator(CallbackEstimator):
    """An estimator whose saved state is versioned, and omits each ``cached_property``."""

    def __getstate__(self) -> State:
        state = super().__getstate__().items()
        saved_state = {
            name: _encode_records(value)
            for name, value in state
            if not is_cached_attribute(self, name)
        }
        return saved_state | {FORMAT_KEY: FORMAT_VERSION}

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        version = state.pop(FORMAT_KEY, 0)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"Loading requires a format version of at most {FORMAT_VERSION}; got "
                f"{type(self).__name__} saved in format {version}. Upgrade skcsen."
            )
        # Migrate a user-defined subclass under the name of its nearest skcsen base class.
        base = next(cls for cls in type(self).__mro__ if cls.__module__[:6] == "skcsen")
        for old_version in range(version, FORMAT_VERSION):
            state = MIGRATIONS[old_version](base.__name__, state)
        super().__setstate__(
            {name: _decode_records(value) for name, value in state.items()}
        )

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(vars(self))  # including cached properties
        return copy

    def __dir__(self) -> list[str]:
        # Omit computed attributes, which may build a dense matrix when scikit-learn's HTML
        # repr reads them. Tab completion still finds them on the class.
        names = object.__dir__(self)
        return [n for n in names if not _is_computed(self, n) and hasattr(self, n)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class BaseTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin):
    """A transformer with ``_n_features_out`` named outputs, in the input's precision."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def is_cached_attribute(owner: object, name: str) -> bool:
    """Return whether attribute ``name`` of ``owner`` is a ``cached_property``."""
    return isinstance(getattr(type(owner), name, None), cached_property)


def _is_computed(estimator: BaseEstimator, name: str) -> bool:
    """Return whether reading attribute ``name`` would run a getter of this package."""
    if name in vars(estimator):
        return False
    attribute = inspect.getattr_static(estimator, name, None)
    if isinstance(attribute, property):
        return attribute.fget.__module__.startswith("skcsen.")
    return isinstance(attribute, cached_property | LazyAttribute)


def _encode_records(value: object) -> object:
    """Convert the records in ``value`` to dicts, at any depth."""
    if isinstance(value, SavedRecord):
        names = [field.name for field in fields(value)]  # type: ignore[arg-type]
        parts = {name: _encode_records(getattr(value, name)) for name in names}
        return parts | {RECORD_KEY: value.kind}
    return [_encode_records(item) for item in value] if type(value) is list else value


def _decode_records(value: object) -> object:
    """Invert :func:`_encode_records`."""
    if isinstance(value, dict) and RECORD_KEY in value:
        parts = {
            name: _decode_records(part)
            for name, part in value.items()
            if name != RECORD_KEY
        }
        return SavedRecord.kinds[value[RECORD_KEY]](**parts)
    return [_decode_records(item) for item in value] if type(value) is list else value
