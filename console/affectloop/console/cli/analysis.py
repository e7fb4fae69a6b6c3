"""The commands that analyse finished sessions: `evaluate`, `calibrate`, `gaze`, `report` and `export`.

Each command imports its implementation when it runs, so that `--help` starts quickly.
"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from affectloop.console.cli.options import (
    ClusterOption,
    ConfigOption,
    InputPathsArgument,
    JsonOption,
    NegativeLabelsOption,
    PositiveLabelsOption,
)
from affectloop.console.output_streams import print_json, print_text
from affectloop.core.errors import SettingsError
from affectloop.decoder import MODEL_MODULES, check_model_name

app = typer.Typer()

SessionsArgument = Annotated[
    list[Path], typer.Argument(metavar="SESSION...", help="Session directories, or directories of them.")
]
_DEFAULT_PRIOR_PATH = Path("prior.npz")
_MODEL_METAVAR = f"<{'|'.join(MODEL_MODULES)}>"


def _check_model_option(name: str | None) -> str | None:
    """Return the value of `--model`, and report an unknown name as a usage error."""
    if name is not None:
        try:
            check_model_name(name)
        except SettingsError as error:
            raise typer.BadParameter(str(error)) from error
    return name


@app.command("evaluate", epilog="Example: affectloop evaluate sessions --protocol time")
def run_evaluate_command(
    input_paths: InputPathsArgument,
    model_name: Annotated[
        str | None,
        typer.Option("--model", metavar=_MODEL_METAVAR, callback=_check_model_option, help="Overrides decoder.model."),
    ] = None,
    protocol: Annotated[
        Literal["kfold", "time", "lopo"],
        typer.Option(
            "--protocol", help="10-fold within each participant; time order, as live; or leave one participant out."
        ),
    ] = "kfold",
    permutation_count: Annotated[
        int, typer.Option("--permutations", min=0, max=10000, help="Label permutations for the p-value.")
    ] = 1000,
    tuning_trial_count: Annotated[
        int, typer.Option("--tune", min=0, max=200, help="Hyperparameter sets to try, on the other participants.")
    ] = 0,
    offline: Annotated[bool, typer.Option("--offline", help="Also run the paper's offline MNE pipeline.")] = False,
    positive: PositiveLabelsOption = None,
    negative: NegativeLabelsOption = None,
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Score a model on held-out trials, as in the paper's Table 1."""
    from affectloop.console import scoring
    from affectloop.console.cli import evaluation_tables
    from affectloop.console.loaders.cohort import CohortReadOptions
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.core.dask_cluster import open_cluster
    from affectloop.decoder import EvaluationConfig

    model_name = model_name or load_checked_settings(config).decoder.model
    evaluation_config = EvaluationConfig(model_name, protocol, permutation_count, tuning_trial_count)
    read_options = CohortReadOptions(config, positive or (), negative or (), offline)
    with open_cluster(cluster) as dask_cluster:
        evaluation = scoring.evaluate_inputs(input_paths, evaluation_config, read_options, dask_cluster)
    if as_json:
        print_json(evaluation)
    else:
        evaluation_tables.print_evaluation(evaluation)


@app.command("calibrate", epilog="Example: affectloop calibrate sessions --out lab-prior.npz")
def run_calibrate_command(
    input_paths: InputPathsArgument,
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE.npz", help="The model file to write.")
    ] = _DEFAULT_PRIOR_PATH,
    positive: PositiveLabelsOption = None,
    negative: NegativeLabelsOption = None,
    config: ConfigOption = None,
) -> None:
    """Fit the lab's own prior for the adaptive model."""
    from affectloop.console import scoring
    from affectloop.console.loaders.cohort import CohortReadOptions
    from affectloop.console.loaders.settings_loader import load_checked_settings

    load_checked_settings(config)  # fail before any input is read
    read_options = CohortReadOptions(config, positive or (), negative or ())
    notes = scoring.calibrate(input_paths, output_path, read_options)
    print_text("\n".join(notes))


@app.command("gaze", epilog="Example: affectloop gaze sessions --objects outlines.csv --out maps")
def run_gaze_command(
    input_paths: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Sessions, or EMOd's directory.")],
    objects_path: Annotated[
        Path | None, typer.Option("--objects", metavar="FILE", help="Outlines: EMOd's file, or a table.")
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Where to write the fixation maps and object scores.")
    ] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Compute fixation maps, and test whether emotional objects attract gaze."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.console.workflows.gaze_analysis import analyse_gaze, format_gaze_analysis

    load_checked_settings(config)  # no setting is used, but an invalid file is still reported
    analysis = analyse_gaze(input_paths, objects_path, output_directory)
    if as_json:
        print_json(analysis)
    else:
        print_text(format_gaze_analysis(analysis))


@app.command("report", epilog="Example: affectloop report sessions --out cohort.html")
def run_report_command(
    session_paths: SessionsArgument,
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE.html", help="Only an earlier report is replaced.")
    ] = Path("report.html"),
    config: ConfigOption = None,
) -> None:
    """Write one self-contained HTML report on a session or a cohort."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.console.report import write_report

    load_checked_settings(config)  # the sessions' own settings are used, but an invalid file is still reported
    notes = write_report(session_paths, output_path)
    print_text("\n".join(notes))


@app.command("export", epilog="Example: affectloop export sessions --out bids")
def run_export_command(
    session_paths: SessionsArgument,
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory for the data set.")],
    config: ConfigOption = None,
) -> None:
    """Write sessions as BIDS with SNIRF, under pseudonyms."""
    from affectloop.console.export import describe_export, export_sessions
    from affectloop.console.loaders.settings_loader import load_checked_settings

    load_checked_settings(config)  # the sessions' own settings are used, but an invalid file is still reported
    exported_sessions = export_sessions(session_paths, output_directory)
    print_text(describe_export(exported_sessions, output_directory))
