"""The CSEN paper's configuration on MNIST, compared with its Tables I and II.

It uses a linear proxy scaled to unit norm, squared error, and Adam with learning rate 1e-3
and batch size 32. It trains on 50,000 digits and selects the epoch and the threshold on
10,000 validation digits. The paper trains for 100 epochs, which ``--full`` runs.
"""

import argparse

import numpy as np
from common import (
    add_noise_at_snr,
    load_mnist_split,
    make_gaussian_matrix,
    print_header,
    print_row,
)
from sklearn.preprocessing import Normalizer

from skcsen import CSENSupportEstimator, Pipeline, ProxyTransformer, metrics

# (F1 without noise, F1 at 10 dB), keyed by architecture and measurement rate.
PUBLISHED_F1 = {
    "csen1": {0.05: (0.80, 0.77), 0.10: (0.85, 0.82), 0.25: (0.91, 0.89)},
    "csen2": {0.05: (0.84, 0.80), 0.10: (0.89, 0.86), 0.25: (0.94, 0.92)},
    "reconnet": {0.05: (0.79, 0.78), 0.10: (0.85, 0.83), 0.25: (0.90, 0.89)},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--architectures", nargs="+", default=list(PUBLISHED_F1))
parser.add_argument("--rates", type=float, nargs="+", default=[0.05, 0.10, 0.25])
parser.add_argument("--proxy", choices=["lmmse", "correlation"], default="lmmse")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--size", type=int, default=50_000, help="training digits")
parser.add_argument("--full", action="store_true", help="run the paper's 100 epochs")
args = parser.parse_args()
n_epochs = 100 if args.full else args.epochs

train, validation, test = load_mnist_split()
signals = np.vstack([train[: args.size], validation[: args.size // 5]])

print(f"{n_epochs} epochs on {args.size} digits, with the {args.proxy} proxy")
print_header("network", "rate", "noise", "F1", "paper's F1", "precision", "recall", "error")
for architecture in args.architectures:
    for rate in args.rates:
        A = make_gaussian_matrix(rate, 784)
        csen = CSENSupportEstimator(
            architecture=architecture,
            loss="squared_error",
            max_iter=n_epochs,
            batch_size=32,
            learning_rate=1e-3,
            learning_rate_schedule="constant",
            validation_fraction=1 / 6,
            n_iter_no_change=None,
            random_state=0,
        )
        pipeline = Pipeline([ProxyTransformer(A, method=args.proxy), Normalizer(), csen])
        pipeline.fit(signals @ A.T, signals)
        X_clean = test @ A.T
        cases = zip(
            ["none", "10 dB"], [X_clean, add_noise_at_snr(X_clean, 10)], strict=True
        )
        for index, (noise_label, X) in enumerate(cases):
            masks = pipeline.predict(X)
            published = PUBLISHED_F1[architecture].get(rate)
            print_row(
                architecture,
                f"{rate:.2f}",
                noise_label,
                metrics.support_f1_score(test, masks),
                f"{published[index]:.2f}" if published else "",
                metrics.support_precision_score(test, masks),
                metrics.support_recall_score(test, masks),
                metrics.support_classification_error(test, masks),
            )
