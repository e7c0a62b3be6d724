"""Classification of Yale B faces and of two other datasets, with default parameters.

``--speed`` times one split and plots accuracy against time, as in the CSEN paper's
Figure 8.
"""

import argparse
from functools import partial

import numpy as np
from common import measure_min_seconds, print_header, print_row, save_figure
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, normalize
from sklearn.svm import SVC

from skcsen import CRCClassifier, CSENClassifier, Pipeline, ProxyTransformer, SRCClassifier
from skcsen.datasets import fetch_yaleb

PAPER_PARAMS = {
    "kernel": "linear",
    "n_atoms_per_class": 32,
    "leave_one_out": False,
    "architecture": "csen1",
    "batch_size": 5,
    "max_iter": 30,
    "learning_rate": 1e-3,
    "learning_rate_schedule": "constant",
    "validation_fraction": 0,
}
METHODS = ["CSEN", "pipeline", "SRC", "CRC", "SVM"]
N_SUBJECTS = 38

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--methods", nargs="+", default=METHODS, choices=[*METHODS, "paper"])
parser.add_argument("--splits", type=int, default=5)
parser.add_argument("--speed", action="store_true")
parser.add_argument(
    "--others", action="store_true", help="use the digits and a 200-class synthetic dataset"
)
args = parser.parse_args()


def fit_classifier(name, X_train, y_train):
    whitener = FunctionTransformer(lambda rows: rows / np.linalg.norm(X_train, axis=0))
    svm = GridSearchCV(
        SVC(C=100),
        {"gamma": [0.1, 0.3, 1, 3]},
        cv=StratifiedKFold(4, shuffle=True, random_state=0),
    )
    classifiers = {
        "CSEN": CSENClassifier(random_state=0),
        "pipeline": Pipeline([ProxyTransformer(), CSENClassifier(random_state=0)]),
        "paper": CSENClassifier(**PAPER_PARAMS, random_state=0),
        "SRC": SRCClassifier(n_jobs=-1 if args.speed else None),
        "CRC": CRCClassifier(),
        "SVM": make_pipeline(whitener, Normalizer(), svm),
    }
    return classifiers[name].fit(X_train, y_train)


def generate_face_splits():
    """Yield ``m``, training data and test data, projected on ``m`` principal axes.

    Each split has 48 training images per subject.
    """
    faces = fetch_yaleb()
    labels = faces.target
    for seed in range(args.splits):
        rng = np.random.default_rng(seed)
        is_train = np.zeros(len(faces.data), bool)
        for subject in range(N_SUBJECTS):
            is_train[rng.permutation(np.flatnonzero(labels == subject))[:48]] = True
        principal_axes = np.linalg.svd(1.0 * faces.data[is_train], full_matrices=False).Vh
        for m in (10, 51, 256):
            X = faces.data @ principal_axes[:m].T
            yield m, (X[is_train], labels[is_train]), (X[~is_train], labels[~is_train])


def benchmark_accuracy():
    scores = {}
    for m, (X_train, y_train), (X_test, y_test) in generate_face_splits():
        for name in args.methods:
            model = fit_classifier(name, X_train, y_train)
            metrics = {name: model.score(X_test, y_test)}
            if name == "CSEN":
                probabilities = model.predict_proba(X_test)
                metrics["its confidence"] = probabilities.max(axis=1).mean()
                metrics["its log loss"] = log_loss(y_test, probabilities)
            if name in ("CSEN", "paper"):
                class_indicators = np.eye(N_SUBJECTS)[model.atom_classes_]
                class_sums = model.coder_.transform(X_test) @ class_indicators
                proxy_accuracy = np.mean(class_sums.argmax(axis=1) == y_test)
                metrics[f"{name}: proxy's block sums"] = proxy_accuracy
            for metric_name, value in metrics.items():
                scores.setdefault(metric_name, {}).setdefault(m, []).append(value)
    print_header("mean at m", 10, 51, 256)
    for name, scores_by_m in scores.items():
        print_row(name, *(float(np.mean(values)) for values in scores_by_m.values()))


def benchmark_speed():
    import matplotlib.pyplot as plt
    import spams

    def predict_spams_src(atoms, atom_labels, X):
        queries = normalize(X)
        codes = spams.lasso(queries.T, D=atoms.T, lambda1=1e-3, numThreads=2).T.tocsc()
        residual_norms = []
        for label in range(N_SUBJECTS):
            reconstruction = codes[:, atom_labels == label] @ atoms[atom_labels == label]
            residual_norms.append(np.linalg.norm(queries - reconstruction, axis=1))
        return np.argmin(residual_norms, axis=0)

    points = {}
    print_header("m", "method", "accuracy", "rows/s", "times SPAMS's SRC")
    for m, (X_train, y_train), (X_test, y_test) in generate_face_splits():
        atoms = normalize(X_train)
        predictors = {"SRC on SPAMS": partial(predict_spams_src, atoms, y_train, X_test)}
        for name in args.methods:
            model = fit_classifier(name, X_train, y_train)
            predictors[name] = partial(model.predict, X_test)
        times = measure_min_seconds(*predictors.values(), repeats=1)
        for (name, predict), seconds in zip(predictors.items(), times, strict=True):
            accuracy = float(np.mean(predict() == y_test))
            points.setdefault(m, {})[name] = (1000 * seconds / len(X_test), accuracy)
            throughput = len(X_test) / seconds
            print_row(m, name, accuracy, f"{throughput:.0f}", f"{times[0] / seconds:.1f}")
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for ax, (m, points_by_name) in zip(axes, points.items(), strict=True):
        for (name, point), marker in zip(points_by_name.items(), "s*oD^vP", strict=False):
            ax.scatter(*point, marker=marker, s=70, label=name)
        ax.set(xscale="log", xlabel="ms a query", ylabel="accuracy", title=f"m = {m}")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center")
    save_figure(figure, "faces")


def benchmark_other_datasets():
    # Each synthetic class is a 3-dimensional affine subspace. A rank-8 component that is
    # common to all classes models illumination.
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(200), 25)
    centres = rng.normal(size=(200, 64))
    class_bases = rng.normal(size=(200, 3, 64))
    coefficients = rng.normal(0, 0.6, (5000, 3))
    within_class = np.einsum("ij,ijk->ik", coefficients, class_bases[labels])
    illumination = rng.normal(size=(5000, 8)) @ rng.normal(size=(8, 64))
    noise = rng.normal(0, 1.5, within_class.shape)
    X_synthetic = centres[labels] + within_class + illumination + noise
    print_header("data", "CSEN", "SRC", "CRC")
    for dataset, (X, y) in {
        "digits": load_digits(return_X_y=True),
        "200 classes": (X_synthetic, labels),
    }.items():
        X_train, X_test, y_train, y_test = train_test_split(
            X, y, test_size=0.2, stratify=y, random_state=0
        )
        accuracies = [
            fit_classifier(name, X_train, y_train).score(X_test, y_test)
            for name in ("CSEN", "SRC", "CRC")
        ]
        print_row(dataset, *accuracies)


if args.speed:
    args.splits = 1
    benchmark_speed()
elif args.others:
    benchmark_other_datasets()
else:
    benchmark_accuracy()
