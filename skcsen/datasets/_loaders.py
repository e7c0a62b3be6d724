"""Load four public data sets from the data directory, downloading them on first use."""

import os
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch

type OptionalPath = str | os.PathLike | None


def get_data_home(data_home: OptionalPath = None) -> Path:
    """Return the directory that stores the data sets.

    Parameters
    ----------
    data_home : path, default=None
        The directory. ``None`` is ``$SKCSEN_DATA`` if set, and otherwise ``~/skcsen_data``.

    Returns
    -------
    directory : Path
    """
    return Path(data_home or os.environ.get("SKCSEN_DATA") or "~/skcsen_data").expanduser()


def fetch_mnist(
    *, data_home: OptionalPath = None, download_if_missing: bool = True
) -> Bunch:
    """Load the MNIST digits, by LeCun, Cortes and Burges (CC BY-SA 3.0).

    Parameters
    ----------
    data_home : path, default=None
        The directory of ``mnist.npz``; see :func:`get_data_home`.
    download_if_missing : bool, default=True
        Whether to download a missing file. If false, ``FileNotFoundError`` is raised.

    Returns
    -------
    mnist : Bunch
        ``images`` (70000, 28, 28) as uint8; ``data``, the flattened images; and
        ``target``, the digit labels. The last 10,000 images are the standard test set.
    """
    arrays = _load_arrays("mnist.npz", "mnist", data_home, download_if_missing)
    images = np.concatenate([arrays["x_train"], arrays["x_test"]])
    return _make_labelled_bunch(
        images, np.concatenate([arrays["y_train"], arrays["y_test"]])
    )


def fetch_yaleb(
    *, data_home: OptionalPath = None, download_if_missing: bool = True
) -> Bunch:
    """Load the Extended Yale B faces, by Georghiades, Belhumeur and Kriegman (2001).

    The images were resized by Deng Cai, and are for research use with acknowledgement.
    They are sorted by subject and illumination, so shuffle them before splitting.

    Its file is ``yaleb_32x32.npz``, and the parameters are those of :func:`fetch_mnist`.

    Returns
    -------
    faces : Bunch
        ``images`` (2414, 32, 32) as uint8; ``data``, the flattened images; and
        ``target``, the subject index from 0 to 37.
    """
    arrays = _load_arrays("yaleb_32x32.npz", "yaleb", data_home, download_if_missing)
    return _make_labelled_bunch(arrays["images"], arrays["labels"])


def fetch_bsd(*, data_home: OptionalPath = None, download_if_missing: bool = True) -> Bunch:
    """Load greyscale photographs of the Berkeley Segmentation Dataset.

    The set is by Martin, Fowlkes, Tal and Malik (2001), for non-commercial research
    and education. A download needs the ``datasets`` extra. It takes centre crops of
    BSDS500's training and test images and the first 68 of its validation images, which
    are similar but not identical to the standard "Train400" and "BSD68" sets.

    Its file is ``bsd.npz``, and the parameters are those of :func:`fetch_mnist`.

    Returns
    -------
    photographs : Bunch
        ``train_images`` (400, 180, 180) and ``test_images`` (68, 321, 481) as uint8,
        with no scene in both; and ``test_transposed``, which is true for the portrait
        images, stored transposed.
    """
    arrays = _load_arrays("bsd.npz", "bsd", data_home, download_if_missing)
    return Bunch(
        train_images=arrays["x_train"],
        test_images=arrays["x_test"],
        test_transposed=arrays["test_transposed"],
    )


def fetch_mitbih_ecg(
    *, data_home: OptionalPath = None, download_if_missing: bool = True
) -> Bunch:
    """Load ECG recordings from the MIT-BIH Arrhythmia Database.

    The set is by Moody and Mark (2001), from PhysioNet (ODC-By 1.0). A download needs
    the ``datasets`` extra.

    Its file is ``mitbih_ecg.npz``, and the parameters are those of :func:`fetch_mnist`.

    Returns
    -------
    ecg : Bunch
        ``signals`` (45, 108000) in millivolts, five minutes of lead MLII for each
        patient; ``records``, the record numbers; and ``fs``, the sampling rate in Hz.
    """
    arrays = _load_arrays("mitbih_ecg.npz", "ecg", data_home, download_if_missing)
    millivolts = (arrays["signals"] - float(arrays["adc_zero"])) / float(arrays["adc_gain"])
    return Bunch(signals=millivolts, records=arrays["records"], fs=int(arrays["fs"]))


def _make_labelled_bunch(images: NDArray, labels: NDArray) -> Bunch:
    return Bunch(
        images=images, data=images.reshape(len(images), -1), target=labels.astype(int)
    )


def _load_arrays(
    file_name: str, source: str, data_home: OptionalPath, download_if_missing: bool
) -> dict[str, NDArray]:
    """Return the arrays in ``file_name``, downloading data set ``source`` if needed."""
    path = get_data_home(data_home) / file_name
    if not path.exists():
        if not download_if_missing:
            raise FileNotFoundError(
                f"download_if_missing=False requires the cached file {path}, which does "
                "not exist. Pass download_if_missing=True to download the file."
            )
        from skcsen.datasets import _sources

        path.parent.mkdir(parents=True, exist_ok=True)
        download_arrays = getattr(_sources, f"download_{source}")
        # Write to `temporary_path` and rename it, so that `path` is created atomically. The
        # raw download is deleted with the temporary directory.
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory) / file_name
            np.savez_compressed(temporary_path, **download_arrays(Path(directory)))
            temporary_path.replace(path)
    with np.load(path) as arrays:
        return dict(arrays)
