"""
Block-based recovery of a photograph
====================================

Each 8x8 block is reduced to 16 measurements. OMP assumes sparsity in the DCT basis, and the
Gaussian mixture is learned from patches of another photograph. Both photographs are
scikit-learn's sample images, by danielbuechele and vultilion (CC BY 2.0).
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

import skcsen

train_image = load_sample_image("china.jpg").mean(axis=2)
test_image = load_sample_image("flower.jpg").mean(axis=2)[90:341, 180:449]
patches = extract_patches_2d(train_image, (8, 8), max_patches=4000, random_state=0)

sensor = skcsen.CompressiveSensor(n_measurements=16, random_state=0).fit(patches)
A = sensor.components_
X = skcsen.sense_image(sensor, test_image)
omp = skcsen.OMPRecovery(A, skcsen.dct_dictionary((8, 8)), n_nonzero_coefs=2).fit(X)
mixture = skcsen.MixtureRecovery(A, random_state=0).fit(sensor.transform(patches), patches)

_, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
axes[0].imshow(test_image, cmap="gray", vmin=0, vmax=255)
axes[0].set(title="original", xticks=[], yticks=[])
for ax, (name, solver) in zip(axes[1:], [("OMP", omp), ("mixture", mixture)], strict=True):
    estimate = skcsen.recover_image(solver, X, test_image.shape)
    psnr_db = skcsen.metrics.psnr(test_image.ravel(), estimate.ravel(), peak=255)
    ax.imshow(estimate, cmap="gray", vmin=0, vmax=255)
    ax.set(title=f"{name}: {psnr_db:.1f} dB", xticks=[], yticks=[])
plt.show()
