"""Convert a JAX function to an ONNX graph, by translating each primitive of its jaxpr."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from skcsen._base.types import Shape

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

#: The name of a tensor in the graph, or a constant.
type Operand = str | ArrayLike
#: The parameters of a JAX primitive.
type Parameters = dict[str, Any]

#: The batch size for tracing: a large prime, so that only batch-dependent axis lengths are
#: multiples of ``TRACE_BATCH_SIZE``.
TRACE_BATCH_SIZE = 1_000_003
#: The ONNX operator for each elementwise JAX primitive.
ELEMENTWISE_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "abs": "Abs",
    "sign": "Sign",
    "max": "Max",
    "min": "Min",
    "pow": "Pow",
    "exp": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
    "erf": "Erf",
    "logistic": "Sigmoid",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "copy": "Identity",
    "stop_gradient": "Identity",
}
#: Decompositions of JAX primitives that have no ONNX operator into supported primitives.
DECOMPOSITIONS: dict[str, Callable[..., jax.Array]] = {
    "ne": lambda a, b: ~(a == b),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / jax.lax.sqrt(x),
    "log1p": lambda x: jax.lax.log(1 + x),
    "expm1": lambda x: jax.lax.exp(x) - 1,
    "erfc": lambda x: 1 - jax.lax.erf(x),
}


def convert_to_onnx_model(
    function: Callable, n_inputs: int, n_outputs: int, output_name: str
) -> ModelProto:
    """Convert a float32 ``function`` from (n, n_inputs) to (n, n_outputs), for any n."""
    builder = GraphBuilder()
    input_type = jax.ShapeDtypeStruct((TRACE_BATCH_SIZE, n_inputs), np.float32)
    (result,) = builder.add_jaxpr(jax.make_jaxpr(function)(input_type), ["measurements"])
    builder.nodes.append(helper.make_node("Identity", [result], [output_name]))
    input_info = helper.make_tensor_value_info(
        "measurements", TensorProto.FLOAT, ["n_samples", n_inputs]
    )
    output_info = helper.make_tensor_value_info(
        output_name, TensorProto.FLOAT, ["n_samples", n_outputs]
    )
    graph = helper.make_graph(
        builder.nodes, "csen", [input_info], [output_info], builder.constants
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])


def _is_static(length: int) -> bool:
    """Return whether a traced axis ``length`` is independent of the batch size."""
    return length % TRACE_BATCH_SIZE != 0


class GraphBuilder:
    """Collects the nodes and constants of an ONNX graph.

    Unless stated otherwise, an ``add`` method returns the name of its output tensor.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.constant_names: dict[tuple, str] = {}

    def add_node(self, operator: str, *inputs: Operand, **attributes: Any) -> str:
        """Add one node."""
        input_names = [self._get_tensor_name(operand) for operand in inputs]
        output_name = f"v{len(self.nodes)}"
        node = helper.make_node(operator, input_names, [output_name], **attributes)
        self.nodes.append(node)
        return output_name

    def _get_tensor_name(self, operand: Operand) -> str:
        """Return the name of ``operand``, after adding it if it is a new constant."""
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.int64 if isinstance(operand, list | tuple) else None)
        # Deduplicate constants, since unrolled iterations use the same arrays repeatedly.
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self.constant_names:
            name = f"c{len(self.constants)}"
            self.constant_names[key] = name
            self.constants.append(numpy_helper.from_array(array, name))
        return self.constant_names[key]

    def add_jaxpr(self, traced: "ClosedJaxpr | Jaxpr", arguments: list[Operand]) -> list:
        """Add the equations of a ``traced`` function, and return its output operands."""
        jaxpr = getattr(traced, "jaxpr", traced)
        inputs = [*getattr(traced, "consts", ()), *arguments]
        operands = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def get_operand(variable: "Var | Literal") -> Operand:
            if hasattr(variable, "val"):
                return np.asarray(variable.val, variable.aval.dtype)
            return operands[variable]

        for equation in jaxpr.eqns:
            equation_inputs = [get_operand(variable) for variable in equation.invars]
            outputs = self._add_equation(equation, equation_inputs)
            operands.update(zip(equation.outvars, outputs, strict=True))
        return [get_operand(variable) for variable in jaxpr.outvars]

    def _add_equation(self, equation: "JaxprEqn", inputs: list[Operand]) -> list[Operand]:
        """Add one equation of a jaxpr, and return its output operands."""
        primitive = equation.primitive.name
        params = equation.params
        input_types = [variable.aval for variable in equation.invars]
        output_shape = equation.outvars[0].aval.shape
        if primitive in DECOMPOSITIONS:
            traced = jax.make_jaxpr(DECOMPOSITIONS[primitive])(*input_types)
            return self.add_jaxpr(traced, inputs)
        if primitive in ("jit", "pjit", "custom_jvp_call", "custom_vjp_call"):
            return self.add_jaxpr(params.get("jaxpr") or params["call_jaxpr"], inputs)
        has_constant_inputs = not any(isinstance(operand, str) for operand in inputs)
        if has_constant_inputs and all(map(_is_static, output_shape)):
            # Constant folding: evaluate the primitive at export time.
            result = equation.primitive.bind(*inputs, **params)
            outputs = result if isinstance(result, list | tuple) else [result]
            return [np.asarray(output) for output in outputs]
        if primitive == "split":
            boundaries = np.cumsum([0, *params["sizes"]])
            return [
                self.add_node("Slice", *inputs, [start], [stop], [params["axis"]])
                for start, stop in pairwise(boundaries)
            ]
        if primitive == "top_k":
            values = self.add_node("TopK", *inputs, [params["k"]])
            indices = f"{values}_indices"
            self.nodes[-1].output.append(indices)
            return [values, self.add_node("Cast", indices, to=TensorProto.INT32)]
        output = self._add_primitive(
            primitive,
            inputs,
            params=params,
            input_shapes=[input_type.shape for input_type in input_types],
            output_shape=output_shape,
        )
        return [output]

    def _add_primitive(
        self,
        primitive: str,
        inputs: list[Operand],
        *,
        params: Parameters,
        input_shapes: list[Shape],
        output_shape: Shape,
    ) -> str:
        """Add a primitive that has one output."""
        add_node = self.add_node
        ndim = len(output_shape)
        match primitive:
            case "max" if (
                not isinstance(inputs[1], str) and input_shapes[1] == () and inputs[1] == 0
            ):
                # Emit Relu instead of Max, since ONNX runtimes fuse Relu with a preceding
                # Conv.
                return add_node("Relu", inputs[0])
            case _ if primitive in ELEMENTWISE_OPERATORS:
                # Expand constants to the output's rank. With a scalar operand, ONNX Runtime
                # loops over the last axis, which is slow if that axis is short.
                operands = [
                    operand if isinstance(operand, str) else np.array(operand, ndmin=ndim)
                    for operand in inputs
                ]
                return add_node(ELEMENTWISE_OPERATORS[primitive], *operands)
            case "integer_pow":
                return add_node("Pow", *inputs, np.float32(params["y"]))
            case "select_n":
                return add_node("Where", inputs[0], inputs[2], inputs[1])
            case "convert_element_type":
                dtype = helper.np_dtype_to_tensor_dtype(params["new_dtype"])
                return add_node("Cast", *inputs, to=dtype)
            case "reshape" | "squeeze":
                return self._add_reshape(inputs[0], output_shape)
            case "broadcast_in_dim":
                axes = params["broadcast_dimensions"]
                lengths = dict(zip(axes, input_shapes[0], strict=True))
                aligned_shape = [lengths.get(axis, 1) for axis in range(ndim)]
                aligned = self._add_reshape(inputs[0], aligned_shape)
                if math.prod(input_shapes[0]) == math.prod(output_shape):
                    return aligned
                return self._add_expand(aligned, output_shape)
            case "transpose":
                return add_node("Transpose", *inputs, perm=params["permutation"])
            case "concatenate":
                return add_node("Concat", *inputs, axis=params["dimension"])
            case "slice":
                starts = params["start_indices"]
                stops = [n if _is_static(n) else 2**62 for n in params["limit_indices"]]
                steps = params["strides"] or [1] * len(stops)
                axes = list(range(len(stops)))
                return add_node("Slice", *inputs, starts, stops, axes, steps)
            case "rev":
                axes = params["dimensions"]
                starts = [-1] * len(axes)
                stops = [-(2**62)] * len(axes)
                steps = [-1] * len(axes)
                return add_node("Slice", *inputs, starts, stops, axes, steps)
            case "pad" if not any(interior for *_, interior in params["padding_config"]):
                leading, trailing, _ = zip(*params["padding_config"], strict=True)
                return add_node("Pad", inputs[0], leading + trailing, inputs[1])
            case "reduce_sum" | "reduce_max" | "reduce_min":
                operator = "Reduce" + primitive.removeprefix("reduce_").title()
                return add_node(operator, *inputs, params["axes"], keepdims=0)
            case "dot_general":
                product = self._add_dot(inputs, input_shapes, params["dimension_numbers"])
                return self._add_reshape(product, output_shape)
            case "conv_general_dilated" if params["dimension_numbers"][0][1] == ndim - 1:
                return self._add_convolution(inputs[0], np.asarray(inputs[1]), params)
            case "reduce_window_max" | "reduce_window_sum" if (
                params["window_dimensions"][-1] == 1
            ):
                return self._add_pooling(primitive, inputs, params=params, ndim=ndim)
        raise NotImplementedError(
            "ONNX export requires an ONNX equivalent for each JAX primitive in the "
            f"network; got the unsupported primitive {primitive!r}."
        )

    def _add_reshape(self, operand: Operand, shape: Sequence[int]) -> str:
        lengths = [length if _is_static(length) else -1 for length in shape]
        return self.add_node("Reshape", operand, lengths)

    def _add_expand(self, operand: Operand, shape: Shape) -> str:
        """Broadcast ``operand`` to a traced ``shape``, using the run-time batch size."""
        batch_size = self.add_node("Shape", "measurements", end=1)
        lengths: list[Operand] = [
            [length]
            if _is_static(length)
            else self.add_node("Mul", batch_size, [length // TRACE_BATCH_SIZE])
            for length in shape
        ]
        target_shape = self.add_node("Concat", [], *lengths, axis=0)
        return self.add_node("Expand", operand, target_shape)

    def _add_dot(
        self, inputs: list[Operand], input_shapes: list[Shape], dimension_numbers: tuple
    ) -> str:
        """Add a tensor contraction as a batched matrix product, with flattened axes."""
        matrices = []
        for index, (operand, shape, contracted_axes, batch_axes) in enumerate(
            zip(inputs, input_shapes, *dimension_numbers, strict=True)
        ):
            bound_axes = (*contracted_axes, *batch_axes)
            free_axes = [axis for axis in range(len(shape)) if axis not in bound_axes]
            if index == 0:
                axis_groups = (batch_axes, free_axes, contracted_axes)
            else:
                axis_groups = (batch_axes, contracted_axes, free_axes)
            permutation = [axis for group in axis_groups for axis in group]
            transposed = self.add_node("Transpose", operand, perm=permutation)
            lengths = [math.prod(shape[axis] for axis in group) for group in axis_groups]
            matrix_shape = lengths if batch_axes else lengths[1:]
            matrices.append(self._add_reshape(transposed, matrix_shape))
        return self.add_node("MatMul", *matrices)

    def _add_convolution(self, maps: Operand, kernel: NDArray, params: Parameters) -> str:
        kernel = kernel.transpose(params["dimension_numbers"][1])
        leading, trailing = np.transpose(params["padding"])
        attributes = {
            "group": params["feature_group_count"],
            "dilations": params["rhs_dilation"],
        }
        if max(params["lhs_dilation"]) == 1:
            attributes["strides"] = params["window_strides"]
            attributes["pads"] = [*leading, *trailing]
            return self._add_channels_first_node(
                "Conv", [maps, kernel], kernel.ndim, **attributes
            )
        # Convolving a dilated input equals a transposed convolution with the flipped
        # kernel, which is then cropped by negative padding.
        kernel = np.flip(kernel.swapaxes(0, 1), tuple(range(2, kernel.ndim)))
        attributes["strides"] = params["lhs_dilation"]
        uncropped = self._add_channels_first_node(
            "ConvTranspose", [maps, kernel], kernel.ndim, **attributes
        )
        kernel_extent = np.subtract(kernel.shape[2:], 1) * params["rhs_dilation"]
        pads = [0, *(leading - kernel_extent), 0, 0, *(trailing - kernel_extent), 0]
        return self.add_node("Pad", uncropped, pads)

    def _add_pooling(
        self, primitive: str, inputs: list[Operand], *, params: Parameters, ndim: int
    ) -> str:
        """Add the maximum or the sum over a sliding window."""
        leading, trailing = zip(*params["padding"][1:-1], strict=True)
        window_shape = params["window_dimensions"][1:-1]
        attributes = {
            "kernel_shape": window_shape,
            "strides": params["window_strides"][1:-1],
            "pads": leading + trailing,
        }
        if primitive == "reduce_window_max":
            return self._add_channels_first_node("MaxPool", inputs, ndim, **attributes)
        means = self._add_channels_first_node(
            "AveragePool", inputs, ndim, count_include_pad=1, **attributes
        )
        return self.add_node("Mul", means, np.float32(math.prod(window_shape)))

    def _add_channels_first_node(
        self, operator: str, inputs: list[Operand], ndim: int, **attributes: object
    ) -> str:
        """Add a channels-first ``operator``, between transposes from and to the last."""
        to_channels_first = [0, ndim - 1, *range(1, ndim - 1)]
        to_channels_last = [0, *range(2, ndim), 1]
        maps = self.add_node("Transpose", inputs[0], perm=to_channels_first)
        output = self.add_node(operator, maps, *inputs[1:], **attributes)
        return self.add_node("Transpose", output, perm=to_channels_last)
