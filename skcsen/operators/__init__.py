"""Linear operators, sampling patterns and the measurement model."""

from skcsen.operators._adapter import check_adjoint
from skcsen.operators._base import Operator
from skcsen.operators._bases import DCTOperator, WaveletOperator
from skcsen.operators._local import BlockOperator, ConvolutionOperator
from skcsen.operators._masked import FourierOperator, HadamardOperator, SamplingOperator
from skcsen.operators._patterns import (
    hadamard_order,
    line_mask,
    radial_mask,
    variable_density_mask,
)
from skcsen.operators._sigpy import SigPyOperator

__all__ = [
    "BlockOperator",
    "ConvolutionOperator",
    "DCTOperator",
    "FourierOperator",
    "HadamardOperator",
    "Operator",
    "SamplingOperator",
    "SigPyOperator",
    "WaveletOperator",
    "check_adjoint",
    "hadamard_order",
    "line_mask",
    "radial_mask",
    "variable_density_mask",
]
