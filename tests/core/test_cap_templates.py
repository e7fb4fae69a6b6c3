import math
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from affectloop.core.cap_templates import CAP_TEMPLATES, find_template, get_template
from affectloop.core.errors import MontageError
from affectloop.core.session.directory import read_session_info
from tests.support.paths import STORED_DIRECTORY


class ArtinisOptode(NamedTuple):
    """An optode in Artinis's template file. `point` is x + iy in units of `spacing_mm`."""

    number: int
    group_index: int
    spacing_mm: float
    point: complex


class ArtinisChannel(NamedTuple):
    source: ArtinisOptode
    detector: ArtinisOptode

    @property
    def pair(self):
        return self.source.number, self.detector.number


def parse_optodes(template_element, kind):
    """Return a template's optodes of the `kind` "TX" or "RX", by their ids in the file."""
    optodes = {}
    for group_index, group in enumerate(template_element.iterfind("SubTemplate")):
        for element in group.iterfind(f"{kind}Optode"):
            number = int(element.findtext(f"{kind}_ID"))
            spacing_mm = float(group.findtext("DistanceScale"))
            point = complex(float(element.findtext("X")), float(element.findtext("Y")))
            optodes[element.get("ID")] = ArtinisOptode(number, group_index, spacing_mm, point)
    return optodes


@pytest.fixture(scope="module")
def artinis_templates(data_directory):
    """The channels of each Brite template in Artinis's file, by template name."""
    root = ElementTree.parse(data_directory / "formats" / "artinis-optode-templates.xml").getroot()
    templates = {}
    for element in root.iterfind("OptodeTemplate[@group='8']"):
        sources = parse_optodes(element, "TX")
        detectors = parse_optodes(element, "RX")
        templates[element.get("name")] = [
            ArtinisChannel(sources[combination.findtext("TXOptodeID")], detectors[combination.findtext("RXOptodeID")])
            for combination in element.iterfind("combination")
        ]
    return templates


def test_templates_have_channels_of_artinis_file(artinis_templates):
    assert {get_template(name) for name in artinis_templates} == set(CAP_TEMPLATES)
    for name, channels in artinis_templates.items():
        template = get_template(name)
        pairs = tuple(channel.pair for channel in channels)
        assert set(pairs) == template.pairs, name
        short_count = len(template.short_pairs)
        is_listed_last = short_count > 0 and pairs[-short_count:] == template.short_pairs
        assert is_listed_last == template.lists_short_pairs_last, name


def test_templates_have_distances_of_artinis_file(artinis_templates):
    for name, channels in artinis_templates.items():
        montage = get_template(name).build_layout().build_montage()
        distances_mm = {(channel.source, channel.detector): channel.distance_mm for channel in montage.channels}
        for channel in channels:
            expected_mm = channel.source.spacing_mm * abs(channel.source.point - channel.detector.point)
            if name == "Brite24 1x15 + 1x7 + 1 SSC" and channel.pair == (7, 7):
                expected_mm = 10  # the file has 30 here, and 10 in this template's copy for Homer
            assert distances_mm[channel.pair] == pytest.approx(expected_mm, abs=0.11), (name, channel.pair)


def test_template_groups_are_translations_of_those_in_artinis_file(artinis_templates):
    for name, channels in artinis_templates.items():
        template = get_template(name)
        offset_by_group = {}
        long_channels = [channel for channel in channels if channel.pair not in template.short_pairs]
        for source, detector in long_channels:
            group = template.groups[source.group_index]
            for label, point in [(f"Tx{source.number}", source.point), (f"Rx{detector.number}", detector.point)]:
                offset = group[label] - point
                expected_offset = offset_by_group.setdefault(source.group_index, offset)
                assert offset == pytest.approx(expected_offset), (name, label)


def test_default_template_equals_montage_of_released_session():
    stored = read_session_info(STORED_DIRECTORY / "release-0.1" / "session").montage
    assert get_template("2x12").build_layout().build_montage() == stored


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("2×11", "2x11"),
        (" 2 X 11 ", "2x11"),
        ("Brite24 2x11", "2x11"),
        ("Brite-24 2×12", "2x12"),
        ("Brite 2x12 channels", "2x12"),
        ("Brite24 2 x 12 channel", "2x12"),
        ("Brite 2x4 + 2x4 + 2 SSC", "2x4+2x4+2SSC"),
        ("2x10 + 2 ssc", "2x10+2SSC"),
        ("Brite24 2x10 channel + 2 SSC (for Homer export)", "2x10 channel+2SSC"),
        ("27", "27 channel"),
        ("Brite 27 channel", "27 channel"),
        ("Brite 23 channel", "23 channel"),
        ("Brite 1x24 channel", "1x24"),
    ],
)
def test_template_name_tolerates_spelling(name, expected):
    assert get_template(name).name == expected


def test_each_template_is_found_by_each_of_its_names():
    for template in CAP_TEMPLATES:
        assert {find_template(name) for name in (template.name, template.artinis_name, template.title)} == {template}


@pytest.mark.parametrize("name", ["2x13", "Brite24", "2x10"])
def test_unknown_template_name_error_lists_choices(name):
    with pytest.raises(MontageError, match=r'montage\.template.*"2x12".*"2x11".*montage\.file'):
        get_template(name)


def test_spacing_does_not_scale_short_channels():
    montage = get_template("2x10+2SSC").build_layout([35, 35]).build_montage()
    unscaled_mm = {channel.name: channel.distance_mm for channel in montage.channels if channel.distance_mm != 35}
    assert unscaled_mm == {"S2_D1": 10, "S7_D5": 10}
    assert math.dist(montage.sources[2], montage.detectors[1]) == 10


def test_first_transmitter_has_negative_x_in_every_template():
    for template in CAP_TEMPLATES:
        if template.name != "20+8ref":  # it has no positions
            x_mm, _, _ = template.build_layout().sources[1]
            assert x_mm < 0, template.name
