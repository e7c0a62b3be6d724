"""
Digits from few measurements
============================

Each 8x8 digit is reduced to 24 random measurements. A pipeline of a proxy and a CSEN
estimates its support, the set of non-zero pixels. Two solvers recover the digit: the lasso,
which assumes only sparsity and non-negativity, and VAMP, which learns a prior from the
training digits.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skcsen import (
    CompressiveSensor,
    CSENSupportEstimator,
    LassoRecovery,
    Pipeline,
    ProxyTransformer,
    VAMPRecovery,
)
from skcsen.plotting import ReconstructionDisplay, SupportDisplay

digits = load_digits().images
sensor = CompressiveSensor(n_measurements=24, random_state=0)
X = sensor.fit_transform(digits)
X_train, X_test, y_train, y_test = train_test_split(X, digits, random_state=0)

support_estimator = Pipeline(
    [ProxyTransformer(random_state=0), CSENSupportEstimator(max_iter=10, random_state=0)]
).fit(X_train, y_train)
solvers = {
    "lasso": LassoRecovery(sensor.components_, alpha=0, positive=True).fit(X_train),
    "VAMP": VAMPRecovery(sensor.components_, random_state=0).fit(X_train, y_train),
}
print(f"support F1: {support_estimator.score(X_test, y_test):.3f}")
for name, solver in solvers.items():
    print(f"{name} R²: {solver.score(X_test, y_test):.3f}")

_, (signal_ax, support_ax) = plt.subplots(
    2, figsize=(8, 4), height_ratios=[3, 1], layout="constrained"
)
ReconstructionDisplay.from_estimator(solvers, X_test[:8], y_test[:8], ax=signal_ax)
SupportDisplay.from_estimator(support_estimator, X_test[:8], y_test[:8], ax=support_ax)
plt.show()
