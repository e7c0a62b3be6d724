"""Explicit SIMD vectors for numba, for accumulators that must stay in registers.

A SIMD vector holds ``VECTOR_BYTES`` bytes of floats, which LLVM splits over the processor's
vector registers. It supports ``a - b`` and ``a * b``, where ``a`` may be a scalar. There is
no ``+``, so kernels write ``a - -scalar * b``. The vector type of a complex array is its
scalar type, with one lane, so the same kernel handles real and complex arrays.

Each intrinsic takes the numba types of its arguments, and returns its signature and a
function that generates its LLVM IR.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.extending import models, overload, register_model
from numpy.typing import NDArray

from skcsen._kernels.compile import IS_JIT_DISABLED, CompiledFunction

#: The size of a SIMD vector in bytes: two cache lines.
VECTOR_BYTES = 128

#: The numba type of an array, a scalar or a SIMD vector; ``Any`` because numba types have
#: dynamic attributes.
type _NumbaType = Any
#: The signature of an intrinsic, and its code generator.
type _Intrinsic = tuple[object, Callable[..., object]]


def define_intrinsic(fallback: Callable[..., object]) -> Callable[..., CompiledFunction]:
    """Return a decorator for an intrinsic; NUMBA_DISABLE_JIT selects ``fallback``."""
    return (lambda _: fallback) if IS_JIT_DISABLED else extending.intrinsic


def get_lane_count(dtype: np.dtype) -> int:
    """Return the number of values of ``dtype`` in a SIMD vector."""
    return 1 if dtype.kind == "c" else VECTOR_BYTES // dtype.itemsize


def round_up_to_vectors(n: int) -> int:
    """Round the length ``n`` up to a multiple of the lane count of every dtype."""
    return n + -n % (VECTOR_BYTES // 4)


class SimdVector(types.Type):
    """The numba type of a SIMD vector of ``dtype``."""

    def __init__(self, dtype: _NumbaType) -> None:
        self.dtype = dtype
        self.lane_count = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    """The data model that maps a ``SimdVector`` to an LLVM vector type."""

    def __init__(self, manager: DataModelManager, vector_type: SimdVector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        llvm_type = ir.VectorType(element_type, vector_type.lane_count)
        super().__init__(manager, vector_type, llvm_type)


def _get_vector_type(array_type: _NumbaType) -> _NumbaType:
    """Return the ``SimdVector`` type of a float array, and otherwise the scalar type."""
    dtype = array_type.dtype
    return SimdVector(dtype) if isinstance(dtype, types.Float) else dtype


def _emit_vector_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: _NumbaType,
    array: ir.Value,
    index: ir.Value,
) -> ir.Value:
    """Return a pointer to vector ``index`` of a flattened C-contiguous ``array``."""
    data = context.make_array(array_type)(context, builder, array).data
    llvm_type = context.get_value_type(_get_vector_type(array_type))
    return builder.gep(builder.bitcast(data, llvm_type.as_pointer()), [index])


def _get_vectors(array: NDArray) -> NDArray:
    """Return a view of a C-contiguous ``array`` whose first axis indexes SIMD vectors."""
    values = array.reshape(-1)
    lane_count = get_lane_count(array.dtype)
    if lane_count == 1:
        return values
    return values[: values.size - values.size % lane_count].reshape(-1, lane_count)


@define_intrinsic(lambda array: get_lane_count(array.dtype))
def count_lanes(typing_context: object, array: _NumbaType) -> _Intrinsic:
    """Return the lane count for the dtype of ``array``, as a compile-time constant."""
    lane_count = getattr(_get_vector_type(array), "lane_count", 1)

    def generate_code(context: BaseContext, *_: object) -> ir.Value:
        return context.get_constant(types.intp, lane_count)

    return types.intp(array), generate_code


@define_intrinsic(lambda array, index: _get_vectors(array)[index].copy())
def load_vector(typing_context: object, array: _NumbaType, index: _NumbaType) -> _Intrinsic:
    """Return SIMD vector ``index`` of the flattened ``array``."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = _emit_vector_pointer(context, builder, array, args[0], args[1])
        return builder.load(pointer, align=4)

    return _get_vector_type(array)(array, types.intp), generate_code


@define_intrinsic(
    lambda array, index, vector: _get_vectors(array).__setitem__(index, vector)
)
def store_vector(
    typing_context: object, array: _NumbaType, index: _NumbaType, vector: _NumbaType
) -> _Intrinsic:
    """Write ``vector`` to SIMD vector ``index`` of the flattened ``array``."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> None:
        pointer = _emit_vector_pointer(context, builder, array, args[0], args[1])
        builder.store(args[2], pointer, align=4)

    return types.void(array, types.intp, _get_vector_type(array)), generate_code


@define_intrinsic(lambda array, index: None)
def prefetch_vector(
    typing_context: object, array: _NumbaType, index: _NumbaType
) -> _Intrinsic:
    """Prefetch SIMD vector ``index`` of ``array``; ``index`` may be out of bounds."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> None:
        byte_pointer = ir.IntType(8).as_pointer()
        int32 = ir.IntType(32)
        pointer = _emit_vector_pointer(context, builder, array, args[0], args[1])
        start = builder.bitcast(pointer, byte_pointer)
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(
            builder.module, function_type, "llvm.prefetch.p0"
        )
        for offset in range(0, VECTOR_BYTES, 64):
            cache_line = builder.gep(start, [int32(offset)])
            # llvm.prefetch arguments: 0 = read, 3 = maximum locality, 1 = data cache.
            builder.call(function, [cache_line, int32(0), int32(3), int32(1)])

    return types.void(array, types.intp), generate_code


@define_intrinsic(lambda a, b: a if np.iscomplexobj(a) else np.maximum(a, b))
def compute_elementwise_maximum(
    typing_context: object, a: _NumbaType, b: _NumbaType
) -> _Intrinsic:
    """Return the elementwise maximum of two floats or vectors, or ``a`` if it is complex.

    The arguments must not be NaN: LLVM vectorises a maximum reduction only under "nnan".
    """

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        if isinstance(a, types.Complex):
            return args[0]
        if isinstance(a, SimdVector):
            type_suffix = f"v{a.lane_count}f{a.dtype.bitwidth}"
        else:
            type_suffix = f"f{a.bitwidth}"
        function_type = ir.FunctionType(args[0].type, [args[0].type] * 2)
        function = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.maxnum.{type_suffix}"
        )
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return a(a, a), generate_code


@define_intrinsic(np.argmax)
def find_max_lane(typing_context: object, vector: _NumbaType) -> _Intrinsic:
    """Return the index of the first lane that holds the maximum of ``vector``."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        if not isinstance(vector, SimdVector):
            return context.get_constant(types.intp, 0)
        values = args[0]
        name = f"llvm.vector.reduce.fmax.v{vector.lane_count}f{vector.dtype.bitwidth}"
        function_type = ir.FunctionType(values.type.element, [values.type])
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        maximum = builder.call(function, [values], fastmath=("nnan", "nsz"))
        maxima = _emit_broadcast(builder, maximum, values.type)
        is_maximum = builder.fcmp_unordered(">=", values, maxima)
        bit_mask = builder.bitcast(is_maximum, ir.IntType(vector.lane_count))
        lane = builder.cttz(bit_mask, ir.IntType(1)(0))
        return builder.zext(lane, context.get_value_type(types.intp))

    return types.intp(vector), generate_code


def _emit_broadcast(
    builder: ir.IRBuilder, scalar: ir.Value, vector_type: ir.VectorType
) -> ir.Value:
    """Return a vector of ``vector_type`` with ``scalar`` in every lane."""
    vector = builder.insert_element(vector_type(None), scalar, ir.IntType(32)(0))
    zero_indices = ir.VectorType(ir.IntType(32), vector_type.count)(None)
    return builder.shuffle_vector(vector, vector, zero_indices)


def _make_operator_overload(instruction: str) -> Callable[..., object]:
    """Return a numba overload that applies a binary LLVM ``instruction`` to vectors."""

    @extending.intrinsic
    def apply_operator(typing_context: object, a: _NumbaType, b: _NumbaType) -> _Intrinsic:
        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
        ) -> ir.Value:
            left, right = args
            if a != b:
                left = _emit_broadcast(builder, left, right.type)
            return getattr(builder, instruction)(left, right, flags=("contract",))

        return b(b if a == b else b.dtype, b), generate_code

    # select_implementation is unannotated, because numba requires its signature to match
    # the returned lambda's.
    def select_implementation(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: apply_operator(a, b)) if isinstance(b, SimdVector) else None

    return select_implementation


overload(operator.sub)(_make_operator_overload("fsub"))
overload(operator.mul)(_make_operator_overload("fmul"))
