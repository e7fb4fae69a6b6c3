"""An EyeLink's camera image, assembled from the lines of palette indices that pylink delivers."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

OVERLAY_SIZE = (192, 160)  # the coordinate range of pylink's cross-hairs and pointer, at any image resolution


class CameraImage:
    """Collect the lines of a frame, and draw cross-hairs on it.

    Attributes
    ----------
    frame
        The latest complete frame, in RGB.
    """

    def __init__(self) -> None:
        self.frame = Image.new("RGB", OVERLAY_SIZE)
        self._palette = np.zeros((1, 3), np.uint8)
        self._indices = np.zeros((0, 0), np.uint8)

    def set_palette(self, red: Sequence[int], green: Sequence[int], blue: Sequence[int]) -> None:
        """Set each palette index's colour components, from 0 to 255."""
        colours = list(zip(red, green, blue, strict=True))
        self._palette = np.array(colours).astype(np.uint8)

    def add_line(self, width: int, line_number: int, line_count: int, indices: Sequence[int]) -> bool:
        """Store the line with `line_number`, counted from 1. Return whether it completed a frame."""
        if self._indices.shape != (line_count, width):
            self._indices = np.zeros((line_count, width), np.uint8)
        self._indices[line_number - 1] = np.fromiter(indices, np.int64, width)
        if line_number < line_count:
            return False
        self.frame = Image.fromarray(self._palette.take(self._indices, axis=0, mode="clip"))
        return True

    def draw_line(self, start: tuple[float, float], end: tuple[float, float], colour: str) -> None:
        """Draw a line between two points in the range of `OVERLAY_SIZE`."""
        ImageDraw.Draw(self.frame).line([self._scale_point(start), self._scale_point(end)], colour)

    def draw_lozenge(self, top_left: tuple[float, float], size: tuple[float, float], colour: str) -> None:
        """Draw a box with semicircular ends, in the range of `OVERLAY_SIZE`."""
        left, top = self._scale_point(top_left)
        width, height = self._scale_point(size)
        if min(width, height) > 0:
            box = (left, top, left + width, top + height)
            ImageDraw.Draw(self.frame).rounded_rectangle(box, min(width, height) // 2, outline=colour)

    def _scale_point(self, point: tuple[float, float]) -> tuple[int, int]:
        """Convert `point` from the range of `OVERLAY_SIZE` to the frame's pixels."""
        x, y = point
        overlay_width, overlay_height = OVERLAY_SIZE
        return round(x * self.frame.width / overlay_width), round(y * self.frame.height / overlay_height)
