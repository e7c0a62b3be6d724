"""
Selecting the hidden layer sizes of a prior
===========================================

A prior is a parameter of the solver, so ``GridSearchCV`` can select its hidden layer sizes
by the reconstruction SNR on a validation set. A deep belief network with one hidden layer
is an RBM.
"""

import matplotlib.pyplot as plt
from sklearn.model_selection import GridSearchCV, ShuffleSplit

from skcsen import CompressiveSensor, DBNSupportPrior, MapOMPRecovery
from skcsen.datasets import make_blob_sparse
from skcsen.metrics import snr_scorer
from skcsen.plotting import PriorDisplay

y = make_blob_sparse(1500, (10, 10), n_nonzero_coefs=14, random_state=0)
sensor = CompressiveSensor(measurement_rate=0.3, snr=40, random_state=0).fit(y)

candidate_sizes = [(2,), (8,), (64,), (8, 8), (64, 32)]
search = GridSearchCV(
    MapOMPRecovery(sensor.components_, prior=DBNSupportPrior(max_iter=30, random_state=0)),
    param_grid={"prior__hidden_layer_sizes": candidate_sizes},
    scoring=snr_scorer,
    cv=ShuffleSplit(n_splits=1, test_size=200, random_state=0),
).fit(sensor.transform(y), y)

_, (score_ax, filter_ax) = plt.subplots(
    1, 2, figsize=(9, 3), width_ratios=[2, 3], layout="constrained"
)
labels = [" + ".join(map(str, layer_sizes)) for layer_sizes in candidate_sizes]
score_ax.bar(labels, search.cv_results_["mean_test_score"])
score_ax.set(xlabel="hidden units", ylabel="validation SNR (dB)")
best_prior = search.best_estimator_.prior_
PriorDisplay.from_estimator(
    best_prior, "filters", n_rows=32, grid_shape=(10, 10), ax=filter_ax
)
filter_ax.set(title="filters of the best prior")
plt.show()
