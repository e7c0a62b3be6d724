"""Supervised training: unrolled networks for a fixed operator, and learned sensors.

Each fit on images or digits uses all cores for about twenty minutes. Set11 and the brain
slices are read as in ``imaging.py``.
"""

import argparse
from functools import partial

import numpy as np
from common import (
    load_ecg_windows,
    load_mnist_split,
    measure_seconds,
    print_header,
    print_row,
)
from sklearn.model_selection import GroupShuffleSplit

from skcsen import (
    BlockOperator,
    CompressiveSensor,
    FourierOperator,
    ImagePrior,
    LearnedSensor,
    MixtureRecovery,
    PlugAndPlayRecovery,
    VAMPRecovery,
)
from skcsen.datasets import fetch_bsd, fetch_yaleb, get_data_home
from skcsen.metrics import psnr, reconstruction_snr


def load_archive(name):
    return np.load(get_data_home() / f"{name}.npz")


def select_rates(*default_rates):
    """Return the ``default_rates`` that ``--rates`` lists, or all if it is not set."""
    return [rate for rate in default_rates if rate in (args.rates or default_rates)]


def compute_psnr(y, y_pred):
    return psnr(y, y_pred.reshape(y.shape).clip(0, 1), peak=1)


def pad_to_blocks(images):
    """Zero-pad the height and width of ``images`` to multiples of 33."""
    return np.pad(images, [(0, 0), *((0, -length % 33) for length in images.shape[1:])])


def compute_set11_psnr(reconstruct):
    """Return the mean PSNR of ``reconstruct``, which measures and recovers an image."""
    scores = []
    for image in load_archive("set11").values():
        y = image[None] / np.float32(255)
        padded = pad_to_blocks(y)
        estimate = reconstruct(padded).reshape(padded.shape)
        scores.append(compute_psnr(y, estimate[*map(slice, y.shape)]))
    return np.mean(scores)


def measure_speedup(trained, untrained, X):
    """Return the prediction time of ``untrained`` over ``trained``, after compilation."""
    for solver in trained, untrained:
        solver.predict(X[:1])
    return measure_seconds(untrained.predict, X) / measure_seconds(trained.predict, X)


def reconstruct_with_matrix(solver, block_matrix, images):
    operator = BlockOperator(block_matrix, images.shape[1:], 33)
    return solver.predict(operator.apply(images), sensing_matrix=operator)


def reconstruct_with_sensor(sensor, images):
    return sensor.inverse_transform(sensor.transform(images), images.shape[1:])


def benchmark_fixed_matrix():
    print_header("Set11, given matrix", "steps", "fit, s", "PSNR", "times as fast")
    y = fetch_bsd().train_images[:, :165, :165] / np.float32(255)
    for rate in select_rates(10, 25):
        block_matrix = load_archive("block_matrices")[f"phi_{rate}"]
        A = BlockOperator(block_matrix, y.shape[1:], 33)
        X = A.apply(y)
        solver = PlugAndPlayRecovery(A, n_training_steps=args.steps, random_state=0)
        seconds = measure_seconds(solver.fit, X, y)
        speedup = measure_speedup(solver, PlugAndPlayRecovery(A).fit(X), X[:4])
        score = compute_set11_psnr(partial(reconstruct_with_matrix, solver, block_matrix))
        print_row(f"{rate}%", solver.history_["step"][-1], seconds, score, speedup)


def benchmark_learned_matrix():
    print_header("Set11, learned matrix", "steps", "fit, s", "PSNR")
    for rate in select_rates(10, 25):
        sensor = LearnedSensor(
            rate / 100, block_shape=33, max_iter=args.steps, random_state=0
        )
        seconds = measure_seconds(sensor.fit, fetch_bsd().train_images / np.float32(255))
        score = compute_set11_psnr(partial(reconstruct_with_sensor, sensor))
        print_row(f"{rate}%", sensor.history_["step"][-1], seconds, score)


def benchmark_brain_mri():
    print_header("brain", "steps", "fit, s", "layers kept", "PSNR", "times as fast")
    archive = load_archive("brain")
    y_train = archive["x_train"] / np.float32(255)
    y_test = archive["x_test"] / np.float32(255)
    for rate in select_rates(10, 20, 30):
        A = FourierOperator(archive[f"mask_{rate}"])
        solver = PlugAndPlayRecovery(A, n_training_steps=args.steps, random_state=0)
        seconds = measure_seconds(solver.fit, A.apply(y_train), y_train)
        X_test = A.apply(y_test)
        untrained = PlugAndPlayRecovery(A, real=True).fit(X_test)
        speedup = measure_speedup(solver, untrained, X_test[:4])
        n_steps = solver.history_["step"][-1]
        score = compute_psnr(y_test, solver.predict(X_test))
        print_row(f"{rate}%", n_steps, seconds, solver.is_unrolled_, score, speedup)


def benchmark_image_prior():
    print_header("denoising BSD at 25/255", "steps", "fit, s", "PSNR")
    bsd = fetch_bsd()
    y = bsd.test_images[:20] / 255
    noise_std = 25 / 255
    noisy = y + np.random.default_rng(0).normal(0, noise_std, y.shape)
    pretrained_score = compute_psnr(y, ImagePrior().denoise(noisy, noise_std**2)[0])
    print_row("shipped", "", "", pretrained_score)
    prior = ImagePrior(max_iter=args.steps, random_state=0)
    seconds = measure_seconds(prior.fit, bsd.train_images)
    score = compute_psnr(y, prior.denoise(noisy, noise_std**2)[0])
    print_row("adapted", prior.history_["step"][-1], seconds, score)


def benchmark_digits():
    print_header("digits from 19 measurements", "steps", "fit, s", "PSNR")
    train, _, test = load_mnist_split()
    sensor = LearnedSensor(n_measurements=19, max_iter=args.steps, random_state=0)
    seconds = measure_seconds(sensor.fit, train)
    score = psnr(test, sensor.inverse_transform(sensor.transform(test)), peak=1)
    print_row("learned", sensor.history_["step"][-1], seconds, score)


def benchmark_ecg():
    print_header("ECG from 32 signed sums", "fit, s", "SNR by VAMP", "by its own decoder")
    train, test = load_ecg_windows()

    def compute_vamp_snr(A):
        solver = VAMPRecovery(A, random_state=0).fit(train @ A.T, train)
        return reconstruction_snr(test, solver.predict(test @ A.T))

    random_snrs = []
    for seed in range(3):
        sensor = CompressiveSensor("bernoulli", n_measurements=32, random_state=seed)
        random_snrs.append(compute_vamp_snr(sensor.fit(train).components_))
    print_row("random", "", np.mean(random_snrs), "")
    sensor = LearnedSensor(0.125, entries="signs", max_iter=args.steps, random_state=0)
    seconds = measure_seconds(sensor.fit, train)
    decoder_snr = reconstruction_snr(test, sensor.inverse_transform(sensor.transform(test)))
    print_row("learned", seconds, compute_vamp_snr(sensor.components_), decoder_snr)


def benchmark_pixel_selection():
    from pysensors import SSPOR

    print_header("new faces from 51 pixels", "chosen", "random", "PySensors")
    faces = fetch_yaleb()
    images = faces.data / 255
    splitter = GroupShuffleSplit(3, test_size=8, random_state=0)
    splits = splitter.split(images, groups=faces.target)
    scores = []
    for seed, (train_indices, test_indices) in enumerate(splits):
        y_train = images[train_indices]
        y_test = images[test_indices]
        subjects = faces.target[train_indices]
        sensor = CompressiveSensor("pixels", n_measurements=51, random_state=0).fit(y_train)
        random_indices = np.random.default_rng(seed).permutation(1024)[:51]
        estimates = []
        for pixel_indices in sensor.indices_, random_indices:
            solver = MixtureRecovery(np.eye(1024)[pixel_indices], random_state=0)
            solver.fit(y_train[:, pixel_indices], y_train, sample_groups=subjects)
            estimates.append(solver.predict(y_test[:, pixel_indices]))
        baseline = SSPOR(n_sensors=51).fit(y_train, seed=seed)
        estimates.append(baseline.predict(y_test[:, baseline.selected_sensors]))
        scores.append([compute_psnr(y_test, estimate) for estimate in estimates])
    print_row("PSNR", *np.mean(scores, axis=0))


BENCHMARKS = {
    "given": benchmark_fixed_matrix,
    "learned": benchmark_learned_matrix,
    "brain": benchmark_brain_mri,
    "prior": benchmark_image_prior,
    "digits": benchmark_digits,
    "ecg": benchmark_ecg,
    "faces": benchmark_pixel_selection,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", default=list(BENCHMARKS), choices=BENCHMARKS)
parser.add_argument("--rates", nargs="+", type=int, help="in per cent; all by default")
parser.add_argument("--steps", type=int, help="training steps; overrides the estimator's")
args = parser.parse_args()
for part in args.parts:
    BENCHMARKS[part]()
