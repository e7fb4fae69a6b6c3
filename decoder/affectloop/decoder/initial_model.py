"""Pooling the configured priors into the model file from which a session or an evaluation starts."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.config.settings import SHIPPED_PRIOR_NAME, DecoderSettings, SignalSettings
from affectloop.core.errors import ModelError
from affectloop.decoder.model_file import ModelFile, build_model_header
from affectloop.decoder.models.registry import load_model_definition
from affectloop.decoder.priors.montage_geometry import OptodePositions, get_optode_positions, project_onto_forehead

SHIPPED_PRIOR_PATH = Path(__file__).with_name("shipped") / "brite24.npz"


def load_initial_model(
    settings: DecoderSettings,
    channels: Sequence[str],
    signal: SignalSettings | None,
    positions_mm: OptodePositions | None = None,
) -> ModelFile:
    """Read the priors that `settings.priors` names, and pool their participants.

    Parameters
    ----------
    settings
        The decoder settings. No prior is read if `settings.model` does not use priors.
    channels
        The names of the signal's long channels.
    signal
        The preprocessing settings of the signal, or None if they are unknown.
    positions_mm
        The signal's optode positions. Without them, the geometry of the priors is not checked.

    Returns
    -------
    ModelFile
        The pooled participants, with the hyperparameters of the last prior. If the shipped prior is incompatible
        with the signal, it is skipped and `notes` gives the reason.

    Raises
    ------
    ModelError
        If a prior cannot be read, or if one other than the shipped prior is incompatible with the signal.
    """
    definition = load_model_definition(settings.model)
    header = build_model_header(channels, signal, positions_mm)
    prior_names = settings.priors if definition.uses_priors else ()
    prior_files = []
    notes = []
    for prior_name in dict.fromkeys(prior_names):
        is_shipped = prior_name == SHIPPED_PRIOR_NAME
        prior_file = _read_shipped_prior() if is_shipped else ModelFile.read(Path(prior_name))
        incompatibility = prior_file.header.describe_incompatibility(header)
        if incompatibility is None:
            prior_files.append(prior_file)
        elif is_shipped:
            notes.append(
                f"The shipped prior, for a Brite-24's 2×12 on the forehead, is not used, as {incompatibility}."
            )
        else:
            raise ModelError(
                f"The model {prior_name} does not fit this signal, as {incompatibility}. "
                "Remove it from decoder.priors, or create a compatible one with `affectloop calibrate`."
            )
    if prior_files:
        header = replace(
            header,
            source="; ".join(prior_file.header.source for prior_file in prior_files),
            simulated=any(prior_file.header.simulated for prior_file in prior_files),
            tuning=prior_files[-1].header.tuning,
        )
    participants = [participant for prior_file in prior_files for participant in prior_file.participants]
    return ModelFile(header, participants, notes)


def describe_initial_model(settings: DecoderSettings, model_file: ModelFile) -> str:
    """Return the session note that says which model `settings` selects and which prior `model_file` gives it."""
    definition = load_model_definition(settings.model)
    if not definition.uses_priors:
        return f"{definition.title} learns from nothing: it answers once it has two labelled trials of each kind."
    if model_file.participants:
        simulated_note = ", some of them simulated" if model_file.header.simulated else ""
        count_text = f"{len(model_file.participants)} participants{simulated_note}"
        description = f"{definition.title} starts from {count_text} ({model_file.header.source})."
    else:
        description = (
            f"{definition.title} has no prior, so it learns from nothing: it answers once it has two labelled trials "
            "of each kind. `affectloop calibrate` makes a prior from your sessions."
        )
    return " ".join([*model_file.notes, description])


def _read_shipped_prior() -> ModelFile:
    """Read the shipped prior and add its optode positions, which the feature table that it was fitted on lacks."""
    prior_file = ModelFile.read(SHIPPED_PRIOR_PATH)
    montage = build_brite24_layout().build_montage()
    positions_mm = project_onto_forehead(get_optode_positions(montage))
    header = replace(prior_file.header, positions_mm=positions_mm)
    return ModelFile(header, prior_file.participants)
