"""
The ECG of a new patient
========================

A wearable device compresses each window of 256 samples to 48 measurements with a sparse
binary matrix. A Gaussian mixture that is learned from other patients recovers the signal,
with error bars, at a rate that is too low for the lasso in a wavelet basis. The data is
from the MIT-BIH Arrhythmia Database, by Moody and Mark.
"""

import matplotlib.pyplot as plt
import numpy as np

from skcsen import CompressiveSensor, LassoRecovery, MixtureRecovery, wavelet_dictionary
from skcsen.datasets import fetch_mitbih_ecg
from skcsen.plotting import ReconstructionDisplay

signals = fetch_mitbih_ecg().signals.astype("float32")
y_train = signals[:35, : 100 * 256].reshape(-1, 256)
y_test = signals[40, : 4 * 256].reshape(-1, 256)
sensor = CompressiveSensor("sparse_binary", n_measurements=48, random_state=0).fit(y_train)
A = sensor.components_
X_train = sensor.transform(y_train)
X_test = sensor.transform(y_test)

mixture = MixtureRecovery(A, random_state=0).fit(X_train, y_train)
lasso = LassoRecovery(A, wavelet_dictionary(256, level=4)).fit(X_train)

_, (signal_ax, error_ax) = plt.subplots(
    2, figsize=(8, 5), height_ratios=[2, 1], layout="constrained"
)
ReconstructionDisplay.from_estimator(
    {"lasso": lasso, "mixture": mixture}, X_test, y_test, ax=signal_ax
)
estimates, standard_deviations = mixture.predict(X_test, return_std=True)
half_widths = 1.645 * standard_deviations.ravel()
error_ax.fill_between(
    np.arange(1024), -half_widths, half_widths, alpha=0.3, label="nominal 90% interval"
)
error_ax.plot((estimates - y_test).ravel(), "k", lw=0.7, label="error of the mixture")
error_ax.set(xlabel="sample", ylabel="mV")
error_ax.legend(ncols=2)
plt.show()
