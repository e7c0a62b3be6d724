"""A pretrained denoising network as a prior over images."""

import math
from dataclasses import KW_ONLY
from functools import cache
from importlib.resources import files
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import get_array_module, is_complex
from skcsen._base.fitting import Seed, make_fit_atomic
from skcsen._base.image_set import (
    MIN_IMAGE_LENGTH,
    ImageSet,
    check_ragged_images,
    group_images,
)
from skcsen._base.saving import define_estimator
from skcsen._base.types import FloatArray
from skcsen._base.validation import check_integer_range, check_optional_parameters
from skcsen._networks.network import (
    History,
    NetworkState,
    check_deadline,
    concatenate_histories,
    count_training_steps,
    initialize_training_state,
)
from skcsen._networks.tiles import compute_phase_rotation, denoise_grids
from skcsen.priors._crops import BATCH_PIXELS, extract_gray_planes, train_on_crops
from skcsen.priors._grids import GridPrior

#: The maximum numbers of fine-tuning steps and of epochs, with ``max_iter=None``.
MAX_STEPS = 2000
MAX_EPOCHS = 40
#: With ``max_iter=None``, fine-tuning is skipped below MIN_STEPS, to avoid compilation.
MIN_STEPS = 10
#: The peak learning rate of fine-tuning.
LEARNING_RATE = 1.5e-3


@cache
def load_pretrained_network() -> NetworkState:
    """Load the network that ``scripts/train_image_prior.py`` trains."""
    with (files(__package__) / "image_prior.npz").open("rb") as file:
        weights = [array.astype(np.float32) for array in np.load(file).values()]
    return NetworkState("unet", (), weights, "imaging")


@define_estimator
class ImagePrior(GridPrior):
    """A prior over images, in the form of a pretrained denoising network.

    It was trained only on the synthetic images of
    :func:`~skcsen.datasets.make_dead_leaves`, at all noise levels, to minimize::

        mean(log(norm(denoise(y + noise) - y)**2))

    Images may have any size, scale and offset. Large images are processed in tiles. A color
    image is denoised as luminance and chrominance planes, a volume slice by slice, and a
    complex image as two real images. ``fit`` is optional: it fine-tunes the network on
    your images.

    Parameters
    ----------
    signal_shape : int or tuple of int, default=None
        The shape of a signal before flattening. A third axis of length up to 4 holds color
        channels. ``None`` takes the shape from the images, or from the solver.
    max_iter : int, default=None
        The number of fine-tuning steps. ``None`` increases with the number of pixels, up
        to about eight minutes on two cores.
    max_time : float, default=None
        The time limit of fine-tuning, in seconds. The learning rate schedule then follows
        the elapsed time.
    warm_start : bool, default=False
        Whether ``fit`` resumes from the current weights, for example after Ctrl-C.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the validation split, the crops and the noise.
    verbose : bool, default=None
        Whether to show a progress bar. ``None`` shows it for long runs in a terminal or
        notebook.

    Attributes
    ----------
    signal_shape_ : tuple of int or None
        The shape of the training images, or ``None`` if their sizes differ.
    history_ : dict of ndarray
        ``"loss"`` and ``"val_loss"`` at each validation ``"step"``.
    n_iter_ : int
        The total number of fine-tuning steps, plus one for the pretrained weights.

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import ImagePrior
    >>> from skcsen.datasets import make_dead_leaves
    >>> images = make_dead_leaves(2, 64, random_state=0)
    >>> noisy = images + np.random.default_rng(0).normal(0, 0.1, images.shape)
    >>> means, variances = ImagePrior().denoise(noisy, 0.1**2)
    >>> bool(np.std(means - images.reshape(2, -1)) < 0.05)
    True
    """

    _: KW_ONLY
    signal_shape: int | tuple[int, ...] | None = None
    max_iter: int | None = None
    max_time: float | None = None
    warm_start: bool = False
    random_state: Seed = None
    verbose: bool | None = None

    _resumed = ("network_", "history_", "seed_")

    @make_fit_atomic
    def fit(
        self, X: ArrayLike, y: object = None, *, sample_groups: ArrayLike | None = None
    ) -> Self:
        """Fine-tune the network on real, complex or color images, or on volumes.

        The weights with the lowest validation loss are kept, which may be the initial
        weights. The validation set consists of whole images or, if there are few images,
        of strips of them. 1-D signals, and images with a height or width under 16, are
        ignored.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...), or list of arrays
            The images. The arrays in a list may differ in size.
        y : None
            Ignored.
        sample_groups : array-like of shape (n_samples,), default=None
            Group labels, such as patient IDs. Images of one group are held out together.
        """
        deadline = check_deadline(self)
        self.signal_shape_ = None
        check_optional_parameters(self, check_integer_range, "max_iter")
        images = check_ragged_images(X) or self._fit_signal_shape(X, y)
        split_rng, rng = initialize_training_state(self)
        groups = group_images(images, sample_groups)
        long_axis_counts = [
            sum(length >= MIN_IMAGE_LENGTH for length in image.shape) for image in images
        ]
        is_large = np.array(long_axis_counts) > 1
        large_images = ImageSet([images[index] for index in np.flatnonzero(is_large)])
        if is_large.any():
            validation_planes, train_planes = map(
                extract_gray_planes, large_images.split(groups[is_large], split_rng)
            )
            self._fine_tune_layers(
                train_planes, validation_planes, deadline=deadline, rng=rng
            )
        self.n_iter_ = 1 + count_training_steps(self.history_)
        return self

    def _fine_tune_layers(
        self,
        train_planes: ImageSet,
        validation_planes: ImageSet,
        *,
        deadline: float,
        rng: np.random.Generator,
    ) -> None:
        n_steps = min(MAX_STEPS, math.ceil(MAX_EPOCHS * train_planes.size / BATCH_PIXELS))
        if validation_planes.items and (self.max_iter or n_steps >= MIN_STEPS):
            self.network_, history = train_on_crops(
                self._network,
                train_planes,
                validation_planes,
                n_steps=self.max_iter or n_steps,
                learning_rate=LEARNING_RATE,
                rng=rng,
                verbose=self.verbose,
                deadline=deadline,
            )
            self.history_: History = concatenate_histories(self.history_, history)

    @property
    def _network(self) -> NetworkState:
        return getattr(self, "network_", None) or load_pretrained_network()

    def _remove_noise(
        self, noisy: NDArray, iteration: int, return_variances: bool
    ) -> tuple[NDArray, FloatArray]:
        if not is_complex(noisy):
            noise, variances = denoise_grids(self._network, noisy, iteration)
            return noisy - noise, variances
        # Denoise the real and imaginary parts, at a phase that depends on `iteration`.
        xp = get_array_module(noisy)
        phase = compute_phase_rotation(iteration)
        rotated = noisy / phase
        clean, variances = self._remove_noise(
            xp.concatenate([rotated.real, rotated.imag]), iteration, True
        )
        real, imaginary = xp.split(clean, 2)
        real_variances, imaginary_variances = xp.split(variances, 2)
        return (real + 1j * imaginary) * phase, (real_variances + imaginary_variances) / 2
