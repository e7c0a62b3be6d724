"""
Direction of arrival
====================

Sixteen antennas record 20 snapshots of three sources at an SNR of 0 dB. Two sources are
less than a beamwidth apart, and the measurements of one antenna are missing. The solver is
given neither the number of sources nor the noise variance. ``spectrum_peaks`` interpolates
the directions between grid points.
"""

import matplotlib.pyplot as plt
import numpy as np

from skcsen import SBLRecovery, spectrum_peaks, steering_dictionary
from skcsen.datasets import make_array_snapshots

angle_grid = np.arange(-60, 61)
source_angles = [-32.4, 10.3, 15.6]
X, _ = make_array_snapshots(n_samples=1, angles=source_angles, snr=0, random_state=0)
X[:, :, 5] = np.nan

dictionary = steering_dictionary(16, angle_grid)
sbl_spectrum = SBLRecovery(dictionary=dictionary).fit(X).predict_power(X)[0]
peak_angles, peak_powers = spectrum_peaks(sbl_spectrum, angle_grid, n_peaks=3)

# The conventional beamformer averages over the 15 antennas that have measurements.
beamformer_outputs = np.nan_to_num(X[0]) @ dictionary.conj().T / 15
beamformer_spectrum = np.mean(np.abs(beamformer_outputs) ** 2, axis=0)

_, ax = plt.subplots(figsize=(8, 3.5), layout="constrained")
ax.plot(angle_grid, beamformer_spectrum, label="beamformer")
ax.plot(angle_grid, sbl_spectrum, label="SBL")
ax.plot(peak_angles, peak_powers, "C1o", label="SBL peaks")
ax.plot(source_angles, np.ones(3), "kv", label="sources")
ax.set(xlabel="angle (degrees)", ylabel="power")
ax.legend()
plt.show()
