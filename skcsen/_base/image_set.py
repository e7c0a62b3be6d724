"""Training images of any sizes, and random windows of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import cast_to_precision, is_complex
from skcsen._base.holdout import group_rows, split_validation_rows
from skcsen._base.types import IntArray, Shape
from skcsen._base.validation import convert_to_numeric

#: The minimum group count for holding out whole images. With fewer groups, the validation
#: set consists of one strip of each image.
MIN_GROUP_COUNT = 5
#: The minimum image count for training without flip and transpose augmentation.
MIN_UNAUGMENTED_IMAGE_COUNT = 1000
#: The minimum height and width of a training image, in pixels.
MIN_IMAGE_LENGTH = 16


class ImageSet(NamedTuple):
    """Images of any height and width, which have the same third axis, if any."""

    items: Sequence[NDArray] | NDArray
    is_mirrored: bool = False

    @property
    def size(self) -> int:
        """The number of values."""
        return sum(image.size for image in self.items)

    @property
    def contrast(self) -> float:
        """The median of the images' standard deviations."""
        return float(np.median([_compute_contrast(image) for image in self.items]))

    def split(
        self, groups: NDArray, rng: np.random.Generator, can_cut: bool = True
    ) -> tuple["ImageSet", "ImageSet"]:
        """Return the validation images, which may be none, and the training images."""
        validation_indices, train_indices = split_validation_images(groups, rng)
        validation_images = [self.items[index] for index in validation_indices]
        train_images = [self.items[index] for index in train_indices]
        if can_cut and len(np.unique(groups)) < MIN_GROUP_COUNT:
            splits = [_split_off_strip(image) for image in self.items]
            validation_images = [parts[1] for parts in splits if len(parts) > 1]
            train_images = [parts[0] for parts in splits]
        is_mirrored = len(train_images) < MIN_UNAUGMENTED_IMAGE_COUNT
        return ImageSet(validation_images), ImageSet(train_images, is_mirrored=is_mirrored)

    def sample_windows(
        self, shape: Shape, count: int, rng: np.random.Generator
    ) -> tuple[NDArray, IntArray]:
        """Return ``count`` random windows of ``shape``, and the index of each one's image.

        An image that is smaller than ``shape`` is padded by reflection.
        """
        indices = np.resize(rng.permutation(len(self.items)), count)
        height, width = shape[:2]
        windows = []
        for index in indices.tolist():
            flip_rows, flip_columns, transpose = rng.integers(2, size=3) * self.is_mirrored
            image = self.items[index][:: (-1) ** flip_rows, :: (-1) ** flip_columns]
            if transpose and height == width:
                image = image.swapaxes(0, 1)
            max_offsets = np.subtract(image.shape[:2], shape[:2])
            top, left = rng.integers(1 + max_offsets.clip(0))
            window = image[top : top + height, left : left + width]
            if min(max_offsets) < 0:
                pad_widths = [(0, max(0, -offset)) for offset in max_offsets]
                pad_widths += [(0, 0)] * (image.ndim - 2)
                window = np.pad(window, pad_widths, "symmetric")
            windows.append(window)
        return np.array(windows), indices

    def standardize_images(self) -> tuple["ImageSet", NDArray]:
        """Return float32 images of zero mean and unit variance, and their deviations."""
        contrasts = np.array([_compute_contrast(image) for image in self.items])
        images = []
        for image, contrast in zip(self.items, contrasts, strict=True):
            mean = image.mean(dtype=np.result_type(image, float))
            standardized = (cast_to_precision(image, float) - mean) / contrast
            images.append(cast_to_precision(standardized, np.float32))
        return self._replace(items=images), contrasts


def split_validation_images(
    groups: NDArray, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return the indices of the validation images, one tenth, and of the others."""
    return split_validation_rows(groups, rng, fraction=0.1)


def check_ragged_images(X: object, allow_complex: bool = True) -> list[NDArray] | None:
    """Return checked images if ``X`` lists arrays of different shapes, else ``None``."""
    if not isinstance(X, list | tuple) or len({np.shape(item) for item in X}) < 2:
        return None
    images = [convert_to_numeric(item, "X", allow_complex=allow_complex) for item in X]
    for index, image in enumerate(images):
        if image.ndim not in (2, 3) or not image.size:
            raise ValueError(
                "Items of X that differ in size must be images with 2 or 3 axes; got "
                f"shape {image.shape} for item {index}."
            )
    return images


def group_images(
    images: Sequence[NDArray] | NDArray, sample_groups: ArrayLike | None
) -> IntArray:
    """Return a group index for each image, from ``sample_groups`` and exact duplicates."""
    hashes = np.array([[2.0 + hash(image.tobytes()) % 2**52] for image in images])
    # Allow a single group, for which ImageSet.split holds out image strips for validation.
    return group_rows(hashes, hashes, sample_groups, keep_single_group=True)


def _compute_contrast(image: NDArray) -> float:
    """Return the standard deviation of one real component, or 1 for a constant image."""
    std = cast_to_precision(image, float).std()
    return float(std / math.sqrt(1 + is_complex(image))) or 1.0


def _split_off_strip(image: NDArray) -> list[NDArray]:
    """Split off the last fifth of the longer axis, unless that strip is too narrow."""
    axis = int(np.argmax(image.shape[:2]))
    strip_width = image.shape[axis] // 5
    return np.split(image, [-strip_width] * (strip_width >= MIN_IMAGE_LENGTH), axis)
