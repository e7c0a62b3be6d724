"""
Spectrum sensing
================

Three transmitters each occupy a band of eight frequency bins. A receiver keeps 56 of 128
time samples, at an SNR of 15 dB, and must detect the occupied bins. The phases are random,
and the measurement matrix is complex.
"""

import matplotlib.pyplot as plt

from skcsen import CompressiveSensor, OMPRecovery, RBMSupportPrior, VAMPRecovery
from skcsen.datasets import make_block_sparse
from skcsen.metrics import support_f1_scorer
from skcsen.plotting import SupportDisplay

spectra = make_block_sparse(
    3100, 128, n_blocks=3, block_length=8, amplitudes="complex", random_state=0
)
sensor = CompressiveSensor("fourier", n_measurements=56, snr=15, random_state=0)
X = sensor.fit_transform(spectra)

prior = RBMSupportPrior(64, max_iter=30, random_state=0)
solvers = {
    "OMP": OMPRecovery(sensor.components_),
    "VAMP with an RBM": VAMPRecovery(sensor.components_, prior=prior),
}
_, axes = plt.subplots(2, figsize=(8, 4.5), sharex=True, layout="constrained")
for ax, (name, solver) in zip(axes, solvers.items(), strict=True):
    solver.fit(X[100:], spectra[100:])
    SupportDisplay.from_estimator(solver, X[:20], spectra[:20], ax=ax)
    f1_score = support_f1_scorer(solver, X[:100], spectra[:100])
    title = f"{name}: F1 {f1_score:.2f}"
    ax.set(title=title, xlabel="frequency bin", ylabel="test sample", yticks=[])
plt.show()
