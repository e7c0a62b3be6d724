"""Generate the noisy training examples of a denoising network."""

import numpy as np

from skcsen._base.types import FloatArray
from skcsen._networks.network import TrainingPairs

#: The parameters of the log-normal distribution of the noise standard deviation, chosen to
#: cover the noise levels of most VAMP iterations.
LOG_NOISE_MEAN = -1.3
LOG_NOISE_STD = 1.1
#: The fraction of rows whose noise standard deviation is log-uniform in NOISE_STD_RANGE.
LOG_UNIFORM_FRACTION = 0.25
NOISE_STD_RANGE = (1e-3, 10.0)
#: The fraction of rows with heteroscedastic noise, whose variance differs between atoms.
HETEROSCEDASTIC_FRACTION = 0.05
#: The fraction of rows with missing atoms, which are simulated by high-variance noise.
MISSING_FRACTION = 0.05


def make_noisy_examples(
    clean: FloatArray, scales: FloatArray, rng: np.random.Generator
) -> TrainingPairs:
    """Return the inputs ``[noisy, variances]`` and targets ``[clean, noisy, variances]``.

    ``clean``, (n_rows, n_parts * n_atoms), holds signals that have been divided by
    ``scales``, (n_atoms,), and split into real and imaginary parts.
    """
    n_rows = len(clean)
    n_atoms = len(scales)
    column_shape = (n_rows, 1)
    min_std, max_std = NOISE_STD_RANGE
    log_stds = np.where(
        rng.random(column_shape) < LOG_UNIFORM_FRACTION,
        rng.uniform(np.log(min_std), np.log(max_std), column_shape),
        rng.normal(LOG_NOISE_MEAN, LOG_NOISE_STD, column_shape),
    )
    # Divide by `scales`, so that the noise is white in the unnormalized coordinates.
    reference_scales = rng.choice(scales, column_shape)
    log_stds = (log_stds + np.log(reference_scales / scales)).astype(np.float32)
    selectors = rng.random(n_rows)
    jitter = rng.uniform(0, 0.2, column_shape)
    jitter[selectors < HETEROSCEDASTIC_FRACTION] *= 10
    log_stds += jitter.astype(np.float32) * rng.standard_normal(log_stds.shape, np.float32)

    incomplete_rows = np.flatnonzero(selectors > 1 - MISSING_FRACTION)
    uniforms = rng.random((len(incomplete_rows), n_atoms))
    observed_fractions = rng.uniform(0.05, 0.7, (len(incomplete_rows), 1))
    is_observed = uniforms < observed_fractions
    log_stds[incomplete_rows] = np.where(is_observed, log_stds[incomplete_rows] - 2, 5)

    noise_stds = np.exp(log_stds.clip(-9, 9))
    noise = rng.standard_normal(clean.shape, np.float32)
    noise *= np.tile(noise_stds, clean.shape[1] // n_atoms)
    targets = np.hstack([clean, clean + noise, noise_stds**2])
    return targets[:, clean.shape[1] :], targets
