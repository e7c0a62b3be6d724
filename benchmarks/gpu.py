"""Time the networks' training and prediction on the GPU and on the same machine's CPU."""

import argparse
import json
import os
import subprocess
import sys

from common import (
    load_mnist_split,
    make_gaussian_matrix,
    measure_seconds,
    print_header,
    print_row,
)

from skcsen import (
    CSENSupportEstimator,
    FourierOperator,
    LAMPRecovery,
    NetworkPrior,
    PlugAndPlayRecovery,
    ProxyTransformer,
    RBMSupportPrior,
    VAMPRecovery,
    radial_mask,
)
from skcsen.datasets import make_dead_leaves

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=20_000)
parser.add_argument("--here", action="store_true", help="measure this process's device")
args = parser.parse_args()


def measure_jobs():
    """Return the device name and each job's ``(seconds, score)``, including compilation."""
    from skcsen._networks.backend import get_device_name

    train, _, y_test = load_mnist_split()
    A = make_gaussian_matrix(0.25, 784)
    y_train = train[: args.rows]
    X_train = y_train @ A.T
    X_test = y_test @ A.T
    results = {}

    proxy = ProxyTransformer(A).fit(X_train)
    train_proxies = proxy.transform(X_train)
    test_proxies = proxy.transform(X_test)
    for name in ("compact", "csen2"):
        csen = CSENSupportEstimator(architecture=name, max_iter=4, random_state=0)
        seconds = measure_seconds(csen.fit, train_proxies, y_train)
        score = csen.score(test_proxies, y_test)
        results[f"{name}: 4 epochs (F1)"] = (seconds, score)
        seconds = measure_seconds(csen.predict, test_proxies)
        results[f"{name}: 10,000 predictions (F1)"] = (seconds, score)

    lamp = LAMPRecovery(A, random_state=0)
    seconds = measure_seconds(lamp.fit, X_train, y_train)
    results["LAMP: fit (R²)"] = (seconds, lamp.score(X_test, y_test))

    solver = VAMPRecovery(A, prior=NetworkPrior(max_iter=2000, random_state=0))
    seconds = measure_seconds(solver.fit, X_train, y_train)
    score = solver.score(X_test, y_test)
    results["network prior: 2,000 steps (R²)"] = (seconds, score)
    seconds = measure_seconds(solver.predict, X_test)
    results["network prior: 10,000 predictions (R²)"] = (seconds, score)

    rbm = RBMSupportPrior(random_state=0)
    seconds = measure_seconds(rbm.fit, y_train)
    results["RBM of 784 units: fit (nats)"] = (seconds, rbm.score(y_test))

    operator = FourierOperator(radial_mask((256, 256), 0.25))
    images = make_dead_leaves(4, 256, random_state=0)
    kspace = operator.apply(images)
    solver = PlugAndPlayRecovery(operator, real=True).fit(kspace)
    score = solver.score(kspace, images)
    seconds = measure_seconds(solver.predict, kspace)
    results["plug-and-play: 4 images, warm (R²)"] = (seconds, score)
    return get_device_name(), results


def measure_in_subprocess(**environment):
    command = [sys.executable, __file__, "--here", f"--rows={args.rows}"]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return json.loads(output.splitlines()[-1])


if args.here:
    print(json.dumps(measure_jobs()))
    sys.exit()
device, device_results = measure_in_subprocess()
if device is None:
    print(f"There is no GPU. On {os.cpu_count()} CPU cores: {device_results}")
    sys.exit()
_, cpu_results = measure_in_subprocess(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
print(f"{device} against {os.cpu_count()} CPU cores, on {args.rows} digits")
print_header("job (score)", "GPU (s)", "CPU (s)", "ratio", "GPU's score", "CPU's score")
for job, (gpu_seconds, gpu_score) in device_results.items():
    cpu_seconds, cpu_score = cpu_results[job]
    speedup = cpu_seconds / gpu_seconds
    print_row(
        job,
        f"{gpu_seconds:.1f}",
        f"{cpu_seconds:.1f}",
        f"{speedup:.1f}",
        gpu_score,
        cpu_score,
    )
