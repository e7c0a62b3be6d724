"""Learn where the non-zeros of sparse signals are."""

from skcsen import _migration, datasets, metrics, operators, plotting  # noqa: F401
from skcsen.classification import CRCClassifier, CSENClassifier, SRCClassifier
from skcsen.export import to_keras, to_onnx
from skcsen.images import blocks_to_image, image_to_blocks, recover_image, sense_image
from skcsen.operators import (
    BlockOperator,
    ConvolutionOperator,
    DCTOperator,
    FourierOperator,
    HadamardOperator,
    Operator,
    SamplingOperator,
    WaveletOperator,
    hadamard_order,
    line_mask,
    radial_mask,
    variable_density_mask,
)
from skcsen.pipeline import Pipeline
from skcsen.priors import (
    BoltzmannSupportPrior,
    DBNSupportPrior,
    ImagePrior,
    IndependentSupportPrior,
    MixturePrior,
    NetworkPrior,
    RBMSupportPrior,
    TotalVariationPrior,
)
from skcsen.proxy import ProxyTransformer
from skcsen.recovery import (
    CoSaMPRecovery,
    LAMPRecovery,
    LassoRecovery,
    LearnedSensor,
    MapOMPRecovery,
    MixtureRecovery,
    OMPRecovery,
    PlugAndPlayRecovery,
    SBLRecovery,
    TreeBCSRecovery,
    VAMPRecovery,
)
from skcsen.sensing import KSVD, CompressiveSensor, dct_dictionary, wavelet_dictionary
from skcsen.support import ConformalSupportEstimator, CSENSupportEstimator

__version__ = "0.3.0.dev0"

__all__ = [
    "KSVD",
    "BlockOperator",
    "BoltzmannSupportPrior",
    "CRCClassifier",
    "CSENClassifier",
    "CSENSupportEstimator",
    "CoSaMPRecovery",
    "CompressiveSensor",
    "ConformalSupportEstimator",
    "ConvolutionOperator",
    "DBNSupportPrior",
    "DCTOperator",
    "FourierOperator",
    "HadamardOperator",
    "ImagePrior",
    "IndependentSupportPrior",
    "LAMPRecovery",
    "LassoRecovery",
    "LearnedSensor",
    "MapOMPRecovery",
    "MixturePrior",
    "MixtureRecovery",
    "NetworkPrior",
    "OMPRecovery",
    "Operator",
    "Pipeline",
    "PlugAndPlayRecovery",
    "ProxyTransformer",
    "RBMSupportPrior",
    "SBLRecovery",
    "SRCClassifier",
    "SamplingOperator",
    "TotalVariationPrior",
    "TreeBCSRecovery",
    "VAMPRecovery",
    "WaveletOperator",
    "blocks_to_image",
    "datasets",
    "dct_dictionary",
    "hadamard_order",
    "image_to_blocks",
    "line_mask",
    "metrics",
    "operators",
    "plotting",
    "radial_mask",
    "recover_image",
    "sense_image",
    "to_keras",
    "to_onnx",
    "variable_density_mask",
    "wavelet_dictionary",
]
