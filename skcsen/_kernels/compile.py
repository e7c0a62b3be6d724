"""Decorators that compile kernels with numba and cache their machine code."""

import functools
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.cpu import CPUContext

#: A compiled function, whose return type depends on the argument dtypes.
type CompiledFunction = Callable[..., Any]

#: The LLVM fast-math flags required to vectorise reductions. "ninf" and "nnan" are omitted
#: to preserve the IEEE semantics of infinities.
FAST_MATH = {"reassoc", "contract", "nsz"}

DEFAULT_JIT_OPTIONS = {
    "nogil": True,
    "fastmath": FAST_MATH,
    "error_model": "numpy",
    "_nrt": True,
}

IS_JIT_DISABLED = bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]

_SOURCES = (
    file.read_bytes() for file in files(__package__).iterdir() if file.name.endswith(".py")
)
#: A hash of all source files of this package, which is part of each cache file's name.
DIGEST = hashlib.sha256(b"".join(sorted(_SOURCES))).hexdigest()[:12]


@functools.cache
def delete_stale_cache_files(cache_directory: str) -> None:
    """Delete the cached machine code of kernels whose sources had another ``DIGEST``."""
    for path in Path(cache_directory).glob("*.nb[ci]"):
        match = re.search(r"_([0-9a-f]{12})-\d+\.", path.name)
        if match and match[1] != DIGEST:
            with suppress(OSError):  # Another process may have deleted or locked the file.
                path.unlink()


class _DeferredCodeLibrary(JITCodeLibrary):
    """A code library that defers optimisation and code generation to its callers.

    By default numba repeats both at each level of the call graph, which takes half of the
    compile time. The overridden methods are private hooks of numba: if it removes them,
    compilation is slower but still correct.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        linkages = [
            (function, function.linkage) for function in self.get_defined_functions()
        ]
        for function, _ in linkages:
            # LLVM emits no machine code for an "available_externally" function.
            function.linkage = "available_externally"
        super()._finalize_final_module()
        for function, linkage in linkages:
            function.linkage = linkage


class _DeferredCompiler(Compiler):
    """A compiler pipeline that writes to a ``_DeferredCodeLibrary``."""

    def __init__(
        self,
        typing_context: object,
        target_context: CPUContext,
        library: object,
        *args: object,
    ) -> None:
        deferred_library = _DeferredCodeLibrary(target_context.codegen(), "deferred")
        super().__init__(typing_context, target_context, deferred_library, *args)


class CompiledKernel:
    """A function that is compiled at its first call, and cached on disk if possible.

    Attributes
    ----------
    entry : numba dispatcher
        Handles calls from Python.
    twin : numba dispatcher
        Handles calls from other kernels. It has no CPython wrapper: for a named tuple of
        arrays, the unboxing code takes longer to compile than the function body.
    """

    def __init__(self, function: Callable[..., object], **jit_options: bool) -> None:
        # numba names a cache file after `__qualname__`, and invalidates the cache only when
        # the function's source file changes. Append DIGEST to also invalidate the cache
        # when a callee changes.
        function.__qualname__ += f"_{DIGEST}"
        options: dict[str, Any] = (
            DEFAULT_JIT_OPTIONS | {"no_cfunc_wrapper": True} | jit_options
        )
        try:
            self.entry: Any = numba.njit(function, cache=True, **options)
            delete_stale_cache_files(self.entry.stats.cache_path)
        except RuntimeError:  # No cache directory is writable.
            self.entry = numba.njit(function, **options)
        options |= {"no_cpython_wrapper": True, "pipeline_class": _DeferredCompiler}
        dispatcher: Any = numba.njit(function, **options)
        self.internal_dispatcher = dispatcher
        self._numba_type_ = numba.typeof(dispatcher)
        # Strip literal types, so that constant arguments do not each compile a
        # specialisation.
        get_call_template = dispatcher.get_call_template
        dispatcher.get_call_template = lambda args, keywords: get_call_template(
            tuple(map(numba.types.unliteral, args)), keywords
        )

    def __call__(self, *args: object) -> object:
        """Call the compiled function from Python."""
        return self.entry(*args)


def compile_kernel(
    function: Callable[..., object], **jit_options: bool
) -> CompiledFunction:
    """Compile a function that may allocate arrays."""
    if IS_JIT_DISABLED:
        # Suppress NumPy's floating-point warnings, to match the compiled code.
        return np.errstate(all="ignore")(function)
    return CompiledKernel(function, **jit_options)


def compile_loop(function: Callable[..., object]) -> CompiledFunction:
    """Compile a function that allocates no array, with reference counting disabled.

    Reference counts are atomic operations, which cost more than a short vectorised loop.
    ``function`` must not return an array, even inside a tuple: a caller with reference
    counting would free that array prematurely.
    """
    return compile_kernel(function, _nrt=False)


def compile_inline_loop(function: Callable[..., object]) -> CompiledFunction:
    """Compile as :func:`compile_loop` does, and inline the function into its callers."""
    return compile_kernel(function, _nrt=False, forceinline=True)
