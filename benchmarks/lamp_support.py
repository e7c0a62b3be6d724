"""LAMP as a support estimator on MNIST, compared with the CSEN paper's Tables I and II."""

import argparse

import numpy as np
from common import (
    add_noise_at_snr,
    load_mnist_split,
    make_gaussian_matrix,
    print_header,
    print_row,
)

from skcsen import LAMPRecovery
from skcsen.metrics import support_f1_score

# (F1 without noise, F1 at 10 dB), keyed by layer count and measurement rate.
PUBLISHED_F1 = {
    2: {0.05: (0.82, 0.79), 0.10: (0.89, 0.85), 0.25: (0.92, 0.87)},
    3: {0.05: (0.82, 0.77), 0.10: (0.89, 0.84), 0.25: (0.93, 0.87)},
    4: {0.05: (0.83, 0.77), 0.10: (0.90, 0.85), 0.25: (0.93, 0.86)},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, nargs="+", default=list(PUBLISHED_F1))
parser.add_argument("--rates", type=float, nargs="+", default=[0.05, 0.10, 0.25])
args = parser.parse_args()

train, validation, test = load_mnist_split()
signals = np.vstack([train, validation])
print_header("layers", "rate", "F1", "paper's", "F1 at 10 dB", "paper's")
for n_layers in args.layers:
    for rate in args.rates:
        A = make_gaussian_matrix(rate, 784)
        lamp = LAMPRecovery(A, n_layers=n_layers, validation_fraction=1 / 6, random_state=0)
        lamp.fit(signals @ A.T, signals)
        X_test = test @ A.T
        clean_f1 = support_f1_score(test, lamp.predict_support(X_test))
        noisy_f1 = support_f1_score(
            test, lamp.predict_support(add_noise_at_snr(X_test, 10))
        )
        published_clean, published_noisy = PUBLISHED_F1[n_layers][rate]
        print_row(
            n_layers,
            str(rate),
            clean_f1,
            f"{published_clean:.2f}",
            noisy_f1,
            f"{published_noisy:.2f}",
        )
