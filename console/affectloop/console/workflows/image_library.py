"""The workflows of `affectloop serve`, `learn` and `search`, and the terminal output of `index` and `search`."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from affectloop.core.config.settings import RetrievalSettings, Settings
from affectloop.core.errors import ImageError
from affectloop.core.io.terminal_text import escape_control_characters
from affectloop.retrieval import MAX_UPLOAD_BYTES, LibrarySnapshot, OpenLibrary, Results

if TYPE_CHECKING:
    from affectloop.retrieval import IndexingReport

_MAX_LISTED_ITEMS = 20
_MAX_CAPTION_LENGTH = 60
_STOP_POLL_INTERVAL_S = 0.2  # on Windows, Ctrl-C does not interrupt a wait without a timeout


def run_library_service(settings: Settings, print_status: Callable[[str], None], stop_event: threading.Event) -> None:
    """Serve a library over HTTP, and store in it the decoded trials of every session on the bus.

    Parameters
    ----------
    settings
        The library, the address to listen on, the bus's address and the keys.
    print_status
        Prints a line for the operator.
    stop_event
        Stops the service when it is set.
    """
    # These load the web server and ONNX Runtime, which a search by name does not need.
    from affectloop.console.web import http_server
    from affectloop.retrieval import IngestWorker, create_retrieval_app

    retrieval_settings = settings.retrieval
    with contextlib.ExitStack() as cleanup:
        library = OpenLibrary(Path(retrieval_settings.library or ""), retrieval_settings)
        cleanup.callback(library.close)
        listener = http_server.open_listener(
            retrieval_settings.host, retrieval_settings.port, settings.access.keys, "retrieval"
        )
        cleanup.callback(listener.socket.close)
        searcher = library.get_searcher()
        provider = searcher.image_encoder.provider  # loads the networks before the first request
        worker = IngestWorker(library.get_searcher, settings)
        worker.start()
        cleanup.callback(worker.close)
        app = create_retrieval_app(library, worker)
        cleanup.enter_context(http_server.serve_in_thread(app, listener, MAX_UPLOAD_BYTES))
        url = listener.url
        image_count = searcher.library.image_count
        print_status(f"Serving {image_count:,} pictures at {url} on the {provider.upper()}. See {url}/openapi.json")
        print_status(f"Decoded valence is taken from {settings.bus.address}.")
        while not stop_event.wait(_STOP_POLL_INTERVAL_S):
            pass


def import_stored_sessions(session_paths: Sequence[Path], settings: RetrievalSettings) -> str:
    """Store the decoded trials of recorded sessions in a library, and return a summary for the terminal.

    Parameters
    ----------
    session_paths
        Session directories, or directories of them.
    settings
        The library, the device and the directory of the pretrained weights.
    """
    # These load the session storage and ONNX Runtime, which a search by name does not need.
    from affectloop.core.bus.journal import read_journal
    from affectloop.core.session.directory import JOURNAL_FILE, list_session_directories, read_session_info
    from affectloop.retrieval import EventIngester

    session_directories = list_session_directories(session_paths)
    for session_directory in session_directories:
        read_session_info(session_directory)  # raises for an invalid session, before any is stored
    with contextlib.closing(OpenLibrary(Path(settings.library or ""), settings)) as library:
        store = library.get_searcher().participant_store
        ingester = EventIngester(library.get_searcher)
        initial_trial_count = sum(store.count_trials_by_participant().values())
        for session_directory in session_directories:
            for event in read_journal(session_directory / JOURNAL_FILE):
                ingester.handle_event(event)
        trial_counts = store.count_trials_by_participant()
    trial_count = sum(trial_counts.values())
    return (
        f"{trial_count - initial_trial_count:,} trials were new. "
        f"The library now has {trial_count:,} trials of {len(trial_counts):,} participants."
    )


def resolve_query_image(image: str | None, library: LibrarySnapshot) -> tuple[str | None, bytes | None]:
    """Interpret the option `--image` as a file if one can be read, and otherwise as the name of an image in `library`.

    Returns
    -------
    name, upload
        The fields `image` and `upload` of a `Query`. At most one is set, and neither if `image` is None.

    Raises
    ------
    ImageError
        If `image` is neither a readable file nor a name in `library`.
    """
    if image is None:
        return None, None
    path = Path(image)
    try:
        with path.open("rb") as file:
            return None, file.read(MAX_UPLOAD_BYTES + 1)  # one byte more, so that `Query` rejects a larger file
    except OSError as error:
        if library.find_row(image) is not None and not path.is_absolute():
            return image, None
        raise ImageError(
            f"Cannot read {image}: {error.strerror}. It is not the name of an image in the library either."
        ) from error


def format_indexing_report(report: IndexingReport, library_directory: Path) -> str:
    """Format `report` for the terminal: its notes, the lists of skipped or merged files, and the totals."""
    duplicate_groups = [" = ".join(group) for group in report.duplicates]
    lines = list(report.notes)
    lines += _format_list("Broken, and left out", list(report.broken.values()))
    lines += _format_list("The same picture, kept once", duplicate_groups)
    lines += _format_list("Different pictures with one name, so without norms or caption", report.ambiguous)
    lines += _format_list("In the norms or captions, but not in the folder", report.missing)
    file_counts = f"{report.added:,} files read, {report.unchanged:,} unchanged, {report.removed:,} gone"
    device = report.provider.upper()
    lines.append(f"{library_directory} has {report.pictures:,} pictures ({file_counts}). Networks ran on the {device}.")
    if not report.finished:
        lines.append("Stopped early. The same command resumes.")
    return "\n".join(lines)


def _format_list(heading: str, items: list[str]) -> list[str]:
    """Return the lines of `heading` and of the first `_MAX_LISTED_ITEMS` of `items`, or no lines if it is empty."""
    if not items:
        return []
    lines = [f"{heading} ({len(items):,}):"]
    lines += [f"  {item}" for item in items[:_MAX_LISTED_ITEMS]]
    if len(items) > _MAX_LISTED_ITEMS:
        lines.append("  ... (--json lists all)")
    return lines


def format_search_results(search_results: Results) -> str:
    """Format `search_results` for the terminal: a table with one image per line, and the number of trials used."""
    rows = [("image", "score", "valence", "caption")]
    for result in search_results.results:
        name = escape_control_characters(result.image)
        valence = f"{result.valence:+.2f} ±{result.valence_sd:.2f} {result.source:<8}"
        caption = escape_control_characters(result.caption[:_MAX_CAPTION_LENGTH])
        rows.append((name, f"{result.score:.3f}", valence, caption))
    lines = _align_columns(rows)
    if search_results.trials:
        simulation_marker = " SIMULATED" if search_results.simulated else ""
        lines.append(f"With {search_results.trials:,}{simulation_marker} decoded trials.")
    return "\n".join(lines)


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Join the cells of each of `rows` into a line, left-aligned in columns that are two spaces apart.

    This does not use rich, because importing it would add about 50 ms (8%) to `affectloop search`.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded_cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        lines.append("  ".join(padded_cells).rstrip(" "))
    return lines
