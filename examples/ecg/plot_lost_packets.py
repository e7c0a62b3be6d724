"""
Packet loss
===========

A record is transmitted as 64 measurements per window of 256 samples, and 20% of the
measurements are lost. The solver treats NaN as a missing measurement and uses the rest.
Mean imputation before the solver gives a much larger error. The data is from the MIT-BIH
Arrhythmia Database, by Moody and Mark.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.impute import SimpleImputer

from skcsen import (
    CompressiveSensor,
    MixtureRecovery,
    record_to_windows,
    recover_record,
    sense_record,
)
from skcsen.datasets import fetch_mitbih_ecg
from skcsen.plotting import ReconstructionDisplay

signals = fetch_mitbih_ecg().signals.astype("float32")
y_train = record_to_windows(signals[:35, :25_600].T, 256)
record = signals[40, :1200]
sensor = CompressiveSensor("sparse_binary", n_measurements=64, random_state=0).fit(y_train)
X_train = sensor.transform(y_train)
solver = MixtureRecovery(sensor.components_, random_state=0).fit(X_train, y_train)

X_complete = sense_record(sensor, record)
missing_mask = np.random.default_rng(0).random(X_complete.shape) < 0.2
X_missing = np.where(missing_mask, np.nan, X_complete)
X_imputed = SimpleImputer().fit(X_train).transform(X_missing)
measurements = {"no loss": X_complete, "20% missing": X_missing, "imputed": X_imputed}
estimates = {
    name: recover_record(solver, X, len(record)) for name, X in measurements.items()
}
ReconstructionDisplay(record, estimates).plot()
plt.show()
