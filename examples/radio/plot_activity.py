"""
Active-user detection
=====================

Of 200 devices, 10% are active and send pilots of 20 symbols to four antennas. Devices are
active in groups of five. The receiver is not given the groups, but an RBM prior learns them
from the training frames.
"""

import matplotlib.pyplot as plt

from skcsen import OMPRecovery, RBMSupportPrior, SBLRecovery, VAMPRecovery
from skcsen.datasets import make_activity_frames
from skcsen.plotting import DetectionCurveDisplay

X, gains, pilots = make_activity_frames(
    n_samples=2300,
    n_devices=200,
    n_measurements=20,
    n_antennas=4,
    group_size=5,
    random_state=0,
)
detectors = {
    "simultaneous OMP": OMPRecovery(pilots, n_nonzero_coefs=18),
    "covariance fitting": SBLRecovery(pilots),
    "VAMP": VAMPRecovery(pilots),
    "VAMP with an RBM": VAMPRecovery(pilots, prior=RBMSupportPrior(random_state=0)),
}
for detector in detectors.values():
    detector.fit(X[300:], gains[300:])
DetectionCurveDisplay.from_estimator(detectors, X[:300], gains[:300])
plt.show()
