"""Solvers that recover signals from measurements."""

from skcsen.recovery._cosamp import CoSaMPRecovery
from skcsen.recovery._lamp import LAMPRecovery
from skcsen.recovery._lasso import LassoRecovery
from skcsen.recovery._learned_sensor import LearnedSensor
from skcsen.recovery._map_omp import MapOMPRecovery
from skcsen.recovery._mixture import MixtureRecovery
from skcsen.recovery._omp import OMPRecovery
from skcsen.recovery._plug_and_play import PlugAndPlayRecovery
from skcsen.recovery._sbl import SBLRecovery
from skcsen.recovery._tree import TreeBCSRecovery
from skcsen.recovery._vamp import VAMPRecovery
