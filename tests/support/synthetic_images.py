"""Synthetic images, saliency maps, libraries and decoded sessions."""

import numpy as np
from PIL import Image, ImageDraw

SENTENCES = ["a dog", "Two children laugh on a sunny beach.", "Ein Unfall, überall Glas!"]


def draw_disc_image(seed, size_px=(400, 300)):
    """Draw six discs of random position, size and colour. Different seeds give dissimilar images."""
    rng = np.random.default_rng(seed)
    background_colour = tuple(rng.integers(256, size=3).tolist())
    image = Image.new("RGB", size_px, background_colour)
    for x, y, radius, *colour in rng.random((6, 6)):
        centre_px = (x * image.width, y * image.height)
        radius_px = radius * min(size_px) / 4
        fill_colour = tuple(int(255 * component) for component in colour)
        ImageDraw.Draw(image).circle(centre_px, radius_px, fill=fill_colour)
    return image


def make_pattern_pixels(row_count=128, column_count=192):
    """Return RGB pixels from integer arithmetic, which do not depend on the version of any library."""
    y, x = np.mgrid[:row_count, :column_count]
    red = (x * y // 7) % 256
    green = (3 * x + y * y // 5) % 256
    blue = ((x // 16 + y // 16) % 2) * 200
    return np.stack([red, green, blue], axis=-1).astype(np.uint8)


def make_saliency_scoring_case():
    """Return a predicted density, the fixations on its image, the fixations on other images, and a baseline density."""
    y, x = np.mgrid[:120, :160]
    saliency = np.exp(-((x - 50) ** 2 + (y - 40) ** 2) / 900) + 0.4 * np.exp(-((x - 120) ** 2 + (y - 81.3) ** 2) / 300)
    indices = np.arange(40)
    points = np.column_stack([40 + indices * 37 % 83, 30 + indices * 23 % 57]).astype(float)
    other_image_points = np.column_stack([indices * 41 % 160, indices * 29 % 120]).astype(float)
    saliency = saliency + 0.01 + 1e-7 * x  # the slope breaks ties between symmetric pixels
    baseline = np.exp(-((x - 80) ** 2 + (y - 60) ** 2) / 5000)
    return saliency, points, other_image_points, baseline


def make_clustered_features(group_count, group_size, seed=0):
    """Return features by image name, such as "2-7.jpg" for image 7 of group 2. The images of a group are similar."""
    rng = np.random.default_rng(seed)
    centres = rng.lognormal(0, 1.5, (group_count, 2048))
    return {
        f"{group_index}-{image_index}.jpg": centres[group_index] * rng.lognormal(0, 0.6, 2048)
        for group_index in range(group_count)
        for image_index in range(group_size)
    }


def build_feature_library(library_directory, features, estimates=(), norms=()):
    """Build a library without running a network. A caption is the name's first character, with a random embedding."""
    from affectloop.retrieval.library.vector_index import FEATURE_CODEC
    from tests.support.image_libraries import build_synthetic_library

    vectors_by_name = {name: FEATURE_CODEC.encode(values) for name, values in features.items()}
    estimates = dict(estimates)
    images = ((name, vector, vector, name[0], estimates.get(name, 0.0)) for name, vector in vectors_by_name.items())

    def embed_captions(texts):
        return np.random.default_rng(0).normal(size=(len(texts), 384))

    return build_synthetic_library(library_directory, images, embed_captions, norms)


def make_decoded_session(
    participant_id, predictions, accuracy=1.0, session=None, calibration_trial_count=40, simulated=False, origin=None
):
    """Return the events of a session.

    It starts with labelled trials, decoded with `accuracy`, on an image that is in no library. An unlabelled trial
    follows for each image name and `p_positive` in `predictions`.
    """
    from affectloop.core.events import Session, Valence

    trials = []
    for trial_index in range(calibration_trial_count):
        is_positive = trial_index % 2 == 0
        is_correct = trial_index < accuracy * calibration_trial_count
        label = "positive" if is_positive else "negative"
        p_positive = 0.75 if is_positive == is_correct else 0.25
        trials.append({"image": "elsewhere.jpg", "label": label, "p_positive": p_positive})
    trials += [{"image": image, "p_positive": p_positive} for image, p_positive in predictions]

    session_fields = {"session": session or f"of-{participant_id}", "simulated": simulated}
    events = [Session(state="started", participant=participant_id, origin=origin, **session_fields)]
    for number, trial_fields in enumerate(trials, 1):
        events.append(Valence(trial=number, onset_s=number, model="adaptive", **trial_fields, **session_fields))
    return events
