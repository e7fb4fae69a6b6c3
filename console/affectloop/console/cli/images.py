"""The commands for images: building and searching a library, predicting saliency, and training the shipped models.

Each command imports its workflow when it runs, which keeps the start-up of all other commands short.
"""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from affectloop.console.cli.options import (
    ClusterOption,
    ConfigOption,
    JsonOption,
    handle_stop_signals,
    resolve_config_path,
    show_progress_bar,
)
from affectloop.console.output_streams import print_json, print_text
from affectloop.core.errors import SettingsError
from affectloop.retrieval import DEFAULT_VALENCE_WEIGHT

if TYPE_CHECKING:
    from affectloop.core.config.settings import Settings

_INTERRUPTED_EXIT_CODE = 130  # the shells' convention for SIGINT

app = typer.Typer()
train_app = typer.Typer(
    help="Train the saliency heads or the valence estimate on your own data.",
    epilog="Example: affectloop train valence oasis/images --norms oasis/OASIS.csv --out valence.npz",
    no_args_is_help=True,
)
app.add_typer(train_app, name="train")

ImageDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="PICTURES", help="A directory of images, with its subdirectories.")
]
LibraryOption = Annotated[
    str | None, typer.Option("--library", metavar="DIR", help="The library; retrieval.library if not given.")
]
DeviceOption = Annotated[
    Literal["auto", "cuda", "cpu"] | None, typer.Option("--device", help="retrieval.device if not given.")
]
_SALIENCY_MODELS_HELP = "casnet-resnet, casnet, either with n- in front, or an .onnx file."
SaliencyModelOption = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help=f"The saliency model: {_SALIENCY_MODELS_HELP}")
]
FixationsOption = Annotated[
    list[Path],
    typer.Option("--fixations", metavar="INPUT", help="A table of image, x and y; sessions; or EMOd's directory."),
]
PixelsPerDegreeOption = Annotated[
    float | None,
    typer.Option("--px-per-degree", min=1, help="A table's scale; 3% of an image's longer side if not given."),
]


def _load_settings_with_overrides(config_path: Path | None, **overrides: object) -> Settings:
    """Load the settings, with each of `overrides` that is not None replacing that key of the section `retrieval`.

    Passing `library`, even as None, declares that the command needs one: a `SettingsError` is raised if none is set.
    """
    from affectloop.console.loaders.settings_loader import load_checked_settings

    retrieval_overrides = {key: value for key, value in overrides.items() if value is not None}
    settings = load_checked_settings(resolve_config_path(config_path))
    settings = settings.apply_overrides({"retrieval": retrieval_overrides})
    if "library" in overrides and not settings.retrieval.library:
        raise SettingsError(
            "No library is named. Give its directory with --library, or as retrieval.library in lab.toml."
        )
    return settings


@app.command("index", epilog="Example: affectloop index oasis/images --library library --norms oasis/OASIS.csv")
def index_images(
    image_directory: ImageDirectoryArgument,
    library_option: LibraryOption = None,
    norms_path: Annotated[
        Path | None, typer.Option("--norms", metavar="FILE", help="A table of the images' valence and arousal.")
    ] = None,
    captions_path: Annotated[
        Path | None, typer.Option("--captions", metavar="FILE", help="A table of image and caption.")
    ] = None,
    saliency_model: SaliencyModelOption = None,
    device: DeviceOption = None,
    scheduler_address: ClusterOption = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Create an image library, or update it from a directory of images."""
    from affectloop.console.workflows.image_library import format_indexing_report
    from affectloop.core.dask_cluster import open_cluster
    from affectloop.retrieval import index_directory

    settings = _load_settings_with_overrides(
        config_path, library=library_option, saliency=saliency_model, device=device
    )
    library_directory = Path(settings.retrieval.library or "")
    with (
        open_cluster(scheduler_address) as cluster,
        handle_stop_signals() as stop_event,
        show_progress_bar("Indexing") as progress,
    ):
        report = index_directory(
            image_directory,
            library_directory,
            settings,
            norms_path=norms_path,
            captions_path=captions_path,
            progress=progress,
            stop_event=stop_event,
            cluster=cluster,
        )
    if as_json:
        print_json(report)
    else:
        print_text(format_indexing_report(report, library_directory))
    if not report.finished:
        raise typer.Exit(_INTERRUPTED_EXIT_CODE)


@app.command("search", epilog="Example: affectloop search --library library --image dog.jpg -k 5")
def search_library(
    library_option: LibraryOption = None,
    image: Annotated[
        str | None,
        typer.Option("--image", metavar="FILE", help="An image file, or the name of an image in the library."),
    ] = None,
    text: Annotated[str | None, typer.Option("--text", help="A text to compare with the captions.")] = None,
    valence: Annotated[float | None, typer.Option("--valence", help="The target valence, from -1 to 1.")] = None,
    result_count: Annotated[int, typer.Option("-k", metavar="N", help="The number of results.")] = 10,
    valence_weight: Annotated[
        float, typer.Option("--feeling", help="The weight of valence against similarity, from 0 to 1.")
    ] = DEFAULT_VALENCE_WEIGHT,
    participant_id: Annotated[
        str | None, typer.Option("--participant", metavar="ID", help="Count this participant's decoded trials.")
    ] = None,
    pooled: Annotated[bool, typer.Option("--pooled", help="Count all participants' decoded trials.")] = False,
    use_gaze: Annotated[bool, typer.Option("--gaze", help="Use the participant's fixations, not saliency.")] = False,
    ranker_names: Annotated[
        list[str] | None,
        typer.Option("--ranker", help="iaps, fnirs, image, text or saliency in place of the fusion; or several."),
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Search a library for images with similar content and valence."""
    from affectloop.console.workflows.image_library import format_search_results, resolve_query_image
    from affectloop.retrieval import OpenLibrary, Query

    settings = _load_settings_with_overrides(config_path, library=library_option, device=device).retrieval
    rankers = tuple(ranker_names or ["fusion"])
    with contextlib.closing(OpenLibrary(Path(settings.library or ""), settings)) as library:
        image_name, upload = resolve_query_image(image, library.get_searcher().library)
        query = Query(
            image=image_name,
            upload=upload,
            text=text,
            valence=valence,
            participant=participant_id,
            pooled=pooled,
            gaze=use_gaze,
            rankers=rankers,
            feeling=valence_weight,
            k=result_count,
        )
        search_results = library.search(query)
    if as_json:
        print_json(search_results)
    else:
        print_text(format_search_results(search_results))


@app.command("serve", epilog="Example: affectloop serve --library library --port 5660")
def serve_library(
    library_option: LibraryOption = None,
    port: Annotated[int | None, typer.Option("--port", help="retrieval.port if not given; 0 takes a free one.")] = None,
    device: DeviceOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Serve a library over HTTP, and store each session's decoded valence in it, until Ctrl-C."""
    from affectloop.console.workflows.image_library import run_library_service

    with handle_stop_signals() as stop_event:
        settings = _load_settings_with_overrides(config_path, library=library_option, port=port, device=device)
        run_library_service(settings, print_text, stop_event)


@app.command("learn", epilog="Example: affectloop learn sessions --library library")
def ingest_sessions(
    session_paths: Annotated[
        list[Path], typer.Argument(metavar="SESSION...", help="Sessions, or directories of them.")
    ],
    library_option: LibraryOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Store the decoded valence of recorded sessions in a library."""
    from affectloop.console.workflows.image_library import import_stored_sessions

    settings = _load_settings_with_overrides(config_path, library=library_option).retrieval
    summary = import_stored_sessions(session_paths, settings)
    print_text(summary)


@app.command("forget", epilog="Example: affectloop forget P01 --library library")
def delete_participant(
    participant_id: Annotated[str, typer.Argument(metavar="ID")],
    library_option: LibraryOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Erase a participant's data from a library."""
    from affectloop.retrieval import OpenLibrary

    settings = _load_settings_with_overrides(config_path, library=library_option).retrieval
    library_directory = Path(settings.library or "")
    with contextlib.closing(OpenLibrary(library_directory)) as library:
        spellings = library.get_searcher().participant_store.delete_participant(participant_id)
    print_text(
        f"{' and '.join(spellings)}'s data are erased from {library_directory}. Their session folders are not touched."
    )


@app.command("saliency", epilog="Example: affectloop saliency dog.jpg cat.png --out maps")
def export_saliency(
    image_paths: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Images, or directories of them.")],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="For each image's .png overlay and .npy map.")
    ],
    saliency_model: SaliencyModelOption = None,
    device: DeviceOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Predict where people will look in images, and write the saliency maps."""
    from affectloop.retrieval import export_saliency_maps

    with show_progress_bar("Saliency") as progress:
        settings = _load_settings_with_overrides(config_path, saliency=saliency_model, device=device).retrieval
        report = export_saliency_maps(image_paths, output_directory, settings, progress)
    print_text(f"Wrote the maps of {report.image_count:,} pictures to {output_directory}, on the {report.device}.")
    if report.error_messages:
        sys.exit("\n".join(report.error_messages))


@app.command(
    "score-saliency", epilog="Example: affectloop score-saliency osie/images --fixations osie/fixations.csv --held-out"
)
def score_saliency(
    image_directory: ImageDirectoryArgument,
    fixation_paths: FixationsOption,
    model_names: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME", help=f"Repeat for several: {_SALIENCY_MODELS_HELP}")
    ] = None,
    objects_path: Annotated[
        Path | None, typer.Option("--objects", metavar="FILE", help="Outlines, as for `affectloop gaze`.")
    ] = None,
    held_out_only: Annotated[
        bool, typer.Option("--held-out", help="Only the test set, which `train` does not use.")
    ] = False,
    px_per_degree: PixelsPerDegreeOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Score saliency models against fixations, and test whether they favour emotional objects."""
    from affectloop.console.workflows import saliency_evaluation
    from affectloop.retrieval import split_dataset

    settings = _load_settings_with_overrides(config_path, device=device).retrieval
    fixated_images, outlines = saliency_evaluation.read_fixation_dataset(
        image_directory, fixation_paths, objects_path, px_per_degree
    )
    selected_images = split_dataset(fixated_images).test if held_out_only else fixated_images
    model_names = model_names or [settings.saliency]
    with show_progress_bar("Scoring") as progress:
        scores = saliency_evaluation.score_models(selected_images, model_names, settings, outlines, progress)
    if as_json:
        print_json(scores)
    else:
        print_text(saliency_evaluation.format_saliency_scores(scores))


@train_app.command(
    "saliency", epilog="Example: affectloop train saliency osie/images --fixations osie/fixations.csv --out heads"
)
def train_saliency(
    image_directory: ImageDirectoryArgument,
    fixation_paths: FixationsOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="For the two heads, and the cached feature maps.")
    ],
    backbone_name: Annotated[
        Literal["resnet50", "vgg16"], typer.Option("--trunk", help="The backbone; CASNet's paper uses vgg16.")
    ] = "resnet50",
    epoch_count: Annotated[
        int | None, typer.Option("--epochs", min=1, max=1000, help="As many as for the shipped heads if not given.")
    ] = None,
    px_per_degree: PixelsPerDegreeOption = None,
    device: DeviceOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Train a saliency head with channel weighting and one without."""
    from affectloop.console.workflows import saliency_evaluation

    settings = _load_settings_with_overrides(config_path, device=device).retrieval
    fixated_images, _ = saliency_evaluation.read_fixation_dataset(image_directory, fixation_paths, None, px_per_degree)
    with show_progress_bar("Training") as progress:
        scores = saliency_evaluation.train_saliency_heads(
            fixated_images, backbone_name, epoch_count, output_directory, settings, progress
        )
    print_text(f"On the validation pictures:\n{saliency_evaluation.format_saliency_scores(scores)}")
    print_text("To use one, set retrieval.saliency in lab.toml to its file.")


@train_app.command(
    "valence", epilog="Example: affectloop train valence oasis/images --norms oasis/OASIS.csv --out valence.npz"
)
def train_valence(
    image_directory: ImageDirectoryArgument,
    norms_path: Annotated[Path, typer.Option("--norms", metavar="FILE", help="A table of the images' valence.")],
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE.npz", help="The model file to write.")],
    device: DeviceOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Train the model that estimates the valence of images without norms."""
    from affectloop.retrieval import train_valence_regression

    with show_progress_bar("Training") as progress:
        settings = _load_settings_with_overrides(config_path, device=device)
        summary = train_valence_regression(image_directory, norms_path, output_path, settings, progress)
        print_text(summary)
