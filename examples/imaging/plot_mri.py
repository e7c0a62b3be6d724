"""
MRI from 20% of k-space
=======================

Four coils measure a Shepp-Logan phantom with a linear phase, under a radial sampling mask
and in complex Gaussian noise. The solver uses its default parameters and no training data.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import shepp_logan_phantom
from skimage.transform import resize

import skcsen

row_coordinates, column_coordinates = np.indices((128, 128)) / 128


def make_coil_map(coil_row, coil_column):
    """Return the complex sensitivity, shape (128, 128), of a coil at an image corner."""
    squared_distances = (row_coordinates - coil_row) ** 2
    squared_distances += (column_coordinates - coil_column) ** 2
    phases = 2 * (coil_row * column_coordinates - coil_column * row_coordinates)
    return np.exp(-2 * squared_distances + 1j * phases)


phantom = resize(shepp_logan_phantom(), (128, 128))
coil_maps = [make_coil_map(row, column) for row, column in np.ndindex(2, 2)]
A = skcsen.FourierOperator(skcsen.radial_mask((128, 128), rate=0.2), coil_maps=coil_maps)
X = A.apply([phantom * np.exp(2j * row_coordinates)])
X += np.random.default_rng(0).normal(0, 0.003, (*X.shape, 2)) @ [1, 1j]

images = {
    "original": phantom,
    "regularised least squares": A.ridge(X, 0.01),
    "plug-and-play": skcsen.PlugAndPlayRecovery(A).fit(X).predict(X),
}
_, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for ax, (title, image) in zip(axes, images.items(), strict=True):
    ax.imshow(np.abs(image).reshape(128, 128), cmap="gray", vmin=0, vmax=0.6)
    ax.set(title=title, xticks=[], yticks=[])
plt.show()
