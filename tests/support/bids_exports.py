"""Exporting a session as BIDS, and reading the export back."""

import mne_bids

from affectloop.console.export import export_sessions
from affectloop.console.replay import replay

# Run in a subprocess: importing the validator creates a log file in the working directory and never closes it.
VALIDATION_SCRIPT = """
import snirf, sys
for path in sys.argv[1:]:
    result = snirf.validateSnirf(path)
    print(result.is_valid(), [(issue.name, issue.location) for issue in result.errors + result.warnings])
"""


def export_single_snirf(session_directory, output_directory):
    """Export a session that has one run, and return the path of its SNIRF file."""
    export_sessions([session_directory], output_directory)
    (path,) = output_directory.rglob("*.snirf")
    return path


def replay_exported_file(path, config):
    """Replay `path` into a new directory beside `config`, and return that directory."""
    output_directory = config.with_name(f"replay-{path.stem}")
    replay(path, output_directory, config)
    return output_directory


def read_with_mne_bids(path):
    return mne_bids.read_raw_bids(mne_bids.get_bids_path_from_fname(path), verbose="warning")
