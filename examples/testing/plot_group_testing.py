"""
Group testing with a target recall
==================================

Each of 120 people is in three of 40 pools, and each pool measures the sum of the viral
loads of its members. Cases are correlated within households of four. The detection
threshold is calibrated on held-out test rounds for an expected recall of 95%.
"""

import matplotlib.pyplot as plt
import numpy as np

from skcsen import BoltzmannSupportPrior, ConformalSupportEstimator, VAMPRecovery
from skcsen.metrics import support_precision_score, support_recall_score
from skcsen.plotting import SupportDisplay

rng = np.random.default_rng(0)
pooling_matrix = rng.permuted(np.tile(np.arange(40) < 3, (120, 1)), axis=1).T
is_exposed = (rng.random((2000, 30)) < 0.08).repeat(4, axis=1)
is_infected = is_exposed & (rng.random((2000, 120)) < 0.7)
viral_loads = is_infected * rng.lognormal(0, 0.7, (2000, 120))
X = viral_loads @ pooling_matrix.T + rng.normal(0, 0.1, (2000, 40))

prior = BoltzmannSupportPrior(weight_decay=1.0)
solver = VAMPRecovery(pooling_matrix, prior=prior, positive=True)
detector = ConformalSupportEstimator(solver, recall=0.95, random_state=0)
detections = detector.fit(X[400:], viral_loads[400:]).predict(X[:400])

test_loads = viral_loads[:400]
has_cases = test_loads.any(axis=1)
recall = support_recall_score(test_loads[has_cases], detections[has_cases])
precision = support_precision_score(test_loads[has_cases], detections[has_cases])
ax = SupportDisplay(test_loads[:30], detections[:30]).plot().ax_
ax.set(
    title=f"Test set: recall {recall:.3f}, precision {precision:.3f}",
    xlabel="person",
    ylabel="round",
)
plt.show()
