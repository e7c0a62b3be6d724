"""
Fine-tuning the image prior
===========================

The training set of the pretrained prior contains no text. Fine-tuning it for 100 steps on
the top of a scanned page improves the reconstruction of the bottom from a third of its
pixels.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import page
from sklearn.frozen import FrozenEstimator

import skcsen
from skcsen.metrics import psnr

train_image = page()[:115] / 255
test_images = page()[None, 115:, :192] / 255
image_shape = test_images.shape[1:]
fine_tuned_prior = skcsen.ImagePrior(max_iter=100, random_state=0).fit([train_image])

A = skcsen.SamplingOperator(np.random.default_rng(0).random(image_shape) < 1 / 3)
X = A.apply(test_images)
_, axes = plt.subplots(1, 3, figsize=(10, 2), layout="constrained")
axes[0].imshow(test_images[0], cmap="gray", vmin=0, vmax=1)
axes[0].set(title="original", xticks=[], yticks=[])
priors = {"pretrained": None, "fine-tuned": FrozenEstimator(fine_tuned_prior)}
for ax, (name, prior) in zip(axes[1:], priors.items(), strict=True):
    solver = skcsen.PlugAndPlayRecovery(A, prior=prior, noise_variance=0).fit(X)
    estimates = solver.predict(X)
    psnr_db = psnr(test_images, estimates, peak=1)
    ax.imshow(estimates.reshape(image_shape), cmap="gray", vmin=0, vmax=1)
    ax.set(title=f"{name}: {psnr_db:.1f} dB", xticks=[], yticks=[])
plt.show()
