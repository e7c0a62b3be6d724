"""
Phase transitions
=================

Each curve shows the sparsity at which a solver recovers half of the signals, as a function
of the measurement rate. Below its curve, a solver recovers most signals. The supports are
uniformly random, and no solver is given training signals.
"""

import matplotlib.pyplot as plt
import numpy as np

from skcsen import LassoRecovery, OMPRecovery, VAMPRecovery
from skcsen.plotting import PhaseTransitionDisplay

_, ax = plt.subplots(layout="constrained")
for solver in (OMPRecovery(), LassoRecovery(), VAMPRecovery()):
    PhaseTransitionDisplay.from_estimator(
        solver,
        rates=[0.2, 0.35, 0.5, 0.65],
        sparsities=np.geomspace(0.02, 0.6, 12),
        n_features=200,
        n_trials=8,
        random_state=0,
        ax=ax,
    )
plt.show()
