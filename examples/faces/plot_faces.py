"""
Face recognition with a support map
===================================

The classifier is trained on 24 images of each of 38 people, and identifies test images
under other lighting. Its support map shows the weight of each training image in the
representation of a query. The data is Extended Yale B, by Georghiades, Belhumeur and
Kriegman.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.model_selection import train_test_split

from skcsen import CRCClassifier, CSENClassifier
from skcsen.datasets import fetch_yaleb

faces = fetch_yaleb()
X_train, X_test, y_train, y_test = train_test_split(
    faces.images, faces.target, train_size=24 * 38, stratify=faces.target, random_state=0
)
csen = CSENClassifier(random_state=0).fit(X_train, y_train)
print(f"CSEN accuracy: {csen.score(X_test, y_test):.3f}")
crc = CRCClassifier().fit(X_train, y_train)
print(f"CRC accuracy: {crc.score(X_test, y_test):.3f}")

query = X_test[:1]
support_map = np.zeros(csen.grid_shape_)
support_map.flat[csen.cells_] = csen.transform(query)[0]
_, (map_ax, probability_ax) = plt.subplots(2, figsize=(8, 3.2), layout="constrained")
map_ax.imshow(support_map, cmap="RdBu_r", vmin=-support_map.max(), vmax=support_map.max())
map_ax.set(title="support map of the query: one block per person", xticks=[], yticks=[])
probability_ax.bar(csen.classes_, csen.predict_proba(query)[0])
probability_ax.set(xlabel=f"person (the true label is {y_test[0]})", ylabel="probability")
plt.show()
