"""Time a small fit and prediction in a new process, with an empty and a filled cache."""

import os
import subprocess
import sys
import tempfile

from common import measure_seconds, print_header, print_row

SETUP = """
import skcsen

y = skcsen.datasets.make_block_sparse(1100, 64, random_state=0)
A = skcsen.CompressiveSensor(measurement_rate=0.3, random_state=0).fit(y).components_
X_train = y[:1000] @ A.T
y_train = y[:1000]
X_test = y[1000:] @ A.T
"""
STATEMENTS = {
    "VAMPRecovery": (
        "skcsen.VAMPRecovery(A).fit(X_train, y_train).predict(X_test, return_std=True)"
    ),
    "CSENSupportEstimator": (
        "skcsen.CSENSupportEstimator().fit(X_train, y_train).predict(X_test)"
    ),
}

print_header("seconds", "first run", "later runs")
for name, statement in STATEMENTS.items():
    command = [sys.executable, "-c", SETUP + statement]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        first_seconds = measure_seconds(subprocess.check_call, command, env=environment)
        later_seconds = measure_seconds(subprocess.check_call, command, env=environment)
    print_row(name, round(first_seconds), round(later_seconds))
