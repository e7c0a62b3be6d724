"""
Inpainting, deblurring, and a PyLops operator
=============================================

The same solver is applied to three operators: random sampling of 25% of the colour values,
motion blur with noise, and a PyLops operator that keeps every third row of pixels. The
photograph is NASA's, of Eileen Collins, and in the public domain.
"""

import matplotlib.pyplot as plt
import numpy as np
import pylops
from skimage.data import astronaut
from skimage.transform import resize

import skcsen

rng = np.random.default_rng(0)
colour_image = resize(astronaut()[:256, 96:352], (128, 128))
grey_image = colour_image.mean(axis=2)
pixel_sampling = skcsen.SamplingOperator(rng.random(colour_image.shape) < 0.25)
motion_blur = skcsen.ConvolutionOperator(np.eye(9) / 9, grey_image.shape)
row_sampling = pylops.Restriction(grey_image.shape, np.arange(0, 128, 3), axis=0)
problems = [
    (pixel_sampling, colour_image, 0),
    (motion_blur, grey_image, 0.01),
    (row_sampling, grey_image, 0),
]

_, axes = plt.subplots(2, 3, figsize=(9, 6.3), layout="constrained")
for column_axes, (A, image, noise_std) in zip(axes.T, problems, strict=True):
    X = A.matvec(image.ravel())[None] + rng.normal(0, noise_std, A.shape[0])
    estimates = skcsen.PlugAndPlayRecovery(A).fit(X).predict(X)
    psnr_db = skcsen.metrics.psnr([image], estimates, peak=1)
    degraded_image = X if A is motion_blur else A.rmatvec(X[0])
    panels = {"measured": degraded_image, f"{psnr_db:.1f} dB": estimates}
    for ax, (title, pixels) in zip(column_axes, panels.items(), strict=True):
        ax.imshow(pixels.reshape(image.shape).clip(0, 1), cmap="gray", vmin=0, vmax=1)
        ax.set(title=title, xticks=[], yticks=[])
plt.show()
