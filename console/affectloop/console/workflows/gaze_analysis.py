"""`affectloop gaze`: compute fixation maps and objects' attention scores, for sessions or the EMOd data set."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from PIL import Image
from rich.table import Table

from affectloop.console.table_rendering import render_table
from affectloop.core.errors import SessionError, TableError
from affectloop.core.images.fixations import ImageFixations
from affectloop.core.images.image_names import normalize_image_name
from affectloop.core.session.csv_writers import escape_formula
from affectloop.core.session.directory import check_directory_unused, list_session_directories, read_session_info
from affectloop.stimulus import (
    EMOD_FIXATIONS_FILE_NAME,
    EMOD_OUTLINES_FILE_NAME,
    FIRST_FIXATION_COUNT,
    AnovaTerm,
    AttentionSummary,
    ObjectOutline,
    ObjectScore,
    SentimentEffects,
    TukeyContrast,
    compute_cell_size_px,
    compute_image_fixation_map,
    compute_sentiment_effects,
    match_outlines,
    read_emod_fixations,
    read_session_fixations,
    score_objects,
)

_MAX_LISTED_IMAGE_COUNT = 8


class GazeAnalysis(msgspec.Struct):
    """The result of a gaze analysis. The field names are the keys of `--json`.

    Attributes
    ----------
    pictures, fixations, objects
        The numbers of images with fixations, of fixations, and of scored objects.
    simulated
        Whether any of the sessions was simulated.
    unseen
        The normalised names of the outlined images that have no fixations.
    effects
        The statistics by sentiment, or None without outlines.
    """

    pictures: int
    fixations: int
    objects: int
    simulated: bool
    unseen: list[str]
    effects: SentimentEffects | None


class GazeInputs(NamedTuple):
    """The input of a gaze analysis.

    Attributes
    ----------
    image_fixations
        The fixations on each image.
    outlines_path
        The file of object outlines, or None if there is none.
    is_simulated
        Whether any of the sessions was simulated.
    """

    image_fixations: list[ImageFixations]
    outlines_path: Path | None
    is_simulated: bool


def load_gaze_inputs(input_paths: Sequence[Path], outlines_path_override: Path | None) -> GazeInputs:
    """Read the fixations of sessions or of EMOd.

    Parameters
    ----------
    input_paths
        Session directories, directories that contain sessions, or only EMOd's directory.
    outlines_path_override
        A file of object outlines. With None, EMOd uses its own, and sessions have none.

    Raises
    ------
    SessionError
        If the sessions have no fixations.
    """
    if len(input_paths) == 1 and (input_paths[0] / EMOD_FIXATIONS_FILE_NAME).is_file():
        emod_directory = input_paths[0]
        outlines_path = outlines_path_override or emod_directory / EMOD_OUTLINES_FILE_NAME
        fixations_per_image = read_emod_fixations(emod_directory / EMOD_FIXATIONS_FILE_NAME)
        return GazeInputs(fixations_per_image, outlines_path, is_simulated=False)
    session_directories = list_session_directories(input_paths)
    simulated_flags = [read_session_info(directory).simulated for directory in session_directories]
    fixations_per_image = read_session_fixations(session_directories)
    if not fixations_per_image:
        raise SessionError("These sessions have no fixations. Present with tracker.kind set in lab.toml.")
    return GazeInputs(fixations_per_image, outlines_path_override, is_simulated=any(simulated_flags))


def analyse_gaze(
    input_paths: Sequence[Path], outlines_path: Path | None = None, output_directory: Path | None = None
) -> GazeAnalysis:
    """Count the fixations and, if there are outlines, compare the objects' attention by sentiment.

    Parameters
    ----------
    input_paths
        Session directories, directories that contain sessions, or only EMOd's directory.
    outlines_path
        A file of object outlines. With None, EMOd uses its own, and sessions have none.
    output_directory
        An unused directory for each image's fixation map and for objects.csv. With None, nothing is written.

    Raises
    ------
    SessionError
        If the sessions have no fixations, or `output_directory` cannot be written.
    TableError
        If the outline file is invalid, or has no object in any image that has fixations.
    """
    if output_directory:
        check_directory_unused(output_directory)
    inputs = load_gaze_inputs(input_paths, outlines_path)
    fixations_per_image = inputs.image_fixations
    scores: list[ObjectScore] = []
    unviewed_keys: list[str] = []
    if inputs.outlines_path:
        image_names = [image_fixations.image for image_fixations in fixations_per_image]
        outlines = match_outlines(inputs.outlines_path, image_names)
        unviewed_keys = sorted({normalize_image_name(name) for name in outlines.unmatched_names})
        scores = _score_images(fixations_per_image, outlines.outlines_by_key)
        if not scores:
            raise TableError(
                f'{inputs.outlines_path} outlines nothing in the images that were seen, such as "{image_names[0]}".'
            )
    if output_directory:
        _write_results(output_directory, fixations_per_image, scores)
    return GazeAnalysis(
        pictures=len(fixations_per_image),
        fixations=sum(_count_fixations(image_fixations) for image_fixations in fixations_per_image),
        objects=len(scores),
        simulated=inputs.is_simulated,
        unseen=unviewed_keys,
        effects=compute_sentiment_effects(scores) if scores else None,
    )


def _score_images(
    fixations_per_image: list[ImageFixations], outlines_by_key: dict[str, list[ObjectOutline]]
) -> list[ObjectScore]:
    """Return the scores of the objects in all images. `outlines_by_key` is keyed by normalised image name."""
    scores = []
    for image_fixations in fixations_per_image:
        outlines = outlines_by_key.get(normalize_image_name(image_fixations.image), [])
        scores += score_objects(image_fixations, outlines)
    return scores


def _count_fixations(image_fixations: ImageFixations) -> int:
    return sum(len(viewing) for viewing in image_fixations.viewings)


def _write_results(
    output_directory: Path, fixations_per_image: list[ImageFixations], scores: list[ObjectScore]
) -> None:
    """Write each image's fixation map, and objects.csv. Raise SessionError if that fails."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        for image_fixations in fixations_per_image:
            _write_fixation_map(output_directory, image_fixations)
        _write_object_scores(output_directory / "objects.csv", scores)
    except OSError as error:
        raise SessionError(f"Cannot write to {output_directory}: {error.strerror}. Choose another --out.") from error


def _write_fixation_map(output_directory: Path, image_fixations: ImageFixations) -> None:
    """Write an image's fixation map as a float32 .npy file and as a greyscale .png file."""
    # With the colon of a drive letter, the path would be outside output_directory.
    stem = normalize_image_name(image_fixations.image).replace(":", "")
    density = compute_image_fixation_map(image_fixations, compute_cell_size_px(image_fixations))
    (output_directory / stem).parent.mkdir(parents=True, exist_ok=True)
    np.save(output_directory / f"{stem}.npy", density.astype(np.float32))
    grey_levels = (density * 255).round().astype(np.uint8)
    Image.fromarray(grey_levels).save(output_directory / f"{stem}.png")


def _write_object_scores(path: Path, scores: list[ObjectScore]) -> None:
    fixation_columns = [f"fixation_{number}" for number in range(1, FIRST_FIXATION_COUNT + 1)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "name", "sentiment", "category", "attention", *fixation_columns])
        for score in scores:
            text_cells = [escape_formula(text) for text in (score.image, score.name, score.sentiment, score.category)]
            writer.writerow([*text_cells, score.attention, *score.first_fixation_fractions])


def format_gaze_analysis(analysis: GazeAnalysis) -> str:
    """Return `analysis` as the text that `affectloop gaze` prints."""
    lines = [f"{analysis.fixations:,} fixations on {analysis.pictures:,} pictures, with {analysis.objects:,} objects."]
    if analysis.simulated:
        lines.append("From sessions with a SIMULATED signal.")
    if analysis.unseen:
        listed_names = ", ".join(analysis.unseen[:_MAX_LISTED_IMAGE_COUNT])
        if len(analysis.unseen) > _MAX_LISTED_IMAGE_COUNT:
            listed_names += ", ..."
        lines.append(f"{len(analysis.unseen)} outlined pictures have no fixations: {listed_names}")
    if analysis.effects:
        lines.append(format_sentiment_effects(analysis.effects))
    else:
        lines.append("Give --objects for attention scores, and --out for the maps.")
    return "\n".join(lines)


def format_sentiment_effects(sentiment_effects: SentimentEffects) -> str:
    """Return a plain-text table for each statistic in `sentiment_effects`, each after an empty line."""
    attention_rows = [
        [name, _format_mean(group), f"({group.objects} objects)"] for name, group in sentiment_effects.attention.items()
    ]
    anova_rows = [[name, _format_f_test(term)] for name, term in sentiment_effects.anova.items()]
    tukey_rows = [[name, _format_contrast(contrast)] for name, contrast in sentiment_effects.tukey.items()]
    first_fixation_rows = [
        [name, *_format_fractions(fractions)] for name, fractions in sentiment_effects.first_fixations.items()
    ]
    rows_by_title = {
        "Attention score, with its standard error": attention_rows,
        "ANOVA": anova_rows,
        "Tukey tests, with 95% intervals": tukey_rows,
        "Share of fixations 1 to 6, in pictures with 3 to 6 objects": first_fixation_rows,
    }
    return "\n".join(f"\n{title}\n{_format_table(rows)}" for title, rows in rows_by_title.items() if rows)


def _format_fractions(fractions: list[float]) -> list[str]:
    return [f"{fraction:.2f}" for fraction in fractions]


def _format_mean(group: AttentionSummary) -> str:
    """Return the mean of `group`, with its standard error unless that is 0 or undefined."""
    if not group.se:
        return f"{group.mean:.3f}"
    return f"{group.mean:.3f} ±{group.se:.3f}"


def _format_f_test(effect: AnovaTerm) -> str:
    return f"F{effect.df} = {effect.f:.2f}, {_format_p_value(effect.p)}"


def _format_contrast(contrast: TukeyContrast) -> str:
    lower, upper = contrast.interval
    return f"{contrast.difference:+.3f} ({lower:+.3f} to {upper:+.3f}), {_format_p_value(contrast.p)}"


def _format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def _format_table(rows: list[list[str]]) -> str:
    """Return `rows` as left-aligned columns of plain text, with two spaces before each column."""
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*row)
    return render_table(table)
