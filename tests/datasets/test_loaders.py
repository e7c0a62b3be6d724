"""Downloads, from a loopback server with small files in each publisher's format."""

import functools
import http.server
import tarfile
import threading

import numpy as np
import pooch
import pytest
import wfdb
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.io import savemat

from skcsen import datasets
from skcsen.datasets import _sources

rng = np.random.default_rng(0)


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """Serve a directory on loopback, redirect `URLS` to it, and use an empty data home."""
    directory = tmp_path / "site"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}/"
        urls = {
            name: base_url + url.rsplit("/", 1)[1] for name, url in _sources.URLS.items()
        }
        monkeypatch.setattr(_sources, "URLS", urls)
        monkeypatch.setenv("SKCSEN_DATA", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def write_mnist_archive(server_directory):
    images = rng.integers(256, size=(5, 28, 28), dtype="uint8")
    np.savez(
        server_directory / "mnist.npz",
        x_train=images[:3],
        x_test=images[3:],
        y_train=[1, 2, 3],
        y_test=[4, 5],
    )
    return images


def test_fetch_mnist_caches_download(server_directory, monkeypatch):
    images = write_mnist_archive(server_directory)
    monkeypatch.setitem(
        _sources.SHA256, "mnist", pooch.file_hash(server_directory / "mnist.npz")
    )
    assert_array_equal(datasets.fetch_mnist().images, images)
    (server_directory / "mnist.npz").unlink()
    assert_array_equal(datasets.fetch_mnist().target, [1, 2, 3, 4, 5])
    assert [path.name for path in datasets.get_data_home().iterdir()] == ["mnist.npz"]


def test_failed_download_leaves_no_files(server_directory):
    with pytest.raises(OSError, match="404"):
        datasets.fetch_mnist()
    write_mnist_archive(server_directory)
    with pytest.raises(ValueError, match="SHA256"):
        datasets.fetch_mnist()
    assert not list(datasets.get_data_home().iterdir())


def test_data_home_overrides_environment_variable(server_directory):
    images = write_mnist_archive(server_directory)
    assert_array_equal(datasets.fetch_mnist(data_home=server_directory).images, images)
    with pytest.raises(FileNotFoundError, match="download_if_missing"):
        datasets.fetch_mnist(download_if_missing=False)


def test_fetch_yaleb_parses_images_and_labels(server_directory, monkeypatch):
    images = rng.integers(256, size=(3, 32, 32))
    path = server_directory / "YaleB_32x32.mat"
    savemat(path, {"fea": [x.ravel("F") * 1.0 for x in images], "gnd": [[1], [1], [2]]})
    monkeypatch.setitem(_sources.SHA256, "yaleb", pooch.file_hash(path))
    faces = datasets.fetch_yaleb()
    assert_array_equal(faces.images, images)
    assert_array_equal(faces.target, [0, 0, 1])


def test_fetch_bsd_splits_crops_and_transposes_images(server_directory, monkeypatch):
    image_sizes = {
        "train/1": (481, 321),
        "test/2": (321, 481),
        "val/3": (481, 321),
        "val/4": (321, 481),
    }
    with tarfile.open(server_directory / "BSR_bsds500.tgz", "w:gz") as archive:
        for index, (name, size) in enumerate(image_sizes.items()):
            Image.new("RGB", size, (50 * index,) * 3).save(server_directory / "image.jpg")
            archive.add(
                server_directory / "image.jpg", f"BSR/BSDS500/data/images/{name}.jpg"
            )
        archive.add(server_directory / "image.jpg", "BSR/bench/data/images/5.jpg")
    monkeypatch.setitem(
        _sources.SHA256, "bsd", pooch.file_hash(server_directory / "BSR_bsds500.tgz")
    )
    dataset = datasets.fetch_bsd()
    assert dataset.train_images.shape == (2, 180, 180)
    assert dataset.test_images.shape == (2, 321, 481)
    assert_allclose(dataset.test_images.mean(axis=(1, 2)), [100, 150], atol=1)
    assert dataset.test_transposed.tolist() == [False, True]


@pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
def test_fetch_mitbih_ecg_selects_mlii_lead_by_name(server_directory, monkeypatch):
    adc_values = rng.integers(2000, size=(40, 2))
    for record, leads in [("100", ["MLII", "V5"]), ("114", ["V5", "MLII"])]:
        wfdb.write_signals(
            server_directory / record,
            adc_values,
            fs=360,
            kind="digital",
            formats="212",
            channel_names=leads,
            units=["mV"] * 2,
            adc_gain=[200] * 2,
            baseline=[1024] * 2,
            missing="none",
        )
    monkeypatch.setattr(_sources, "ECG_RECORDS", (100, 114))
    monkeypatch.setattr(_sources, "ECG_SAMPLES", 30)
    ecg = datasets.fetch_mitbih_ecg()
    assert_allclose(ecg.signals, (adc_values[:30].T - 1024) / 200)
    assert ecg.fs == 360


def test_real_datasets_have_expected_shapes_and_values(real_data):
    assert real_data(datasets.fetch_mnist).data.shape == (70000, 784)
    assert len(set(real_data(datasets.fetch_yaleb).target)) == 38
    assert real_data(datasets.fetch_bsd).test_images.shape == (68, 321, 481)
    ecg = real_data(datasets.fetch_mitbih_ecg)
    assert tuple(ecg.records) == _sources.ECG_RECORDS
    assert 0.1 < ecg.signals.std() < 1
