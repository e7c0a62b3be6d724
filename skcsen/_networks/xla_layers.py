"""Keras layers reimplemented for JAX on a CPU, with the same weights and results.

XLA's CPU code is slow for a convolution's kernel gradient, for strided and single-channel
convolutions, and for the gradient of max-pooling. These layers use reshapes and matrix
products instead. Padding is always ``"same"``, channels come last, and the strides must
divide the input's height and width.
"""

import functools

import jax
import jax.numpy as jnp

from skcsen._networks.backend import keras

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]

#: The target number of values in the shifted input copies, per chunk of the kernel gradient
#: computation.
TARGET_CHUNK_VALUES = 2**19


class Conv2D(keras.layers.Conv2D):
    """A convolution that implements its stride by a space-to-depth transform."""

    def convolution_op(self, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        """Convolve, without bias or activation."""
        kernel, padding = _convert_to_unit_stride(jnp.asarray(kernel), self.strides)
        return _correlate_maps(_move_space_to_depth(inputs, self.strides), kernel, padding)


class Conv2DTranspose(keras.layers.Conv2DTranspose):
    """The adjoint of :class:`Conv2D`."""

    def call(self, inputs: jax.Array) -> jax.Array:
        """Convolve at the input's resolution, then apply a depth-to-space transform."""
        kernel, padding = _convert_to_unit_stride(jnp.asarray(self.kernel), self.strides)
        outputs = _correlate_maps(inputs, *_make_adjoint_kernel(kernel, padding))
        return self.activation(_move_depth_to_space(outputs, self.strides) + self.bias)


class MaxPooling2D(keras.layers.MaxPooling2D):
    """Max-pooling as the elementwise maximum of strided slices."""

    def call(self, inputs: jax.Array) -> jax.Array:
        """Return the maximum of each window of ``pool_size``."""
        return _apply_max_pool(inputs, self.pool_size)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _apply_max_pool(x: jax.Array, pool_size: Pair) -> jax.Array:
    return _run_max_pool_forward(x, pool_size)[0]


def _run_max_pool_forward(x: jax.Array, pool_size: Pair) -> tuple[jax.Array, jax.Array]:
    """Return the maximum of each window, and the flat index of its first occurrence."""
    pool_height, pool_width = pool_size
    slices = [
        x[:, row::pool_height, column::pool_width]
        for row in range(pool_height)
        for column in range(pool_width)
    ]
    pooled = functools.reduce(jnp.maximum, slices)
    argmax = jnp.zeros(pooled.shape, jnp.int8)
    for index in reversed(range(len(slices))):
        argmax = jnp.where(slices[index] == pooled, jnp.int8(index), argmax)
    return pooled, argmax


def _run_max_pool_backward(
    pool_size: Pair, argmax: jax.Array, gradient: jax.Array
) -> tuple[jax.Array]:
    """Scatter ``gradient`` to the position of each window's maximum."""
    batch_size, height, width, n_channels = argmax.shape
    pool_height, pool_width = pool_size
    window_indices = jnp.arange(pool_height * pool_width, dtype=jnp.int8)
    window_indices = window_indices.reshape(pool_height, 1, pool_width, 1)
    is_maximum = argmax[:, :, None, :, None] == window_indices
    scattered = jnp.where(is_maximum, gradient[:, :, None, :, None], 0)
    input_shape = (batch_size, height * pool_height, width * pool_width, n_channels)
    return (scattered.reshape(input_shape),)


_apply_max_pool.defvjp(_run_max_pool_forward, _run_max_pool_backward)


def _move_space_to_depth(x: jax.Array, block_shape: Pair) -> jax.Array:
    """Move each block of pixels into the channels of one pixel."""
    batch_size, height, width, n_channels = x.shape
    block_height, block_width = block_shape
    n_rows = height // block_height
    n_columns = width // block_width
    x = x.reshape(batch_size, n_rows, block_height, n_columns, block_width, n_channels)
    return x.swapaxes(2, 3).reshape(batch_size, n_rows, n_columns, -1)


def _move_depth_to_space(x: jax.Array, block_shape: Pair) -> jax.Array:
    """Invert :func:`_move_space_to_depth`."""
    batch_size, n_rows, n_columns, _ = x.shape
    block_height, block_width = block_shape
    x = x.reshape(batch_size, n_rows, n_columns, *block_shape, -1).swapaxes(2, 3)
    return x.reshape(batch_size, n_rows * block_height, n_columns * block_width, -1)


def _convert_to_unit_stride(kernel: jax.Array, strides: Pair) -> tuple[jax.Array, Padding]:
    """Return the equivalent kernel and padding for the space-to-depth transformed input."""
    kernel_padding = []
    input_padding = []
    for size, stride in zip(kernel.shape[:2], strides, strict=True):
        leading = (size - stride) // 2
        trailing = size - stride - leading
        kernel_padding.append((-leading % stride, -trailing % stride))
        # -(-a // b) is ceiling division.
        input_padding.append((-(-leading // stride), -(-trailing // stride)))
    padded = jnp.pad(kernel, (*kernel_padding, (0, 0), (0, 0)))
    converted = _move_space_to_depth(padded.transpose(3, 0, 1, 2), strides)
    return converted.transpose(1, 2, 3, 0), (input_padding[0], input_padding[1])


def _make_adjoint_kernel(kernel: jax.Array, padding: Padding) -> tuple[jax.Array, Padding]:
    """Return the kernel and padding of the adjoint of :func:`_correlate_maps`."""
    return kernel[::-1, ::-1].swapaxes(2, 3), (padding[0][::-1], padding[1][::-1])


def _stack_shifts(x: jax.Array, axis: int, padding: Pair) -> jax.Array:
    """Concatenate, as channels, all shifts of the zero-padded ``x`` along ``axis``."""
    padded = jnp.pad(x, [padding if index == axis else (0, 0) for index in range(4)])
    length = x.shape[axis]
    shifts = [
        jax.lax.slice_in_dim(padded, start, start + length, axis=axis)
        for start in range(sum(padding) + 1)
    ]
    return jnp.concatenate(shifts, axis=-1)


def _extract_patches(x: jax.Array, padding: Padding) -> jax.Array:
    """Return each pixel's receptive field as its channels (im2col)."""
    return _stack_shifts(_stack_shifts(x, 2, padding[1]), 1, padding[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _correlate_maps(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Correlate ``x`` with ``kernel`` at stride 1, preserving the height and width."""
    kernel_height, kernel_width, n_inputs, n_outputs = kernel.shape
    if n_inputs == 1 or kernel_height == kernel_width == 1:
        return _extract_patches(x, padding) @ kernel.reshape(-1, n_outputs)
    if n_outputs == 1:
        _, height, width, _ = x.shape
        products = jnp.pad(x @ kernel.reshape(-1, n_inputs).T, ((0, 0), *padding, (0, 0)))
        return sum(
            products[:, i : i + height, j : j + width, i * kernel_width + j, None]
            for i in range(kernel_height)
            for j in range(kernel_width)
        )
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _compute_kernel_gradient(
    x: jax.Array, gradient: jax.Array, padding: Padding
) -> jax.Array:
    """Return the kernel's gradient, from shifted copies of ``x`` and ``gradient``."""
    n_inputs = x.shape[-1]
    n_outputs = gradient.shape[-1]
    kernel_height = sum(padding[0]) + 1
    kernel_width = sum(padding[1]) + 1
    if n_outputs == 1 < n_inputs:
        adjoint_padding = (padding[0][::-1], padding[1][::-1])
        adjoint_gradient = _compute_kernel_gradient(gradient, x, adjoint_padding)
        return _make_adjoint_kernel(adjoint_gradient, adjoint_padding)[0]
    if n_inputs == 1:
        patches = _extract_patches(x, padding)
        product = jnp.einsum("bhwi,bhwo->bio", patches, gradient).sum(axis=0)
        return product.reshape(kernel_height, kernel_width, n_inputs, n_outputs)
    # Shifting `x` horizontally and `gradient` vertically needs 6 copies for a 3x3 kernel,
    # where im2col needs 9.
    shifted_x = _stack_shifts(x, 2, padding[1])
    shifted_gradient = _stack_shifts(gradient, 1, padding[0][::-1])
    n_gradient_channels = shifted_gradient.shape[-1]
    if kernel_height == kernel_width == 1 or x.shape[1] * x.shape[2] < n_gradient_channels:
        flat_x = shifted_x.reshape(-1, shifted_x.shape[-1])
        product = flat_x.T @ shifted_gradient.reshape(-1, n_gradient_channels)
    else:
        # Multiply per sample: each product fits in the CPU cache, and is smaller than
        # `shifted_x` and `shifted_gradient`.
        product = jnp.einsum("bhwi,bhwo->bio", shifted_x, shifted_gradient).sum(axis=0)
    product = product.reshape(kernel_width, n_inputs, kernel_height, n_outputs)
    return product.transpose(2, 0, 1, 3)[::-1]


def _run_correlation_forward(
    x: jax.Array, kernel: jax.Array, padding: Padding
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _correlate_maps(x, kernel, padding), (x, kernel)


def _run_correlation_backward(
    padding: Padding, saved_inputs: tuple[jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the gradients of ``x`` and of ``kernel``; the latter in batch chunks."""
    x, kernel = saved_inputs
    kernel_height, kernel_width, n_inputs, n_outputs = kernel.shape
    n_chunks = 1
    if min(n_inputs, n_outputs) > 1 and kernel_height * kernel_width > 1:
        n_values = kernel_width * x.size + kernel_height * gradient.size
        while (
            n_values > 2 * TARGET_CHUNK_VALUES * n_chunks and len(x) % (2 * n_chunks) == 0
        ):
            n_chunks *= 2
    x_chunks = x.reshape(n_chunks, -1, *x.shape[1:])
    gradient_chunks = gradient.reshape(n_chunks, -1, *gradient.shape[1:])
    kernel_gradients = jax.lax.map(
        lambda chunk: _compute_kernel_gradient(chunk[0], chunk[1], padding),
        (x_chunks, gradient_chunks),
    )
    x_gradient = _correlate_maps(gradient, *_make_adjoint_kernel(kernel, padding))
    return x_gradient, kernel_gradients.sum(axis=0)


_correlate_maps.defvjp(_run_correlation_forward, _run_correlation_backward)
