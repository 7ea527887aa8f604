import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from mapsam_runtime.sheets.orientation import Orientation


@given(tag=st.integers(1, 8), height=st.integers(1, 9), width=st.integers(1, 9))
def test_orientation_matches_pillow_and_is_invertible(tag, height, width):
    stored_image = np.arange(height * width, dtype=np.uint8).reshape(height, width)
    image, orientation = Image.fromarray(stored_image), Orientation(tag)
    image.getexif()[ExifTags.Base.Orientation] = tag
    expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(orientation.to_oriented(stored_image), expected)
    np.testing.assert_array_equal(orientation.to_stored(expected), stored_image)
    assert orientation.get_oriented_shape(stored_image.shape) == expected.shape

    pixel_centres = np.indices(expected.shape).reshape(2, -1).T[:, ::-1] + 0.5
    columns, rows = orientation.to_stored_points(pixel_centres, stored_image.shape).astype(int).T
    np.testing.assert_array_equal(stored_image[rows, columns], expected.ravel())
