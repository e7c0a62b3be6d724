"""Generators of random-access frames, antenna array snapshots and multipath channels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import generate_row_slices
from skcsen._base.fitting import Seed, make_rng
from skcsen._base.types import FloatArray, Shape
from skcsen._base.validation import (
    check_integer_range,
    check_real_number,
    convert_to_numeric,
)
from skcsen.operators._exponentials import compute_steering_vectors

#: The number of discrete rays that approximate a cluster's angular power spectrum.
N_RAYS = 40


def make_activity_frames(
    n_samples: int = 100,
    n_devices: int = 500,
    *,
    n_measurements: int = 50,
    n_antennas: int = 8,
    activity: float = 0.1,
    group_size: int = 1,
    power_spread: float = 0.0,
    noise_variance: float = 0.1,
    random_state: Seed = None,
) -> tuple[NDArray, NDArray, NDArray]:
    """Generate frames of grant-free random access, in which active devices send pilots.

    Each active device has an independent complex normal channel gain to each antenna.

    Parameters
    ----------
    n_samples : int, default=100
        The number of frames.
    n_devices : int, default=500
        The total number of devices.
    n_measurements : int, default=50
        The length of a pilot sequence.
    n_antennas : int, default=8
        The number of receive antennas, which is the number of snapshots per frame.
    activity : float, default=0.1
        The probability that a device is active.
    group_size : int, default=1
        If greater than 1, devices are activated in fixed, non-contiguous groups of this
        size. Each device of an active group remains inactive with probability 0.1.
    power_spread : float, default=0.0
        The width in dB of the uniform distribution, centred on 0 dB, of each device's mean
        power.
    noise_variance : float, default=0.1
        The noise variance of one complex measurement.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_antennas, n_measurements)
        The received signals, ``gains @ pilots.T + noise``.
    gains : ndarray of shape (n_samples, n_antennas, n_devices)
        The channel gains, which are zero for inactive devices.
    pilots : ndarray of shape (n_measurements, n_devices)
        The sensing matrix, complex normal with unit variance.

    Examples
    --------
    >>> [a.shape for a in make_activity_frames(3, 40, n_measurements=10, n_antennas=4)]
    [(3, 4, 10), (3, 4, 40), (10, 40)]
    """
    _check_counts(n_samples=n_samples, n_devices=n_devices, n_antennas=n_antennas)
    check_integer_range(n_measurements, "n_measurements")
    check_integer_range(group_size, "group_size", 1, n_devices)
    # The probability that a device is active, given that its group is active.
    member_activity = 1.0 if group_size == 1 else 0.9
    check_real_number(activity, "activity", 0, member_activity)
    check_real_number(power_spread, "power_spread")
    check_real_number(noise_variance, "noise_variance")
    rng = make_rng(random_state)
    pilots = _sample_complex_normal(rng, (n_measurements, n_devices))
    groups = rng.permutation(n_devices) // group_size
    amplitudes = 10 ** (power_spread * rng.uniform(-0.5, 0.5, n_devices) / 20)
    group_activity = activity / member_activity
    masks = (rng.random((n_samples, groups.max() + 1)) < group_activity)[:, groups]
    masks &= rng.random(masks.shape) < member_activity
    gains = _sample_complex_normal(rng, (n_samples, n_antennas, n_devices))
    gains *= (masks * amplitudes)[:, None]
    noise_shape = (n_samples, n_antennas, n_measurements)
    noise = np.sqrt(noise_variance) * _sample_complex_normal(rng, noise_shape)
    return gains @ pilots.T + noise, gains, pilots


def make_array_snapshots(
    n_samples: int = 100,
    angles: ArrayLike = (-20.0, 10.0, 15.0),
    *,
    positions: int | ArrayLike = 16,
    n_snapshots: int = 20,
    snr: float = 10.0,
    coherent: bool = False,
    jitter: float = 0.0,
    random_state: Seed = None,
) -> tuple[NDArray, FloatArray]:
    """Generate array snapshots of far-field sources with unit modulus and random phase.

    Parameters
    ----------
    n_samples : int, default=100
        The number of trials.
    angles : array-like of shape (n_sources,), default=(-20, 10, 15)
        The azimuths of the sources, in degrees.
    positions : int or array-like, default=16
        The element positions, in wavelengths, as in :func:`skcsen.steering_dictionary`.
    n_snapshots : int, default=20
        The number of snapshots per trial.
    snr : float, default=10.0
        The signal-to-noise ratio of one source at one element, in dB.
    coherent : bool, default=False
        Whether all sources transmit the same waveform, each with a constant phase offset,
        as in multipath propagation.
    jitter : float, default=0.0
        Each trial adds one offset, uniform in ``[-jitter, jitter]`` degrees, to all angles.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_snapshots, n_elements)
        The received snapshots.
    angles : ndarray of shape (n_samples, n_sources)
        The azimuths in each trial, including the jitter.

    Examples
    --------
    >>> [a.shape for a in make_array_snapshots(5, [0, 30], positions=8, n_snapshots=2)]
    [(5, 2, 8), (5, 2)]
    """
    _check_counts(n_samples=n_samples, n_snapshots=n_snapshots)
    check_real_number(snr, "snr", None)
    check_real_number(jitter, "jitter")
    azimuths = convert_to_numeric(np.atleast_1d(angles), "angles", allow_complex=False)
    if azimuths.ndim != 1:
        raise ValueError(f"angles must have shape (n_sources,); got {azimuths.shape}.")
    n_sources = len(azimuths)
    rng = make_rng(random_state)
    trial_angles = azimuths + rng.uniform(-jitter, jitter, (n_samples, 1))
    steering_vectors = compute_steering_vectors(positions, trial_angles.ravel())
    steering_vectors = steering_vectors.reshape(n_samples, n_sources, -1)
    phases = rng.random((n_samples, n_snapshots, n_sources))  # in cycles
    if coherent:
        phases = phases[:, :, :1] + rng.random((n_samples, 1, n_sources))
    noiseless = np.exp(2j * np.pi * phases) @ steering_vectors
    X = noiseless + 10 ** (-snr / 20) * _sample_complex_normal(rng, noiseless.shape)
    return X, trial_angles


def make_channels(
    n_samples: int = 100,
    n_antennas: int = 64,
    *,
    max_clusters: int = 3,
    max_angle: float = 60.0,
    angular_spread: float = 2.0,
    random_state: Seed = None,
) -> NDArray:
    """Generate multipath channels of a uniform linear array with half-wavelength spacing.

    Each channel is a sum over clusters of scatterers, with random directions and power
    fractions. Conditioned on these, it is complex normal with unit power at each antenna.

    Parameters
    ----------
    n_samples : int, default=100
        The number of channels.
    n_antennas : int, default=64
        The number of antennas, which is the length of each channel vector.
    max_clusters : int, default=3
        The number of clusters per channel is uniform from 1 to ``max_clusters``.
    max_angle : float, default=60.0
        The cluster centres are uniform within this many degrees of broadside.
    angular_spread : float, default=2.0
        The standard deviation, in degrees, of the Laplace-distributed angles in a cluster.
    random_state : int, RandomState, Generator or None, default=None
        The random seed.

    Returns
    -------
    channels : ndarray of shape (n_samples, n_antennas)

    Examples
    --------
    >>> round(float(np.mean(np.abs(make_channels(2000, 8, random_state=0)) ** 2)), 1)
    1.0
    """
    _check_counts(n_samples=n_samples, n_antennas=n_antennas, max_clusters=max_clusters)
    check_real_number(max_angle, "max_angle", 0, 90)
    check_real_number(angular_spread, "angular_spread")
    rng = make_rng(random_state)
    channels = np.empty((n_samples, n_antennas), complex)
    for rows in generate_row_slices(n_samples, max_clusters * N_RAYS, 2**15):
        n_rows = rows.stop - rows.start
        cluster_shape = (n_rows, max_clusters, 1)
        ray_shape = (n_rows, max_clusters, N_RAYS)
        cluster_counts = rng.integers(1, max_clusters + 1, (n_rows, 1, 1))
        is_active = np.arange(max_clusters)[:, None] < cluster_counts
        cluster_powers = (1 - rng.random(cluster_shape)) * is_active
        ray_powers = cluster_powers / cluster_powers.sum(axis=1, keepdims=True) / N_RAYS
        ray_angles = rng.laplace(0, angular_spread / np.sqrt(2), ray_shape)
        ray_angles += rng.uniform(-max_angle, max_angle, cluster_shape)
        ray_gains = _sample_complex_normal(rng, ray_shape) * np.sqrt(ray_powers)
        # Each ray's phase factor between adjacent antennas.
        phase_steps = np.exp(1j * np.pi * np.sin(np.radians(ray_angles)))
        for antenna in range(n_antennas):
            channels[rows, antenna] = ray_gains.sum(axis=(1, 2))
            ray_gains *= phase_steps
    return channels


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        check_integer_range(count, name)


def _sample_complex_normal(rng: np.random.Generator, shape: Shape) -> NDArray:
    """Return circular complex normal values with unit variance."""
    return rng.standard_normal((*shape, 2)).view(complex)[..., 0] / np.sqrt(2)
