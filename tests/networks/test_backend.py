import json
import os

import pytest

from skcsen._networks import backend_selection

pytestmark = pytest.mark.broad


@pytest.mark.parametrize(
    ("environment_value", "configured", "installed", "expected"),
    [
        (None, None, {"jax"}, "jax"),
        (None, None, {"torch"}, "torch"),
        (None, None, {"tensorflow"}, "tensorflow"),
        (None, "tensorflow", {"jax"}, "jax"),
        (None, "torch", {"jax", "torch"}, "torch"),
        ("torch", "jax", {"jax", "torch"}, "torch"),
    ],
)
def test_choose_backend_follows_precedence(
    monkeypatch, tmp_path, environment_value, configured, installed, expected
):
    monkeypatch.setenv("KERAS_BACKEND", environment_value or "")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(
        backend_selection, "find_spec", lambda name: name in installed or None
    )
    if configured:
        (tmp_path / "keras.json").write_text(json.dumps({"backend": configured}))
    assert backend_selection.choose_backend() == expected


def test_missing_backend_raises_only_for_network_estimators(run_python):
    stdout = run_python(
        """
        import sys
        import numpy as np
        import skcsen

        sys.modules.update(jax=None, torch=None, tensorflow=None)
        y = np.eye(8)
        print(skcsen.ProxyTransformer().fit_transform(y[:, :4], y).shape)
        try:
            skcsen.CSENSupportEstimator().fit(y, y)
        except ImportError as error:
            print(error)
        """,
        KERAS_BACKEND=None,
    )
    assert stdout.startswith("(8, 8)")
    assert "pip install jax" in stdout


@pytest.mark.slow
def test_network_trains_with_unwritable_keras_home(run_python, tmp_path):
    (tmp_path / "file").touch()
    stdout = run_python(
        """
        import numpy as np
        import skcsen

        y = np.eye(8)
        print(skcsen.CSENSupportEstimator(max_iter=1).fit(y, y).score(y, y))
        """,
        KERAS_BACKEND=None,
        KERAS_HOME=tmp_path / "file" / "keras",
    )
    assert stdout == "1.0"


@pytest.mark.slow
def test_global_keras_config_is_ignored_and_preserved(run_python):
    stdout = run_python(
        """
        import numpy as np
        from skcsen import CSENSupportEstimator
        from skcsen._networks.backend import keras

        def build_custom_network(shape):
            return keras.Sequential([keras.layers.Conv1D(1, 3, padding="same")])

        def fit_predict_proba(network):
            csen = CSENSupportEstimator(architecture=network, max_iter=2, random_state=0)
            return csen.fit(y, y).predict_proba(y)

        y = np.tile(np.eye(8), (4, 1))
        keras.config.set_dtype_policy("mixed_float16")
        keras.config.set_image_data_format("channels_first")
        result = [fit_predict_proba("compact"), fit_predict_proba(build_custom_network)]
        print(keras.config.dtype_policy().name, keras.config.image_data_format())
        keras.config.set_dtype_policy("float32")
        keras.config.set_image_data_format("channels_last")
        expected = [fit_predict_proba("compact"), fit_predict_proba(build_custom_network)]
        np.testing.assert_allclose(result, expected, atol=1e-6)
        assert result[0][y == 1].min() > 0.5 > result[0][y == 0].max()
        """
    )
    assert stdout == "mixed_float16 channels_first"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Needs fork.")
@pytest.mark.slow
def test_forked_process_succeeds_or_raises_without_deadlock(run_python):
    stdout = run_python(
        """
        import multiprocessing
        import numpy as np
        from skcsen import CSENSupportEstimator

        y = np.eye(8)
        csen = CSENSupportEstimator(max_iter=1).fit(y, y)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                print(pool.apply_async(csen.score, (y, y)).get(timeout=60))
            except RuntimeError as error:
                print(error)
        """
    )
    assert stdout == "1.0" or "'spawn'" in stdout


def test_matmul_uses_highest_precision_on_gpu(monkeypatch):
    from skcsen._networks import backend, running
    from skcsen._networks.network import NetworkState

    if backend.keras.backend.backend() != "jax":
        pytest.skip("The precision is read from a JAX trace.")
    import jax

    def trace_matmul():
        return str(jax.make_jaxpr(lambda a: backend.ops.matmul(a, a))(jax.numpy.eye(2)))

    monkeypatch.setattr(backend, "get_device_name", lambda: "a GPU")
    with running.acquire_runner(NetworkState("unused", (), task="formula"), fresh=object()):
        assert "HIGHEST" in trace_matmul()
    assert "HIGHEST" not in trace_matmul()
