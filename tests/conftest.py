import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

from skcsen import CompressiveSensor
from skcsen.datasets import make_block_sparse

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """Load a dataset without downloading; if it is missing, skip (or fail in CI)."""

    def load_dataset(fetch):
        try:
            return fetch(download_if_missing=False)
        except FileNotFoundError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{error} Set SKCSEN_DATA to the directory that contains it.")

    return load_dataset


@pytest.fixture(scope="session")
def blocks():
    """Return read-only `(A, X, y)`: a sensing matrix and 400 block-sparse samples."""
    y = make_block_sparse(400, 64, random_state=0)
    sensor = CompressiveSensor(measurement_rate=0.5, random_state=0).fit(y)
    arrays = sensor.components_, sensor.transform(y), y
    for array in arrays:
        array.flags.writeable = False
    return arrays


@pytest.fixture
def run_python(tmp_path):
    """Return a function that runs a program in a subprocess and returns its stdout."""

    def run_program(program, **environment):
        merged = os.environ | environment
        variables = {key: str(value) for key, value in merged.items() if value is not None}
        process = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            env=variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    return run_program
