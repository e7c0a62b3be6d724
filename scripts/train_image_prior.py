"""Regenerate ImagePrior's pretrained weights, using only synthetic dead-leaves images.

It takes about 80 minutes on one core. The weights are written after each stage.
"""

import argparse
from pathlib import Path

import numpy as np

from skcsen._base.image_set import ImageSet
from skcsen._networks.network import NetworkState
from skcsen.datasets import make_dead_leaves
from skcsen.priors._crops import train_on_crops

DEFAULT_OUTPUT_PATH = Path(__file__).parents[1] / "skcsen/priors/image_prior.npz"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pictures", type=int, nargs="+", default=[100, 900])
parser.add_argument("--steps", type=int, nargs="+", default=[1000, 15_000])
parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT_PATH)
args = parser.parse_args()

rng = np.random.default_rng(0)
network = NetworkState("unet", (), None, "imaging")
for n_images, n_steps in zip(args.pictures, args.steps, strict=True):
    images = make_dead_leaves(n_images, 256, random_state=rng).astype(np.float32)
    learning_rate = 6e-3 if network.weights is None else 3e-3
    train_set = ImageSet(images, is_mirrored=True)
    validation_set = ImageSet([])
    network, _ = train_on_crops(
        network, train_set, validation_set, n_steps, learning_rate, rng, verbose=True
    )
    float16_weights = [weight.astype(np.float16) for weight in network.weights]
    np.savez_compressed(args.output, *float16_weights)
