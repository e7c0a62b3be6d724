"""Training and prediction speed, compared with the same network in stock Keras layers.

Training time is the difference between a long and a short call of ``fit``, which cancels
compilation and set-up. Prediction time is that of the whole pipeline, with a proxy learned
on 50,000 digits at rate 0.25; the Keras baseline runs the network only.
"""

import argparse

import numpy as np
from common import (
    load_mnist_split,
    make_gaussian_matrix,
    measure_min_seconds,
    measure_seconds,
    print_header,
    print_row,
)

from skcsen import CSENSupportEstimator, Pipeline, ProxyTransformer
from skcsen._networks.architectures import build_model
from skcsen._networks.backend import keras
from skcsen._networks.network import NetworkState

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--architectures", nargs="+", default=["compact", "csen2"])
parser.add_argument("--rows", type=int, default=4096, help="rows in a timed epoch")
args = parser.parse_args()

train, _, test = load_mnist_split()
A = make_gaussian_matrix(0.25, 784)
proxy = ProxyTransformer(method="learned", random_state=0).fit(train @ A.T, train)
X_test = test[:4096] @ A.T
test_proxies = proxy.transform(X_test)
train_masks = (train[: args.rows] > 0).astype("float32")
train_proxies = proxy.transform(train[: args.rows] @ A.T)


def compare_with_keras(architecture):
    baseline = build_model(
        NetworkState(architecture, (28, 28)), np.random.default_rng(0), stock=True
    )
    baseline.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    csen = CSENSupportEstimator(
        architecture=architecture,
        grid_shape=(28, 28),
        validation_fraction=0,
        random_state=0,
    )

    def fit_csen(n_epochs):
        csen.set_params(max_iter=n_epochs).fit(train_proxies, train_masks)

    def fit_baseline(n_epochs):
        baseline.fit(train_proxies, train_masks, batch_size=32, epochs=n_epochs, verbose=0)

    def print_comparison(metric_name, csen_value, baseline_value):
        ratio = csen_value / baseline_value
        print_row(architecture, metric_name, csen_value, baseline_value, f"{ratio:.2f}")

    first_fit_seconds = measure_seconds(fit_csen, 1)
    csen_short, csen_long, baseline_short, baseline_long = measure_min_seconds(
        lambda: fit_csen(1),
        lambda: fit_csen(5),
        lambda: fit_baseline(1),
        lambda: fit_baseline(3),
        repeats=4,
    )
    csen_throughput = 4 * args.rows / (csen_long - csen_short)
    baseline_throughput = 2 * args.rows / (baseline_long - baseline_short)
    print_row(
        architecture,
        "training, rows/s",
        round(csen_throughput),
        round(baseline_throughput),
        f"{csen_throughput / baseline_throughput:.2f}",
    )

    pipeline = Pipeline([proxy, csen])
    csen_seconds, *baseline_seconds = measure_min_seconds(
        lambda: pipeline.predict(X_test),
        lambda: baseline.predict(test_proxies, batch_size=32, verbose=0),
        lambda: baseline.predict(test_proxies, batch_size=256, verbose=0),
    )
    print_comparison("4,096 rows, s", csen_seconds, min(baseline_seconds))

    # The factor 10 converts seconds per 100 rows to milliseconds per row.
    csen_latency, baseline_latency = 10 * measure_min_seconds(
        lambda: [pipeline.predict(x[None]) for x in X_test[:100]],
        lambda: [baseline.predict_on_batch(x[None]) for x in test_proxies[:100]],
    )
    print_comparison("one row, ms", csen_latency, baseline_latency)
    print_row(architecture, "compiling, s", f"{first_fit_seconds - csen_short:.1f}", "", "")


print(f"Keras {keras.__version__} on {keras.backend.backend()}")
print_header("network", "measure", "skcsen", "stock Keras", "ratio")
for architecture in args.architectures:
    compare_with_keras(architecture)
