"""Compare the detected fixations with an EyeLink's own and with synthetic ones, and analyse the gaze in EMOd."""

import numpy as np

from affectloop.console.workflows.gaze_analysis import analyse_gaze, format_gaze_analysis
from benchmarks.harness import print_header, print_row
from tests.support.fixation_scores import compare_fixations, compute_synthetic_f1, read_edf_recording
from tests.support.paths import DATA_DIRECTORY


def parse_asc_coordinate(cell):
    return np.nan if cell == "." else float(cell)


def read_asc_recording(path, eye):
    """Return an ASC file's samples (time, x, y) and fixations (start, end, x, y) of `eye`, and its pixels per degree.

    `eye` is "L" for the left or the only eye, and "R" for the right of two. Times are in seconds.
    """
    rows = [line.split() for line in path.read_text("latin-1").splitlines() if line.strip()]
    x_column = 4 if eye == "R" else 1
    samples = []
    reference_fixations = []
    for row in rows:
        if row[0].isdigit():
            time_s = float(row[0]) / 1000
            samples.append([time_s, parse_asc_coordinate(row[x_column]), parse_asc_coordinate(row[x_column + 1])])
        elif row[:2] == ["EFIX", eye]:
            start_ms, end_ms, _, x, y = row[2:7]
            reference_fixations.append([float(start_ms) / 1000, float(end_ms) / 1000, float(x), float(y)])
    end_row = next(row for row in rows if row[0] == "END")
    px_per_degree = float(end_row[-2])  # the row ends with the horizontal and the vertical resolution
    return np.array(samples), np.array(reference_fixations), px_per_degree


def print_synthetic_table():
    noise_levels_deg = (0.02, 0.1, 0.2, 0.5)
    print_header("F1 on synthetic gaze", *(f"{noise_deg}° of noise" for noise_deg in noise_levels_deg))
    for rate_hz in (30, 60, 120, 250, 1000, 2000):
        scores = [compute_synthetic_f1(rate_hz, noise_deg, range(1000, 1010)) for noise_deg in noise_levels_deg]
        print_row(f"{rate_hz:,} Hz", *(f"{score:.2f}" for score in scores))


def print_recordings_table():
    formats_directory = DATA_DIRECTORY / "formats"
    samples, reference_fixations, px_per_degree = read_edf_recording(formats_directory / "eyelink.edf")
    recordings = {
        "eyelink.edf, 125 s": (samples, reference_fixations, px_per_degree),
        "The same at 250 Hz": (samples[::4], reference_fixations, px_per_degree),
        "The same at 60 Hz": (samples[::17], reference_fixations, px_per_degree),
        "The same at 30 Hz": (samples[::33], reference_fixations, px_per_degree),
        "eyelink-binocular.asc, left": read_asc_recording(formats_directory / "eyelink-binocular.asc", "L"),
        "eyelink-binocular.asc, right": read_asc_recording(formats_directory / "eyelink-binocular.asc", "R"),
        "eyelink-monocular.asc": read_asc_recording(formats_directory / "eyelink-monocular.asc", "L"),
    }
    print("| Recording | Samples | Tracker's | Ours | Matched | Samples agreeing | Kappa | Edges | Place |")
    print("|---|---|---|---|---|---|---|---|---|")
    row_template = (
        "{reference_count} | {detected_count} | {matched} | {samples:.1%} | {kappa:.2f} | {edges_ms:.0f} ms | "
        "{position_error_deg:.3f}°"
    )
    for name, (samples, reference_fixations, px_per_degree) in recordings.items():
        comparison = compare_fixations(samples, reference_fixations, px_per_degree)
        print_row(name, f"{len(samples):,}", row_template.format(**comparison))


def main():
    print_recordings_table()
    print_synthetic_table()
    analysis = analyse_gaze([DATA_DIRECTORY / "emod"])
    print(f"\n```\n{format_gaze_analysis(analysis)}\n```")


if __name__ == "__main__":
    main()
