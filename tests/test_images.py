import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from skcsen import (
    CompressiveSensor,
    OMPRecovery,
    blocks_to_image,
    dct_dictionary,
    image_to_blocks,
    recover_image,
    sense_image,
)

SHAPES = st.tuples(st.integers(1, 13), st.integers(1, 13))


@given(SHAPES, st.sampled_from([(), (1,), (3,)]), SHAPES)
def test_blocks_to_image_inverts_image_to_blocks(image_shape, channels, block_shape):
    image = np.random.default_rng(0).random(image_shape + channels)
    blocks = image_to_blocks(image, block_shape)
    assert_array_equal(blocks_to_image(blocks, image.shape, block_shape), image)


def test_image_to_blocks_uses_row_major_order():
    image = np.arange(60).reshape(6, 10)
    assert_array_equal(image_to_blocks(image, (3, 5))[1], image[:3, 5:].ravel())


def test_recover_image_restores_piecewise_constant_colour_image():
    colours = np.random.default_rng(0).integers(256, size=(3, 3, 3), dtype="uint8")
    image = colours.repeat(4, axis=0).repeat(6, axis=1)[:11, :17]
    sensor = CompressiveSensor(random_state=0).fit(image_to_blocks(image, (4, 6)))
    X = sense_image(sensor, image, (4, 6))
    solver = OMPRecovery(sensor.components_, dct_dictionary((4, 6))).fit(X)
    assert_allclose(recover_image(solver, X, image.shape, (4, 6)), image, atol=1e-9)
    with pytest.raises(ValueError, match="not square"):
        sense_image(sensor, image)
    with pytest.raises(ValueError, match="must have 9 blocks of 4x6"):
        recover_image(solver, X, (11, 17), (4, 6))
