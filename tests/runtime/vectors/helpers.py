"""Input generators and wrappers for the vectorisation tests."""

import numpy as np
import rasterio.features
import shapely
from hypothesis import strategies as st
from scipy import ndimage

from mapsam_runtime.options import Postprocessing
from mapsam_runtime.vectors.layer import generate_batches, join_batches
from mapsam_runtime.vectors.strips import StripReader
from mapsam_runtime.vectors.types import VectorisationRequest


def vectorise_image(
    geometry_type, image, strip_height=None, stats=None, has_user_edits=False, **options
):
    """`image` is uint8 probabilities, or a mask whose foreground gets the probability 0.9."""
    probabilities_uint8 = image * np.uint8(230) if image.dtype == bool else image
    strips = np.array_split(probabilities_uint8, 3)
    reader = StripReader(image.shape, strips, strip_height, has_user_edits)
    request = VectorisationRequest("", "", geometry_type, stats, Postprocessing(**options))
    return join_batches(generate_batches(reader, request), geometry_type)


def rasterise_values(*layers, shape=(300, 400)):
    """Rasterise (geometry, uint8 probability) `layers` in order, over a background of 1."""
    return rasterio.features.rasterize(layers, shape, fill=1, dtype="uint8")


@st.composite
def generate_noise_mask(draw, max_size, sigmas):
    """Threshold Gaussian-filtered noise, so that 20 to 80 percent of the pixels are foreground."""
    shape = draw(st.tuples(st.integers(1, max_size), st.integers(1, max_size)))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    noise = ndimage.gaussian_filter(rng.random(shape), draw(st.sampled_from(sigmas)))
    return noise >= np.quantile(noise, draw(st.floats(0.2, 0.8)))


def get_node_degrees(lines):
    endpoints = [shapely.get_coordinates(shapely.get_point(lines, index)) for index in (0, -1)]
    return sorted(np.unique(np.concatenate(endpoints), axis=0, return_counts=True)[1].tolist())
