"""
A single-pixel camera
=====================

A micromirror array applies binary Hadamard patterns to the scene, and a photodiode counts
the photons under each pattern. An image of 128x128 pixels is recovered from 3,000 counts
with Poisson noise. The photograph is scikit-image's, by Lav Varshney (CC0).
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import camera
from skimage.transform import resize

import skcsen

scene = 2000 * resize(camera(), (128, 128))  # expected photons per pixel and pattern
pattern_indices = skcsen.hadamard_order((128, 128), order="variable", random_state=0)[:3000]
A = skcsen.HadamardOperator((128, 128), rows=pattern_indices, binary=True)
photon_counts = np.random.default_rng(0).poisson(A.apply([scene]))

solver = skcsen.PlugAndPlayRecovery(A, noise_variance="poisson").fit(photon_counts)
images = {
    "scene": scene,
    "least squares": A.ridge(photon_counts.astype(float), 0.0),
    "plug-and-play": solver.predict(photon_counts),
}
_, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for ax, (title, image) in zip(axes, images.items(), strict=True):
    ax.imshow(image.reshape(128, 128), cmap="gray", vmin=0, vmax=2000)
    ax.set(title=title, xticks=[], yticks=[])
plt.show()
