"""Convert a saliency head's output to a fixation density at any size, and render it as a heat map over its image."""

import numpy as np
from PIL import Image

from affectloop.core.array_types import Float32Array

_HEAT_MAP_OPACITY = 0.55
# RGB stops with monotonically increasing lightness, so that the map is legible without colour vision.
_COLOUR_MAP = np.array([(20, 10, 60), (120, 30, 110), (220, 80, 60), (250, 170, 20), (255, 255, 170)])


def resize_map(values: Float32Array, size_px: tuple[int, int], use_area_average: bool = False) -> Float32Array:
    """Resize `values`, shape (row, column), to `size_px`, which is (width, height), bicubically or by area average."""
    resampling = Image.Resampling.BOX if use_area_average else Image.Resampling.BICUBIC
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size_px, resampling))


def compute_density(saliency: Float32Array, size_px: tuple[int, int] | None = None) -> Float32Array:
    """Convert the log density `saliency` to a density with a maximum of 1, resized to `size_px` if that is given."""
    log_density = resize_map(saliency, size_px) if size_px else saliency
    return np.asarray(np.exp(log_density - log_density.max()))


def render_overlay(image: Image.Image, saliency: Float32Array) -> Image.Image:
    """Blend the RGB `image` with a heat map of its log fixation density `saliency`, which may have any resolution."""
    density = compute_density(saliency, image.size)
    intensity = Image.fromarray((np.sqrt(density) * 255).astype(np.uint8))
    stop_intensities = np.linspace(0, 255, len(_COLOUR_MAP))
    bands = []
    for channel_stops in _COLOUR_MAP.T:
        lookup_table = np.interp(np.arange(256), stop_intensities, channel_stops).astype(int).tolist()
        bands.append(intensity.point(lookup_table))
    heat_map = Image.merge("RGB", bands)
    return Image.blend(image, heat_map, _HEAT_MAP_OPACITY)
