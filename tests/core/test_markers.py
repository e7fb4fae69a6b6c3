import json

from hypothesis import given, settings
from hypothesis import strategies as st

from affectloop.core.config.settings import TrialSettings
from affectloop.core.markers import MalformedOnset, MarkerParser, Onset, encode_marker

PARSER = MarkerParser(TrialSettings(positive=(111, "HAPV")))
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)
limit_examples = settings(max_examples=150, deadline=None, database=None)


@limit_examples
@given(
    st.builds(
        Onset, st.none() | st.text(), st.sampled_from([None, "positive", "negative"]), trial=st.integers(0, 10**9)
    )
)
def test_onset_round_trips_through_text(onset):
    assert PARSER.parse_marker(encode_marker(onset)) == onset


@limit_examples
@given(
    st.dictionaries(
        st.sampled_from(["image", "label", "arousal", "trial", "duration_s", "Label", "other"]), JSON_VALUES
    )
)
def test_onset_with_arbitrary_fields_starts_trial(fields):
    text = json.dumps({"event": "onset", **fields})
    assert isinstance(PARSER.parse_marker(text), Onset | MalformedOnset)


@limit_examples
@given(st.text() | JSON_VALUES.map(json.dumps))
def test_unconfigured_text_starts_no_trial(text):
    has_configured_marker = any(name in text.casefold() for name in ("111", "hapv", "negative", "anv"))
    assert PARSER.parse_marker(text) is None or has_configured_marker


@limit_examples
@given(st.sampled_from(["", "L: LSL ", "l: lsl "]), st.sampled_from(["", ".0", ".000"]), st.text(" \t\r\n", max_size=3))
def test_numeric_code_ignores_prefix_decimals_and_whitespace(prefix, decimals, whitespace):
    assert PARSER.parse_marker(f"{whitespace}{prefix}111{decimals}{whitespace}") == Onset(label="positive")
