"""Reading what a session wrote to its directory."""

import csv
import json

import numpy as np

from affectloop.core.bus.journal import read_journal


def read_session_json(session_directory):
    return json.loads((session_directory / "session.json").read_text("utf-8"))


def read_result_tables(session_directory):
    """Return the bytes of trials.csv and features.csv."""
    return [(session_directory / name).read_bytes() for name in ("trials.csv", "features.csv")]


def read_topic_events(session_directory, topic):
    return [event for event in read_journal(session_directory / "events.jsonl") if event.topic == topic]


def read_table_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def read_session_features(session_directory):
    """Return each trial's feature vector from features.csv, by the trial number as text."""
    features_by_trial = {}
    for row in read_table_rows(session_directory / "features.csv"):
        features_by_trial[row["trial"]] = [float(cell) for column, cell in row.items() if "_w" in column]
    return features_by_trial


def assert_same_features(actual, expected):
    assert expected
    assert list(actual) == list(expected)
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), rtol=0, atol=1e-5)
