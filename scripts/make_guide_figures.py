"""Write the figures of the quick start and of the estimator guides to doc/images."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

import skcsen
from skcsen.datasets import make_block_sparse
from skcsen.plotting import ReconstructionDisplay, SupportDisplay

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "doc/images"
N_TRAIN = 1000


def save_figure(figure, file_name):
    figure.savefig(OUTPUT_DIRECTORY / file_name, dpi=90)
    plt.close(figure)


def make_problem():
    """Return the quick start's matrix, measurements and signals."""
    signals = make_block_sparse(N_TRAIN + 100, 64, random_state=0)
    sensor = skcsen.CompressiveSensor(measurement_rate=0.35, snr=30, random_state=0)
    measurements = sensor.fit_transform(signals)
    return sensor.components_, measurements, signals


def fit_pipeline(X_train, y_train):
    pipeline = skcsen.Pipeline(
        [
            skcsen.ProxyTransformer(random_state=0),
            skcsen.CSENSupportEstimator(random_state=0),
        ]
    )
    search = GridSearchCV(pipeline, {"csensupportestimator__max_iter": [2, 10]}, cv=2)
    return search.fit(X_train, y_train).best_estimator_


def plot_quickstart(pipeline, solver, X_test, y_test):
    display = SupportDisplay.from_estimator(pipeline, X_test[:20], y_test[:20])
    save_figure(display.figure_, "quickstart_supports.png")
    display = ReconstructionDisplay.from_estimator(solver, X_test[:3], y_test[:3])
    save_figure(display.figure_, "quickstart_signals.png")


def plot_pipeline_stages(pipeline, measurements, signal):
    """Plot one signal, its proxy and its support probabilities."""
    figure, axes = plt.subplots(3, figsize=(7, 4.2), sharex=True, layout="constrained")
    indices = np.arange(len(signal))
    stages = {
        "True signal": signal,
        "Proxy": pipeline[0].transform(measurements[None])[0],
        "Probability": pipeline.predict_proba(measurements[None])[0],
    }
    for axis, (label, values) in zip(axes, stages.items(), strict=True):
        for index in np.flatnonzero(signal):
            axis.axvspan(index - 0.5, index + 0.5, color="0.9", linewidth=0)
        axis.bar(indices, values)
        axis.set_ylabel(label)
    axes[-1].axhline(
        pipeline[-1].threshold_, color="C1", linestyle="--", label="threshold_"
    )
    axes[-1].legend()
    axes[-1].set_xlabel("Coefficient index")
    save_figure(figure, "support_stages.png")


def plot_posterior(A, X_train, y_train, signal):
    """Plot VAMP's posterior mean and nominal 90% interval for one signal at 15 dB SNR."""
    rng = np.random.default_rng(0)
    noise_std = np.std(X_train) * 10 ** (-15 / 20)
    prior = skcsen.RBMSupportPrior(random_state=0)
    solver = skcsen.VAMPRecovery(A, prior=prior, random_state=0)
    solver.fit(y_train @ A.T + rng.normal(0, noise_std, X_train.shape), y_train)
    measurements = A @ signal + rng.normal(0, noise_std, len(A))
    means, stds = solver.predict(measurements[None], return_std=True)

    figure, axis = plt.subplots(figsize=(7, 2.8), layout="constrained")
    indices = np.arange(len(signal))
    axis.errorbar(
        indices, means[0], yerr=1.645 * stds[0], fmt=".", label="Estimate and 90% interval"
    )
    axis.plot(indices, signal, "x", color="C1", markersize=4, label="True signal")
    axis.set(xlabel="Coefficient index", ylabel="Amplitude")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    save_figure(figure, "vamp_posterior.png")


def plot_prior_samples(y_train):
    """Plot training supports and samples from two support priors fitted to them."""
    independent = skcsen.IndependentSupportPrior(random_state=0).fit(y_train)
    rbm = skcsen.RBMSupportPrior(random_state=0).fit(y_train)
    masks_by_title = {
        "Training supports": y_train[:30] != 0,
        "IndependentSupportPrior": independent.sample(30),
        "RBMSupportPrior": rbm.sample(30),
    }
    figure, axes = plt.subplots(1, 3, figsize=(8, 2.1), sharey=True, layout="constrained")
    for axis, (title, masks) in zip(axes, masks_by_title.items(), strict=True):
        axis.imshow(masks, cmap="gray_r", interpolation="nearest")
        axis.set(title=title, xlabel="Atom index")
    axes[0].set_ylabel("Sample")
    save_figure(figure, "prior_samples.png")


def plot_classifier_atoms(n_queries=3, n_atoms=6):
    """Plot query digits and the training samples with the largest support map values."""
    X, labels = load_digits(return_X_y=True)
    classifier = skcsen.CSENClassifier(random_state=0).fit(X[:300], labels[:300])
    queries = X[300 : 300 + n_queries]
    atom_ranking = np.argsort(-classifier.transform(queries), axis=1)[:, :n_atoms]
    training_indices = classifier.atom_indices_[atom_ranking]

    figure, axes = plt.subplots(
        n_queries, n_atoms + 1, figsize=(6, 3), layout="constrained"
    )
    for row_axes, query, indices in zip(axes, queries, training_indices, strict=True):
        row_axes[0].imshow(query.reshape(8, 8), cmap="Blues")
        for axis, index in zip(row_axes[1:], indices, strict=True):
            axis.imshow(X[index].reshape(8, 8), cmap="gray_r")
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[])
    axes[0, 0].set_title("Query")
    for rank in range(1, n_atoms + 1):
        axes[0, rank].set_title(f"Atom {rank}")
    save_figure(figure, "classifier_atoms.png")


def main():
    A, X, y = make_problem()
    X_train, X_test = np.split(X, [N_TRAIN])
    y_train, y_test = np.split(y, [N_TRAIN])
    pipeline = fit_pipeline(X_train, y_train)
    solver = skcsen.MapOMPRecovery(A, prior=skcsen.RBMSupportPrior(random_state=0))
    solver.fit(X_train, y_train)

    plot_quickstart(pipeline, solver, X_test, y_test)
    plot_pipeline_stages(pipeline, measurements=X_test[7], signal=y_test[7])
    plot_posterior(A, X_train, y_train, signal=y_test[0])
    plot_prior_samples(y_train)
    plot_classifier_atoms()


if __name__ == "__main__":
    main()
