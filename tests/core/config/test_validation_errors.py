"""These cases fail if a release of msgspec rewords the messages that the parser depends on."""

from dataclasses import replace

import msgspec
import pytest

from affectloop.core.config.settings import Settings
from affectloop.core.config.validation_errors import ValidationFailure, parse_validation_error


@pytest.mark.parametrize(
    ("document", "path", "details"),
    [
        ({"sorce": {}}, "", {"unknown_field": "sorce"}),
        ({"signal": {"min_sic": 1}}, "signal", {"unknown_field": "min_sic"}),
        ({"lsl": {"outlets": ["hemo globin"]}}, "lsl.outlets[0]", {"invalid_choice": "hemo globin"}),
        ({"tracker": {"rate_hz": 300}}, "tracker.rate_hz", {"invalid_choice": "300"}),
        ({"montage": {"distance_mm": "30"}}, "montage.distance_mm", {"expected_type": "float", "actual_type": "str"}),
        ({"trials": {"positive": 1}}, "trials.positive", {"expected_type": "array", "actual_type": "int"}),
        ({"signal": {"min_sci": 8}}, "signal.min_sci", {}),
    ],
)
def test_details_are_parsed_from_msgspec_message(document, path, details):
    with pytest.raises(msgspec.ValidationError) as exception_info:
        msgspec.convert(document, Settings)
    failure = parse_validation_error(exception_info.value)
    assert replace(failure, description="") == ValidationFailure("", path, **details)
