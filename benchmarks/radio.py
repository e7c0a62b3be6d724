"""Activity detection, direction finding, channel estimation and packet loss.

The baselines are implemented here in NumPy. Positional arguments select the parts to run:
activity, groups, directions, channels, packets or speed.
"""

import sys
from functools import partial

import joblib
import numpy as np
from common import (
    PRIOR_CACHE_DIRECTORY,
    load_ecg_windows,
    measure_min_seconds,
    print_header,
    print_row,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from threadpoolctl import threadpool_limits

from skcsen import (
    MixtureRecovery,
    OMPRecovery,
    RBMSupportPrior,
    SBLRecovery,
    VAMPRecovery,
    dft_dictionary,
    spectrum_peaks,
    steering_dictionary,
)
from skcsen.datasets import make_activity_frames, make_array_snapshots, make_channels
from skcsen.metrics import equal_error_rate, prd

SEED = 2024
#: (n_antennas, noise_variance)
ACTIVITY_CASES = [(4, 0.1), (8, 0.1), (8, 5.0), (16, 5.0), (32, 5.0)]
#: (n_snapshots, SNR in dB, whether the sources are coherent)
DIRECTION_CASES = [(1, 10, False), (1, 0, False), (20, 0, False), (20, 0, True)]
ANGLE_GRID = np.arange(-90.0, 91)


def estimate_powers_covariance_ml(X, A, noise_variance, n_sweeps=10):
    """Return source powers by coordinate descent (Haghighatshoar, Jung and Caire, 2018)."""
    m, n = A.shape
    atoms = A.T.copy()
    rng = np.random.default_rng(0)
    all_powers = np.zeros((len(X), n))
    for snapshots, powers in zip(X, all_powers, strict=True):
        covariance = snapshots.T @ snapshots.conj() / len(snapshots)
        precision = np.eye(m, dtype=complex) / noise_variance
        for j in np.concatenate([rng.permutation(n) for _ in range(n_sweeps)]):
            b = precision @ atoms[j]
            s = np.vdot(atoms[j], b).real
            if step := max((np.vdot(b, covariance @ b).real - s) / s**2, -powers[j]):
                powers[j] += step
                # Sherman-Morrison update of the inverse model covariance.
                precision -= np.outer(b * (step / (1 + step * s)), b.conj())
    return all_powers


def estimate_powers_m_sbl(X, A, n_sources, max_iter=50):
    """Return source powers by the M-SBL fixed-point iteration.

    The noise variance is estimated from the residual of the ``n_sources`` largest peaks.
    """
    m, n = A.shape
    adjoint = A.conj().T.copy()
    all_powers = np.empty((len(X), n))
    for snapshots, powers in zip(X, all_powers, strict=True):
        covariance = snapshots.T @ snapshots.conj() / len(snapshots)
        total_power = covariance.trace().real
        powers[:] = total_power / (m * n)
        noise_variance = 0.1 * total_power / m
        for _ in range(max_iter):
            B = np.linalg.inv((A * powers) @ adjoint + noise_variance * np.eye(m)) @ A
            updated = powers * np.einsum("ij,ij->j", B.conj(), covariance @ B).real
            updated /= np.einsum("ji,ij->j", adjoint, B).real
            is_peak = (updated > np.r_[0, updated[:-1]]) & (
                updated >= np.r_[updated[1:], 0]
            )
            Q = np.linalg.qr(A[:, np.argsort(-updated * is_peak)[:n_sources]])[0]
            residual_power = total_power - np.vdot(Q, covariance @ Q).real
            noise_variance = residual_power / (m - n_sources)
            relative_change = np.abs(updated - powers).sum() / powers.sum()
            powers[:] = updated
            if relative_change < 1e-3:
                break
    return all_powers


def compute_music_spectrum(X, A, n_sources, subarray_size=11):
    """Return the MUSIC pseudospectrum, with forward-backward spatial smoothing.

    Smoothing is required for a single snapshot and for coherent sources.
    """
    windows = np.lib.stride_tricks.sliding_window_view(X, subarray_size, axis=2)
    subarrays = windows.reshape(len(X), -1, subarray_size)
    subarrays = np.concatenate([subarrays, subarrays[:, :, ::-1].conj()], axis=1)
    _, eigenvectors = np.linalg.eigh(subarrays.swapaxes(1, 2) @ subarrays.conj())
    noise_subspace = eigenvectors[:, :, :-n_sources]
    projections = noise_subspace.conj().swapaxes(1, 2) @ A[:subarray_size]
    return 1 / (np.abs(projections) ** 2).sum(axis=1)


def make_activity_problem(n_antennas, noise_variance, n_test, n_train=500, **options):
    """Return ``A``, ``(X_train, y_train)`` and ``(X_test, y_test)`` of snapshot sets."""
    X, y, A = make_activity_frames(
        n_test + n_train,
        n_antennas=n_antennas,
        noise_variance=noise_variance,
        random_state=SEED,
        **options,
    )
    return A, (X[n_test:], y[n_test:]), (X[:n_test], y[:n_test])


def benchmark_activity_detection():
    print_header(
        "antennas, noise",
        "frames",
        "covariance ML",
        "SBL, powers",
        "SBL, probabilities",
        "VAMP, untrained",
        "VAMP",
    )
    for n_antennas, noise_variance in ACTIVITY_CASES:
        n_test = 600 if (n_antennas, noise_variance) == (8, 0.1) else 200
        A, training_data, (X, y) = make_activity_problem(n_antennas, noise_variance, n_test)
        sbl = SBLRecovery(A, noise_variance=noise_variance).fit(X)
        vamp = VAMPRecovery(A, noise_variance=noise_variance).fit(X)
        detection_scores = [
            estimate_powers_covariance_ml(X, A, noise_variance),
            sbl.predict_power(X),
            sbl.predict_proba(X),
            vamp.predict_proba(X),
            vamp.fit(*training_data).predict_proba(X),
        ]
        cells = [f"{equal_error_rate(y, scores):.4f}" for scores in detection_scores]
        print_row(f"{n_antennas}, {noise_variance:g}", n_test, *cells)


def benchmark_group_activity():
    print_header(
        "groups of five: antennas, noise", "covariance ML", "VAMP", "VAMP with an RBM"
    )
    rbm = None
    for n_antennas, noise_variance in ACTIVITY_CASES[:3]:
        A, (X_train, y_train), (X, y) = make_activity_problem(
            n_antennas, noise_variance, n_test=200, n_train=4000, group_size=5
        )
        # SEED gives every case the same groups and support masks, so fit the RBM once.
        if rbm is None:
            rbm = FrozenEstimator(RBMSupportPrior(random_state=0).fit(y_train.any(axis=1)))
        detection_scores = [estimate_powers_covariance_ml(X, A, noise_variance)]
        for prior in (None, rbm):
            solver = VAMPRecovery(A, prior=prior, noise_variance=noise_variance)
            detection_scores.append(solver.fit(X_train, y_train).predict_proba(X))
        cells = [f"{equal_error_rate(y, scores):.4f}" for scores in detection_scores]
        print_row(f"{n_antennas}, {noise_variance:g}", *cells)


def make_direction_trials(n_trials, n_snapshots, snr, coherent):
    return make_array_snapshots(
        n_trials,
        n_snapshots=n_snapshots,
        snr=snr,
        coherent=coherent,
        jitter=20,
        random_state=SEED,
    )


def benchmark_direction_finding():
    print_header("snapshots, SNR", "MUSIC", "M-SBL", "SBLRecovery")
    D = steering_dictionary(16, ANGLE_GRID)
    for n_snapshots, snr, coherent in DIRECTION_CASES:
        X, angles = make_direction_trials(1000, n_snapshots, snr, coherent)
        spectra = (
            compute_music_spectrum(X, D.T, n_sources=3),
            estimate_powers_m_sbl(X, D.T, n_sources=3),
            SBLRecovery(dictionary=D).fit(X).predict_power(X),
        )
        cells = []
        for spectrum in spectra:
            errors = np.sort(spectrum_peaks(spectrum, ANGLE_GRID, 3)[0]) - angles
            success_rate = np.mean((np.abs(errors) <= 2.5).all(axis=1))
            cells.append(f"{success_rate:.1%}")
        suffix = ", coherent" if coherent else ""
        print_row(f"{n_snapshots}, {snr} dB{suffix}", *cells)


def benchmark_channel_estimation():
    print_header(
        "pilots, NMSE in dB", "OMP, twice oversampled DFT", "mixture alone", "default"
    )
    y = make_channels(11_000, random_state=SEED)
    rng = np.random.default_rng(SEED + 1)
    for n_pilots in (16, 32):
        A = np.exp(2j * np.pi * rng.random((n_pilots, 64))) / 8
        X = y @ A.T + rng.normal(0, np.sqrt(0.05), (len(y), n_pilots, 2)) @ [1, 1j]
        solvers = (
            OMPRecovery(A, dft_dictionary(64, 2)),
            MixtureRecovery(A, random_state=0),
            VAMPRecovery(A, random_state=0),
        )
        cells = []
        for solver in solvers:
            y_pred = solver.fit(X[1000:], y[1000:]).predict(X[:1000])
            relative_error = np.linalg.norm(y_pred - y[:1000]) / np.linalg.norm(y[:1000])
            cells.append(f"{20 * np.log10(relative_error):.2f}")
        print_row(n_pilots, *cells)


def make_ecg_problem(n_bits=8):
    """Return a fitted mixture, ``X_train``, ``X_test``, ``X_missing`` and ``y_test``.

    Measurements are quantised to ``n_bits``. ``X_missing`` is ``X_test`` with 10% NaN.
    """
    rng = np.random.default_rng(SEED)
    y_train, y_test = (
        np.round(200 * windows + 1024) for windows in load_ecg_windows(float)
    )
    A = 1.0 * rng.permuted(np.tile(np.arange(64) < 4, (256, 1)), axis=1).T
    X_train = y_train @ A.T
    X_test = y_test @ A.T
    # The quantiser's levels span the largest range of any measurement.
    step_size = np.ptp(X_train, axis=0).max() / (2**n_bits - 1)
    X_train = step_size * np.round(X_train / step_size)
    X_test = step_size * np.round(X_test / step_size)
    path = PRIOR_CACHE_DIRECTORY / f"ecg_{n_bits}_bits.joblib"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        joblib.dump(MixtureRecovery(A, random_state=0).fit(X_train, y_train), path)
    X_missing = np.where(rng.random(X_test.shape) < 0.1, np.nan, X_test)
    return joblib.load(path), X_train, X_test, X_missing, y_test


def benchmark_packet_loss():
    print_header(
        "bits: dB, and share within 90% bars", "no loss", "a tenth lost", "imputed"
    )
    for n_bits in (8, 12):
        solver, X_train, X_test, X_missing, y = make_ecg_problem(n_bits)
        X_imputed = SimpleImputer().fit(X_train).transform(X_missing)
        cells = []
        for X in (X_test, X_missing, X_imputed):
            y_pred, stds = solver.predict(X, return_std=True)
            relative_errors = prd(y, y_pred, centred=True, average=False) / 100
            median_snr = np.median(-20 * np.log10(relative_errors))
            coverage = np.mean(np.abs(y_pred - y) < 1.645 * stds)
            cells.append(f"{median_snr:.2f}, {coverage:.0%}")
        print_row(n_bits, *cells)


def benchmark_speed():
    print_header("ms a frame", "covariance ML", "predict_power", "predict_proba")
    for case in [*ACTIVITY_CASES, (64, 5.0), (512, 5.0)]:
        n_antennas, noise_variance = case
        A, _, (X, _) = make_activity_problem(
            n_antennas, noise_variance, n_test=20, n_train=0
        )
        sbl = SBLRecovery(A, noise_variance=noise_variance).fit(X)
        times = measure_min_seconds(
            partial(estimate_powers_covariance_ml, X, A, noise_variance),
            partial(sbl.predict_power, X),
            partial(sbl.predict_proba, X),
            repeats=2,
        )
        print_row(case, *(f"{1e3 * seconds / len(X):.1f}" for seconds in times))

    print_header("ms a trial", "M-SBL", "predict_power")
    D = steering_dictionary(16, ANGLE_GRID)
    for case in DIRECTION_CASES:
        X, _ = make_direction_trials(100, *case)
        sbl = SBLRecovery(dictionary=D).fit(X)
        times = measure_min_seconds(
            partial(estimate_powers_m_sbl, X, D.T, n_sources=3),
            partial(sbl.predict_power, X),
            repeats=2,
        )
        print_row(case, *(f"{1e3 * seconds / len(X):.2f}" for seconds in times))

    print_header("ms a window", "no loss", "a tenth lost")
    solver, _, X_test, X_missing, _ = make_ecg_problem()
    times = measure_min_seconds(
        partial(solver.predict, X_test), partial(solver.predict, X_missing), repeats=7
    )
    print_row("ECG", *(1e3 * times / len(X_test)))


BENCHMARKS = {
    "activity": benchmark_activity_detection,
    "groups": benchmark_group_activity,
    "directions": benchmark_direction_finding,
    "channels": benchmark_channel_estimation,
    "packets": benchmark_packet_loss,
    "speed": benchmark_speed,
}

if __name__ == "__main__":
    selected_parts = sys.argv[1:] or list(BENCHMARKS)
    with threadpool_limits(1):
        for part, run_benchmark in BENCHMARKS.items():
            if part in selected_parts:
                run_benchmark()
