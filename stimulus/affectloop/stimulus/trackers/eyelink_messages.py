"""Build the messages in an EyeLink's data file from which SR Research's Data Viewer reconstructs each trial."""

from affectloop.core.events import PlannedTrial, Viewing
from affectloop.stimulus.interfaces import ImagePlacement

MAX_MESSAGE_LENGTH = 120  # an EDF message holds 128 characters, and may get a time offset as a prefix
_MISSING_VALUE = "."


def build_trial_start_messages(trial: int) -> list[str]:
    """Return the messages that begin the trial with the number `trial`."""
    return [f"TRIALID {trial}"]


def build_image_onset_messages(
    planned_trial: PlannedTrial, placement: ImagePlacement, screen_size_px: tuple[int, int]
) -> list[str]:
    """Return the messages that mark the onset of the trial's image, and give its centre and displayed size."""
    screen_width_px, screen_height_px = screen_size_px
    image_width_px, image_height_px = placement.displayed_size_px
    geometry_text = f"{screen_width_px // 2} {screen_height_px // 2} {image_width_px} {image_height_px}"
    return ["picture_onset", _format_message("!V IMGLOAD CENTER", planned_trial.image, geometry_text)]


def build_image_offset_messages() -> list[str]:
    """Return the messages that mark an image's offset."""
    return ["picture_offset"]


def build_trial_end_messages(planned_trial: PlannedTrial, viewing: Viewing) -> list[str]:
    """Return the messages that give the trial's variables, and end it.

    The result code is always 0, because Data Viewer drops other trials. The variable `ending` has the real outcome.
    """
    trial_variables = {
        "trial": viewing.trial,
        "image": planned_trial.image,
        "label": planned_trial.label,
        "arousal": planned_trial.arousal,
        "ending": viewing.ending,
        "rating": viewing.rating,
    }
    variable_messages = [
        _format_message(f"!V TRIAL_VAR {name}", value or _MISSING_VALUE) for name, value in trial_variables.items()
    ]
    return [*variable_messages, "TRIAL_RESULT 0"]


def _format_message(prefix: str, text: object = "", suffix: str = "") -> str:
    """Join the three parts, with `text` reduced to one line of ASCII and truncated to fit `MAX_MESSAGE_LENGTH`."""
    single_line = " ".join(str(text).split())
    ascii_text = single_line.encode("ascii", "replace").decode()
    max_text_length = MAX_MESSAGE_LENGTH - len(prefix) - len(suffix) - 2  # two separating spaces
    return f"{prefix} {ascii_text[:max_text_length]} {suffix}".strip()
