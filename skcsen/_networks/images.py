"""The network that denoises images of any size, and its loss.

Its input is an image divided by the noise's standard deviation. It subtracts local means,
so the result is invariant to the image's scale and offset. For each pixel, it outputs an
estimate of the noise and the log variance of that estimate's error.
"""

from typing import TYPE_CHECKING

from skcsen._base.types import Tensor
from skcsen._networks.backend import ops

if TYPE_CHECKING:
    from skcsen._networks.architectures import LayerFactory

#: The number of channels at 1/2, 1/4 and 1/8 of the input's resolution.
CHANNEL_COUNTS = (48, 72, 96)
#: The padding with which a 5x5 local mean preserves the image's shape.
LOCAL_MEAN_PADDING = ((0, 0), (2, 2), (2, 2), (0, 0))


def apply_unet(image: Tensor, factory: "LayerFactory") -> Tensor:
    """Map (batch, height, width, 1) to 2 channels. 8 must divide the height and width."""

    def apply_residual_blocks(x: Tensor) -> Tensor:
        n_channels = x.shape[-1]
        for _ in range(2):
            hidden = factory.apply_conv(x, n_channels, 3)
            x += factory.apply_conv(hidden, n_channels, 1, activation=None, gain=0.5)
        return x

    skip_connections: list[Tensor] = []
    for n_channels in CHANNEL_COUNTS:
        padded = ops.pad(image, LOCAL_MEAN_PADDING, "symmetric")
        details = image - ops.average_pool(padded, 5, 1)
        x = factory.apply_conv(details, n_channels, 6, activation=None, stride=2, gain=2)
        if skip_connections:
            finer_maps = skip_connections[-1]
            x = x + factory.apply_conv(finer_maps, n_channels, 2, activation=None, stride=2)
        skip_connections.append(apply_residual_blocks(x))
        image = ops.average_pool(image, 2, 2)
    x = skip_connections.pop()
    for skip in reversed(skip_connections):
        upsampled = factory.apply_conv(
            x, skip.shape[-1], 2, activation=None, stride=2, transposed=True
        )
        x = apply_residual_blocks(skip + upsampled)
    return factory.apply_conv(x, 2, 6, activation=None, stride=2, transposed=True, gain=0)


def compute_denoising_loss(noise: Tensor, outputs: Tensor) -> Tensor:
    """Return the log of each image's mean squared error, as in a mean PSNR.

    A second term, the Gaussian negative log-likelihood of the errors with a weight of 0.02,
    trains the log variances. ``outputs`` interleaves the network's two channels.
    """
    errors = ops.square(outputs[:, 0::2] - noise)
    log_variances = ops.tanh(outputs[:, 1::2] / 6) * 6
    normalized_errors = ops.stop_gradient(errors) * ops.exp(-log_variances)
    variance_loss = ops.mean(normalized_errors + log_variances, axis=1)
    return ops.log(ops.mean(errors, axis=1) + 0.02) + 0.02 * variance_loss
