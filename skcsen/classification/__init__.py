"""Classifiers that represent a query as a linear combination of training samples."""

from skcsen.classification._crc import CRCClassifier
from skcsen.classification._csen import CSENClassifier
from skcsen.classification._src import SRCClassifier
