"""
Learning the measurement matrix
===============================

Three matrices each take eight measurements of an 8x8 digit: random signs, signs that are
trained jointly with a decoder, and selected pixels, with the top row excluded from the
selection. The digits are those of Alpaydin and Kaynak, as distributed with scikit-learn.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

from skcsen import CompressiveSensor, LearnedSensor, MixtureRecovery
from skcsen.metrics import psnr
from skcsen.plotting import SensorDisplay

images = load_digits().images / 16
y_train = images[:1500]
y_test = images[1500:]
sensors = {
    "random signs": CompressiveSensor("bernoulli", n_measurements=8, random_state=0),
    "learned signs": LearnedSensor(entries="signs", n_measurements=8, random_state=0),
    "selected pixels": CompressiveSensor(
        "pixels", forbidden=range(8), n_measurements=8, random_state=0
    ),
}

_, axes = plt.subplots(3, figsize=(7, 4.5), layout="constrained")
for ax, (name, sensor) in zip(axes, sensors.items(), strict=True):
    X_train = sensor.fit_transform(y_train)
    solver = MixtureRecovery(sensor.components_, random_state=0).fit(X_train, y_train)
    estimates = solver.predict(sensor.transform(y_test))
    SensorDisplay.from_estimator(sensor, grid_shape=(8, 8), ax=ax)
    ax.set_title(f"{name}: {psnr(y_test, estimates, peak=1):.1f} dB")
plt.show()
