"""Train the valence regression on a directory of rated images, for `affectloop train valence`."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from affectloop.core.config.settings import Settings
from affectloop.core.errors import ModelError
from affectloop.retrieval.library.indexing import index_directory
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.library.valence_regression import fit_valence_regression

_MIN_THEME_COUNT = 20


def train_valence_regression(
    image_directory: Path, norms_path: Path, output_path: Path, settings: Settings, progress: Callable[[int, int], None]
) -> str:
    """Index rated images into a temporary library, fit a valence model to them, and write it.

    Images with the same caption count as one theme in the cross-validation.

    Parameters
    ----------
    image_directory
        The images.
    norms_path
        The table of their valence.
    output_path
        The .npz file to write, which must not exist.
    settings
        The retrieval settings, and the scale and columns of the norms.
    progress
        Called after each image file with the number of files done and the number to read.

    Returns
    -------
    str
        A summary for the terminal, with the cross-validated correlation and error.

    Raises
    ------
    ModelError
        If `output_path` exists or cannot be written, there are too few themes, or all ratings are equal.
    """
    if output_path.exists() or not output_path.parent.is_dir():
        raise ModelError(f"{output_path} exists already, or its directory does not. Choose another --out.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        report = index_directory(image_directory, Path(temporary_directory), settings, norms_path, progress=progress)
        with contextlib.closing(LibrarySnapshot(Path(temporary_directory))) as library:
            rated_rows = np.flatnonzero(~np.isnan(library.valence))
            mean_pooled_features = library.mean_pooled_features.vectors[rated_rows]
            saliency_weighted_features = library.saliency_weighted_features.vectors[rated_rows]
            valence = library.valence[rated_rows]
            themes = [entry.caption.casefold() for entry in library.read_entries(rated_rows.tolist())]
        del library  # Windows cannot delete a file that is memory-mapped
    theme_count = len(set(themes))
    if theme_count < _MIN_THEME_COUNT or not np.ptp(valence):
        raise ModelError(
            f"Training needs images of at least {_MIN_THEME_COUNT} themes whose ratings are not all equal. "
            f"{norms_path} rates images of {theme_count} themes."
        )
    model, held_out_estimates = fit_valence_regression(
        mean_pooled_features, saliency_weighted_features, valence.astype(np.float64), themes
    )
    try:
        model.write(output_path)
    except OSError as error:
        raise ModelError(f"Cannot write {output_path}: {error.strerror}. Choose another --out.") from error
    correlation = np.corrcoef(held_out_estimates, valence)[0, 1]
    summary = (
        f"Wrote {output_path}, from {len(rated_rows):,} pictures of {theme_count:,} themes. On themes that it has not "
        f"seen, r = {correlation:.2f}, with an error of {model.error_sd:.2f} on the scale of -1 to 1. "
        "To use it for new libraries, set retrieval.valence in lab.toml."
    )
    return "\n".join([*report.notes, summary])
