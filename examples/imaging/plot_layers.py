"""
Four unrolled layers instead of thirty iterations
=================================================

The same matrix measures each 16x16 block. The solver is trained on 48x48 crops of a brick
texture, and then recovers a 160x160 region that is disjoint from the training crops.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import brick

import skcsen
from skcsen.metrics import psnr

texture = brick() / 255
y_train = texture[:336, :480].reshape(7, 48, 10, 48).swapaxes(1, 2).reshape(-1, 48, 48)
block_matrix = np.random.default_rng(0).normal(size=(26, 256))
A_train = skcsen.BlockOperator(block_matrix, signal_shape=(48, 48), block_shape=16)
trained_solver = skcsen.PlugAndPlayRecovery(
    A_train, n_layers=4, n_training_steps=100, random_state=0
)
trained_solver.fit(A_train.apply(y_train), y_train)

y_test = texture[None, 352:, :160]
A_test = skcsen.BlockOperator(block_matrix, signal_shape=(160, 160), block_shape=16)
X_test = A_test.apply(y_test)
untrained_solver = skcsen.PlugAndPlayRecovery(A_test).fit(X_test)

_, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
axes[0].imshow(y_test[0], cmap="gray", vmin=0.2, vmax=0.8)
axes[0].set(title="original", xticks=[], yticks=[])
for ax, solver in zip(axes[1:], [untrained_solver, trained_solver], strict=True):
    estimates = solver.predict(X_test, sensing_matrix=A_test)
    ax.imshow(estimates.reshape(160, 160), cmap="gray", vmin=0.2, vmax=0.8)
    title = f"{solver.n_iter_} iterations: {psnr(y_test, estimates, peak=1):.1f} dB"
    ax.set(title=title, xticks=[], yticks=[])
plt.show()
