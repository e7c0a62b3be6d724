"""Single-row latency of the exported MNIST support estimator in ONNX Runtime."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from common import (
    load_mnist_split,
    make_gaussian_matrix,
    measure_min_seconds,
    print_header,
    print_row,
)

from skcsen import CSENSupportEstimator, Pipeline, ProxyTransformer, to_onnx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--beside", help="another ONNX model of the same problem, to time too")
args = parser.parse_args()


def load_onnx_predictor(path):
    """Return a function that runs the ONNX model at ``path`` on a batch of rows."""
    session = onnxruntime.InferenceSession(path)
    return lambda rows: session.run(None, {"measurements": rows})[0]


def predict_each_row(predict, X):
    return [predict(x[None]) for x in X]


train, _, test = load_mnist_split()
A = make_gaussian_matrix(0.1, 784)
y_train = train[:10_000]
X_test = test[:200] @ A.T
other_paths = [args.beside] if args.beside else []
time_columns = ["ONNX Runtime (ms)", "skcsen (ms)"]
time_columns += ["the other file (ms)"] * len(other_paths)
print_header("components", "F1", "file (MB)", "largest difference", *time_columns)
for n_components in (1, 8, 64):
    proxy = ProxyTransformer(A, n_components=n_components, random_state=0)
    network = CSENSupportEstimator(max_iter=3, random_state=0)
    pipeline = Pipeline([proxy, network]).fit(y_train @ A.T, y_train)
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory) / "csen.onnx"
        to_onnx(pipeline, path)
        file_size = path.stat().st_size
        predict_onnx = load_onnx_predictor(path)
    max_difference = np.abs(predict_onnx(X_test) - pipeline.predict_proba(X_test)).max()
    predictors = [predict_onnx, pipeline.predict_proba]
    predictors += map(load_onnx_predictor, other_paths)
    times = measure_min_seconds(
        *(partial(predict_each_row, predict, X_test) for predict in predictors), repeats=5
    )
    print_row(
        n_components,
        pipeline.score(X_test, test[:200]),
        f"{file_size / 1e6:.1f}",
        f"{max_difference:.0e}",
        *(f"{1000 * seconds / len(X_test):.2f}" for seconds in times),
    )
