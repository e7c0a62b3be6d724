"""Download each data set from its publisher, and convert it to NumPy arrays."""

import io
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np
import pooch
from numpy.typing import NDArray
from scipy.io import loadmat

from skcsen._base.progress import is_interactive

type Arrays = dict[str, NDArray]

URLS = {
    "mnist": "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
    "yaleb": "http://www.cad.zju.edu.cn/home/dengcai/Data/YaleB/YaleB_32x32.mat",
    "bsd": "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/BSR/BSR_bsds500.tgz",
    "ecg": "https://physionet.org/files/mitdb/1.0.0/",
}
SHA256 = {
    "mnist": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
    "yaleb": "3fbbda4eb781b9bb28025189677b6727706e114eb0215bbfd718f1f4fcb54b99",
    "bsd": "97e49d31764f3912f0c4122707d53062ac9e783ba0f095e447a4d53c1a41af8e",
}

#: The ECG record numbers, one for each patient with a recording of lead MLII.
ECG_RECORDS = (
    *(100, 101, 103, 105, 106, 107, 108, 109, 111, 112, 113, 114, 115, 116, 117),
    *(118, 119, 121, 122, 123, 124, 200, 201, 203, 205, 207, 208, 209, 210, 212),
    *(213, 214, 215, 217, 219, 220, 221, 222, 223, 228, 230, 231, 232, 233, 234),
)
#: The number of samples in five minutes at 360 Hz.
ECG_SAMPLES = 5 * 60 * 360


def download_mnist(directory: Path) -> Arrays:
    """Download MNIST."""
    with np.load(_download_file("mnist", directory)) as arrays:
        return dict(arrays)


def download_yaleb(directory: Path) -> Arrays:
    """Download Yale B, whose images are stored in column-major order."""
    variables = loadmat(_download_file("yaleb", directory))
    images = variables["fea"].reshape(-1, 32, 32).swapaxes(1, 2)
    return {"images": images.astype("uint8"), "labels": variables["gnd"].ravel() - 1}


def download_bsd(directory: Path) -> Arrays:
    """Download BSDS500: crops of its train and test images, and 68 validation images."""
    from PIL import Image

    crops = {}
    validation_images = {}
    with tarfile.open(_download_file("bsd", directory)) as archive:
        for member in archive:
            path = PurePosixPath(member.name)
            if path.suffix == ".jpg" and path.parent.parent.name == "images":
                # Pillow calls fileno(), which a member of a tar archive does not support.
                jpeg = io.BytesIO(archive.extractfile(member).read())  # type: ignore[union-attr]
                image = np.asarray(Image.open(jpeg).convert("L"))
                if path.parent.name == "val":
                    validation_images[path.name] = image
                else:
                    top = (image.shape[0] - 180) // 2
                    left = (image.shape[1] - 180) // 2
                    crops[path.name] = image[top : top + 180, left : left + 180]
    test_images = [validation_images[name] for name in sorted(validation_images)[:68]]
    is_portrait = np.array([image.shape[0] > image.shape[1] for image in test_images])
    landscape_images = [
        image.T if should_transpose else image
        for image, should_transpose in zip(test_images, is_portrait, strict=True)
    ]
    return {
        "x_train": np.array([crops[name] for name in sorted(crops)]),
        "x_test": np.array(landscape_images),
        "test_transposed": is_portrait,
    }


def download_ecg(directory: Path) -> Arrays:
    """Download the first five minutes of lead MLII of each patient."""
    import wfdb

    signals = []
    for record_number in ECG_RECORDS:
        for suffix in ("hea", "dat"):
            _download_file("ecg", directory, f"{record_number}.{suffix}")
        record = wfdb.read_record(
            directory / str(record_number),
            layout="uniform",
            stop=ECG_SAMPLES,
            channel_names=["MLII"],
            kind="digital",
        )
        signals.append(record.signals.values[:, 0])
    channel = record.metadata.signals[0]
    return {
        "signals": np.array(signals, dtype="int16"),
        "records": np.array(ECG_RECORDS),
        "fs": np.array(record.metadata.fs),
        "adc_gain": np.array(channel.adc_gain),
        "adc_zero": np.array(channel.baseline),
    }


def _download_file(source: str, directory: Path, file_name: str = "") -> str:
    """Download ``URLS[source] + file_name`` to ``directory``, and return its path."""
    local_name = file_name or source
    fetcher = pooch.create(
        directory,
        base_url="",
        registry={local_name: SHA256.get(source)},
        urls={local_name: URLS[source] + file_name},
    )
    return fetcher.fetch(local_name, progressbar=is_interactive())
