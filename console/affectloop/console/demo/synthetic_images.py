"""Draw the demo's images and write their synthetic norms: twelve motifs, each from negative to positive valence.

Each image is a function of its random numbers, so reordering any draws changes the images.
"""

import colorsys
import csv
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

NORMS_FILE_NAME = "norms.csv"
_WIDTH_PX = 640
_HEIGHT_PX = 480
_MARGIN_PX = 70


class _Canvas:
    """An image being drawn, with a random base hue. A higher `valence` gives brighter, more saturated colours."""

    def __init__(self, valence: float, rng: np.random.Generator) -> None:
        self.valence = valence
        self.rng = rng
        self._hue = rng.random()
        self.image = Image.new("RGB", (_WIDTH_PX, _HEIGHT_PX), self.sample_colour(0.35))
        self.draw = ImageDraw.Draw(self.image)

    def sample_colour(self, brightness: float = 1.0) -> tuple[int, ...]:
        """Return an RGB colour with a random hue near the base hue, and its value scaled by `brightness`."""
        hue = (self._hue + self.rng.uniform(0, 0.25)) % 1
        pleasantness = (self.valence + 1) / 2
        saturation = 0.2 + 0.6 * pleasantness
        value = brightness * (0.6 + 0.4 * pleasantness)
        return tuple(int(255 * component) for component in colorsys.hsv_to_rgb(hue, saturation, value))

    def sample_positions(self, count: int) -> list[tuple[float, float]]:
        """Return `count` random (x, y) positions that are at least `_MARGIN_PX` from the edges."""
        upper_bounds = (_WIDTH_PX - _MARGIN_PX, _HEIGHT_PX - _MARGIN_PX)
        positions = self.rng.uniform(_MARGIN_PX, upper_bounds, (count, 2))
        return [(x, y) for x, y in positions.tolist()]


def _draw_hills(canvas: _Canvas) -> None:
    sun_x = canvas.rng.uniform(120, 520)
    canvas.draw.circle((sun_x, 120), 60, canvas.sample_colour())
    for baseline_y in (260, 330, 400):
        phase = canvas.rng.uniform(0, 6)
        ridge_points = [(x, baseline_y + 35 * math.sin(x / 90 + phase)) for x in range(0, _WIDTH_PX + 1, 8)]
        corners = [*ridge_points, (_WIDTH_PX, _HEIGHT_PX), (0, _HEIGHT_PX)]
        canvas.draw.polygon(corners, canvas.sample_colour(baseline_y / 500))


def _draw_faces(canvas: _Canvas) -> None:
    for x, y in canvas.sample_positions(2):
        canvas.draw.circle((x, y), 110, canvas.sample_colour(), "black", 5)
        for eye_offset_px in (-40, 40):
            canvas.draw.circle((x + eye_offset_px, y - 28), 14, "black")
        mouth_points = [(x + 55 * t, y + 50 + 35 * canvas.valence * (0.5 - t * t)) for t in np.linspace(-1, 1, 15)]
        canvas.draw.line(mouth_points, "black", 8, "curve")


def _draw_flowers(canvas: _Canvas) -> None:
    for x, y in canvas.sample_positions(6):
        canvas.draw.line([(x, y), (x, _HEIGHT_PX)], canvas.sample_colour(0.6), 6)
        petal_colour = canvas.sample_colour()
        for angle in np.linspace(0, 2 * math.pi, 8, endpoint=False):
            canvas.draw.circle((x + 36 * math.cos(angle), y + 36 * math.sin(angle)), 17, petal_colour)
        canvas.draw.circle((x, y), 18, "black")


def _draw_skyline(canvas: _Canvas) -> None:
    for left in range(10, _WIDTH_PX - 60, 80):
        top = int(canvas.rng.integers(60, 300))
        canvas.draw.rectangle((left, top, left + 68, _HEIGHT_PX), "black")
        for x in range(left + 8, left + 60, 20):
            for y in range(top + 10, _HEIGHT_PX - 20, 28):
                window_brightness = canvas.rng.random()
                canvas.draw.rectangle((x, y, x + 11, y + 16), canvas.sample_colour(window_brightness))


def _draw_forest(canvas: _Canvas) -> None:
    positions = canvas.sample_positions(14)
    positions.sort(key=lambda position: position[1])  # by y, so that nearer trees cover farther ones
    for x, y in positions:
        for tier in (2, 1, 0):
            bounding_circle = (x, y + 30 * tier, 30 + 12 * tier)
            canvas.draw.regular_polygon(bounding_circle, 3, fill=canvas.sample_colour(0.9), outline="black")


def _draw_waves(canvas: _Canvas) -> None:
    px_per_radian = canvas.rng.uniform(18, 30)
    for baseline_y in range(0, _HEIGHT_PX + 30, 30):
        points = [(x, baseline_y + 12 * math.sin(x / px_per_radian)) for x in range(0, _WIDTH_PX + 1, 4)]
        canvas.draw.line(points, canvas.sample_colour(), 10, "curve")


def _draw_spiral(canvas: _Canvas) -> None:
    x, y = canvas.rng.uniform((240, 180), (400, 300))
    points = [(x + 6 * t * math.cos(t), y + 6 * t * math.sin(t)) for t in np.linspace(0, 60, 900)]
    canvas.draw.line(points, canvas.sample_colour(), 14, "curve")


def _draw_tiles(canvas: _Canvas) -> None:
    tile_size_px = int(canvas.rng.integers(50, 80))
    for column, row in np.ndindex(_WIDTH_PX // tile_size_px + 1, _HEIGHT_PX // tile_size_px + 1):
        box = column * tile_size_px, row * tile_size_px, (column + 1) * tile_size_px, (row + 1) * tile_size_px
        colour = canvas.sample_colour() if (column + row) % 2 else "black"
        canvas.draw.rectangle(box, colour)


def _draw_bubbles(canvas: _Canvas) -> None:
    for position in canvas.sample_positions(30):
        radius_px = canvas.rng.uniform(15, 70)
        canvas.draw.circle(position, radius_px, outline=canvas.sample_colour(), width=4)


def _draw_rays(canvas: _Canvas) -> None:
    [(x, y)] = canvas.sample_positions(1)
    for angle in range(0, 360, 15):
        canvas.draw.pieslice((x - 900, y - 900, x + 900, y + 900), angle, angle + 7, canvas.sample_colour())


def _draw_maze(canvas: _Canvas) -> None:
    colour = canvas.sample_colour()
    cell_size_px = 32
    for column, row in np.ndindex(_WIDTH_PX // cell_size_px, _HEIGHT_PX // cell_size_px):
        x = column * cell_size_px
        y = row * cell_size_px
        is_horizontal = canvas.rng.random() < 0.5
        wall_end = (x + cell_size_px, y) if is_horizontal else (x, y + cell_size_px)
        canvas.draw.line([(x, y), wall_end], colour, 7)


def _draw_clock(canvas: _Canvas) -> None:
    x, y = canvas.rng.uniform((240, 220), (400, 260))
    canvas.draw.circle((x, y), 200, canvas.sample_colour(), "black", 10)
    for hour in range(1, 13):
        position = x + 160 * math.sin(hour * math.pi / 6), y - 160 * math.cos(hour * math.pi / 6)
        canvas.draw.text(position, str(hour), "black", anchor="mm", font_size=42)
    hand_angles = canvas.rng.uniform(0, 2 * math.pi, 2)
    for hand_length_px, angle in zip((85, 130), hand_angles, strict=True):
        hand_end = (x + hand_length_px * math.sin(angle), y + hand_length_px * math.cos(angle))
        canvas.draw.line([(x, y), hand_end], "black", 9)


# The keys are stored in file names and captions, and each entry's index seeds its images.
MOTIF_RENDERERS = {
    "hills": _draw_hills,
    "faces": _draw_faces,
    "flowers": _draw_flowers,
    "skyline": _draw_skyline,
    "forest": _draw_forest,
    "waves": _draw_waves,
    "spiral": _draw_spiral,
    "tiles": _draw_tiles,
    "bubbles": _draw_bubbles,
    "rays": _draw_rays,
    "maze": _draw_maze,
    "clock": _draw_clock,
}


def write_synthetic_images(directory: Path, images_per_motif: int) -> None:
    """Write `images_per_motif` PNG files of each motif to `directory`, and then their norms, from -1 to 1.

    The norms file is written last, so its existence means that the set is complete.
    """
    directory.mkdir(parents=True, exist_ok=True)
    rows: list[tuple[object, ...]] = [("image", "valence", "arousal", "description")]
    for motif_index, (motif_name, draw_motif) in enumerate(MOTIF_RENDERERS.items()):
        for image_index in range(images_per_motif):
            rng = np.random.default_rng([motif_index, image_index])
            valence = -0.7 + 1.4 * (image_index + rng.random()) / images_per_motif
            canvas = _Canvas(valence, rng)
            draw_motif(canvas)
            file_name = f"simulated-{motif_name}-{image_index + 1:02}.png"
            canvas.image.save(directory / file_name, compress_level=1)
            arousal_sign = -1 if (motif_index + image_index) % 2 else 1
            arousal = rng.uniform(0.05, 0.7) * arousal_sign
            mood = "bright" if valence > 0 else "gloomy"
            caption = f"{mood} {motif_name}"
            rows.append((file_name, f"{valence:.3f}", f"{arousal:.3f}", caption))
    with (directory / NORMS_FILE_NAME).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
