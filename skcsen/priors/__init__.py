"""Prior distributions over supports and over signals."""

from skcsen.priors._boltzmann import BoltzmannSupportPrior
from skcsen.priors._dbn import DBNSupportPrior
from skcsen.priors._image import ImagePrior
from skcsen.priors._independent import IndependentSupportPrior
from skcsen.priors._mixture import MixturePrior
from skcsen.priors._network import NetworkPrior
from skcsen.priors._rbm import RBMSupportPrior
from skcsen.priors._total_variation import TotalVariationPrior
