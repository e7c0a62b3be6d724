"""Sensing matrices, sparsifying dictionaries, and the windowing of long records."""

from skcsen.operators._exponentials import dft_dictionary
from skcsen.sensing._dictionaries import dct_dictionary, wavelet_dictionary
from skcsen.sensing._ksvd import KSVD
from skcsen.sensing._peaks import spectrum_peaks
from skcsen.sensing._records import (
    record_to_windows,
    recover_record,
    sense_record,
    windows_to_record,
)
from skcsen.sensing._sensor import CompressiveSensor
from skcsen.sensing._steering import steering_dictionary
