"""
Channel estimation
==================

The channel to 32 antennas is estimated from 16 pilots. It comes from a few clusters of
scatterers, so it is nearly sparse in angle. The default solver finds that out from earlier
channels, with no dictionary given.
"""

import matplotlib.pyplot as plt
import numpy as np

from skcsen import MixtureRecovery, VAMPRecovery
from skcsen.datasets import make_channels
from skcsen.metrics import reconstruction_snr

rng = np.random.default_rng(0)
y = make_channels(1100, 32, random_state=0)
A = np.exp(2j * np.pi * rng.random((16, 32))) / np.sqrt(32)
X = y @ A.T + rng.normal(0, 0.1, (1100, 16, 2)) @ [1, 1j]

sines = np.linspace(-1, 1, 400)
beams = np.exp(-1j * np.pi * np.outer(np.arange(32), sines)) / 32
_, ax = plt.subplots(figsize=(8, 3.5), layout="constrained")
ax.plot(sines, np.abs(y[0] @ beams), "k", label="true")
for name, cls in [("mixture", MixtureRecovery), ("default", VAMPRecovery)]:
    found = cls(A, random_state=0).fit(X[100:], y[100:]).predict(X[:100])
    label = f"{name}: {reconstruction_snr(y[:100], found):.1f} dB over 100 channels"
    ax.plot(sines, np.abs(found[0] @ beams), label=label)
ax.set(xlabel="sine of the angle", ylabel="amplitude of one channel")
ax.legend()
plt.show()
