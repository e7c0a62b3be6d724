"""Support estimation on MNIST with default parameters: accuracy, calibration and cost.

The pipeline is fitted on clean Gaussian measurements of the training digits. The baseline
is its proxy, with the threshold that maximises F1 on the 10,000 validation digits.
"""

import argparse
import resource

import numpy as np
from common import (
    add_noise_at_snr,
    load_mnist_split,
    make_gaussian_matrix,
    measure_seconds,
    print_header,
    print_row,
)

from skcsen import CSENSupportEstimator, Pipeline, ProxyTransformer
from skcsen.metrics import support_calibration_error, support_f1_score

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rates", type=float, nargs="+", default=[0.05, 0.10, 0.25])
parser.add_argument("--sizes", type=int, nargs="+", default=[500, 50_000])
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

train, validation, test = load_mnist_split()


def compute_proxy_f1(proxy, A):
    magnitudes = np.abs(proxy.transform(validation @ A.T))
    threshold = max(
        np.linspace(0.05, 0.4, 36),
        key=lambda t: support_f1_score(validation, magnitudes > t),
    )
    return support_f1_score(test, np.abs(proxy.transform(test @ A.T)) > threshold)


print_header(
    "training images", "rate", "F1", "F1 at 10 dB", "proxy's F1", "ECE", "fit, s", "peak GB"
)
for n_train in args.sizes:
    for rate in args.rates:
        A = make_gaussian_matrix(rate, 784, args.seed)
        proxy = ProxyTransformer(random_state=args.seed)
        pipeline = Pipeline([proxy, CSENSupportEstimator(random_state=args.seed)])
        seconds = measure_seconds(pipeline.fit, train[:n_train] @ A.T, train[:n_train])
        X = test @ A.T
        print_row(
            n_train,
            f"{rate:.2f}",
            pipeline.score(X, test),
            pipeline.score(add_noise_at_snr(X, 10), test),
            compute_proxy_f1(pipeline[0], A),
            f"{support_calibration_error(test, pipeline.predict_proba(X)):.4f}",
            round(seconds),
            # Peak resident size of the process, including the dataset; KiB on Linux.
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f}",
        )
