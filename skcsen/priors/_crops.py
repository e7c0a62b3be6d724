"""Train the image denoising network on noisy crops."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import is_complex
from skcsen._base.grid import has_channels
from skcsen._base.image_set import ImageSet
from skcsen._networks.network import History, NetworkState, TrainingConfig, TrainingPairs
from skcsen._networks.tiles import CELL_SIZE, make_color_rotation

#: The number of pixels in a training batch.
BATCH_PIXELS = 2**15
#: The maximum height and width of a crop.
MAX_CROP_SIZE = 64
#: The maximum number of pixels in the validation crops.
MAX_VALIDATION_PIXELS = 2**19
#: The bounds of the log-uniform distribution of the noise standard deviation.
NOISE_STD_RANGE = (0.008, 0.6)
#: The standard deviation of a training image, typical of images with values in [0, 1].
IMAGE_STD = 0.2


def extract_gray_planes(images: ImageSet) -> ImageSet:
    """Standardize ``images`` to ``IMAGE_STD``, and split them into 2-D planes.

    A color image gives its luminance and chrominance planes, and a volume gives its slices
    along the shortest axis.
    """
    planes: list[NDArray] = []
    for image in images.standardize_images()[0].items:
        if has_channels(image.shape):
            image = image @ make_color_rotation(image.shape[2])
        if image.ndim == 3:
            stack = np.moveaxis(image, np.argmin(image.shape), 0)
        else:
            stack = image[None]
        planes += list(IMAGE_STD * stack)
    return images._replace(items=planes)


def sample_noisy_crops(
    planes: ImageSet, *, crop_size: int, n_crops: int, rng: np.random.Generator
) -> TrainingPairs:
    """Return noisy crops and their noise, each of shape (n_crops, crop_size**2).

    Each crop is scaled so that its noise has unit variance. A real crop gets a random
    sign; a complex crop gets a random phase, and only its real part is kept.
    """
    crops = planes.sample_windows((crop_size, crop_size), n_crops, rng)[0]
    crops = crops.reshape(n_crops, -1)
    column_shape = (n_crops, 1)
    phase_cycles: NDArray
    if is_complex(crops):
        phase_cycles = rng.random(column_shape)
    else:
        phase_cycles = rng.choice([0, 0.5], column_shape)
    min_log_std, max_log_std = np.log(NOISE_STD_RANGE)
    log_noise_stds = rng.uniform(min_log_std, max_log_std, column_shape)
    gains = np.exp(2j * np.pi * phase_cycles - log_noise_stds)
    noise = rng.standard_normal(crops.shape, np.float32)
    return (crops * gains).real.astype(np.float32) + noise, noise


def train_on_crops(
    network: NetworkState,
    train_planes: ImageSet,
    validation_planes: ImageSet,
    n_steps: int,
    learning_rate: float,
    rng: np.random.Generator,
    verbose: bool | None = None,
    deadline: float = math.inf,
) -> tuple[NetworkState, History]:
    """Train ``network``, whose weights may be None, and return it with its history.

    The result has the weights with the lowest loss on ``validation_planes``, or the final
    weights if that set is empty.
    """
    from skcsen._networks.architectures import build_model
    from skcsen._networks.images import compute_denoising_loss
    from skcsen._networks.training import train_network

    median_length = np.median([min(plane.shape) for plane in train_planes.items])
    crop_size = min(MAX_CROP_SIZE, CELL_SIZE * math.ceil(median_length / CELL_SIZE))
    validation_pairs: TrainingPairs = (np.empty(0), np.empty(0))
    if validation_planes.items:
        n_pixels = min(MAX_VALIDATION_PIXELS, 16 * validation_planes.size)
        validation_pairs = sample_noisy_crops(
            validation_planes,
            crop_size=crop_size,
            n_crops=max(8, n_pixels // crop_size**2),
            rng=np.random.default_rng(0),
        )
    crop_network = replace(network, settings=(crop_size, crop_size))
    model = build_model(crop_network, rng)
    if network.weights is not None:
        model.set_weights(network.weights)

    def sample_training_pairs(n_crops: int) -> TrainingPairs:
        return sample_noisy_crops(
            train_planes, crop_size=crop_size, n_crops=n_crops, rng=rng
        )

    batch_size = BATCH_PIXELS // crop_size**2
    steps_per_call = 10
    config = TrainingConfig(
        sample_training_pairs,
        validation=validation_pairs,
        batch_size=batch_size,
        n_steps=n_steps,
        learning_rate=learning_rate,
        deadline=deadline,
        steps_per_call=steps_per_call,
    )
    batches, validation_pairs, schedule = config.make_training_inputs()
    best_network, _, history = train_network(
        crop_network,
        initial_model=model,
        loss=compute_denoising_loss,
        batches=batches,
        validation=validation_pairs,
        schedule=schedule,
        rng=rng,
        verbose=verbose,
    )
    return replace(network, weights=best_network.weights), history
