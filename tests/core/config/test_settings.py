"""Loading settings and montage files, and the errors for invalid ones."""

import re
import tomllib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.config.lsl_config import format_lsl_config
from affectloop.core.config.settings import SETTINGS_TEMPLATE_PATH, LslSettings, Settings, load_settings
from affectloop.core.errors import AffectloopError, SettingsError
from affectloop.core.montage import read_layout


def write_toml(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.toml").write_text(text, encoding)
    return tmp_path / "a.toml"


def read_uncommented_template():
    return re.sub(r"^#(?=\w)", "", SETTINGS_TEMPLATE_PATH.read_text("utf-8"), flags=re.MULTILINE)


def test_template_lists_every_setting_with_valid_value():
    document = tomllib.loads(read_uncommented_template())
    actual_keys = {section: set(values) for section, values in document.items()}
    expected_keys = {section: set(values) for section, values in msgspec.to_builtins(Settings()).items()}
    assert actual_keys == expected_keys
    Settings().apply_overrides(document)  # raises if an example is invalid


def test_template_values_other_than_examples_are_defaults():
    text_without_examples = re.sub(r".*# example", "", read_uncommented_template())
    assert Settings().apply_overrides(tomllib.loads(text_without_examples)) == Settings()
    assert load_settings(SETTINGS_TEMPLATE_PATH) == Settings()


def test_file_with_bom_and_crlf_is_read_and_relative_path_is_resolved(tmp_path):
    path = write_toml(tmp_path, "[montage]\r\nfile = 'cap µ.toml'\r\n[signal]\r\nmin_sci = 1\r\n", "utf-8-sig")
    loaded = load_settings(path)
    assert loaded.montage.file == str(tmp_path / "cap µ.toml")
    assert loaded.signal.min_sci == 1.0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[signal]\nmin_sic = 0.7", r"no setting signal\.min_sic\. Did you mean signal\.min_sci"),
        ("[sorce]\nstream = 'x'", "Did you mean source"),
        ("distance_mm = 30", r"Did you mean montage\.distance_mm"),
        ("[signal]\nmin_sci = 8", r"signal\.min_sci is invalid.*<= 1"),
        ("[signal]\nmin_sci = nan", r"signal\.min_sci is invalid"),
        ("[signal]\nmin_sci = 0,8", "line 2.*decimals with a point"),
        ("[source]\nquantity = 'INTENSITY'", r"Did you mean intensity\? Choose from optical_density"),
        ("[lsl]\noutlets = ['hemoglobin']", "Did you mean haemoglobin"),
        ("[Signal]\nmin_sci = 0.7", "Did you mean signal"),
        ("[signal]\nmin_sci = '0.7'", "without quotes"),
        ("[trials]\npositive = 'joy'", "square brackets"),
        ('[session]\nfolder = "D:\\trials"', "line 2: in double quotes, the backslash of a Windows path"),
        pytest.param("#" * 1_000_001, "larger than the 1 MB", id="too large"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="too deep"),
        ("signal = 3", "signal is invalid"),
        ("[trials]\npositive = ['A']\nnegative = ['a']", "both positive and negative"),
        ("[lsl]\npeers = ['a}\\n[multicast]']", r"lsl\.peers"),
    ],
)
def test_invalid_settings_error_names_cause(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(write_toml(tmp_path, text))


SETTING_KEYS = [(section, key) for section, values in msgspec.to_builtins(Settings()).items() for key in values]
TOML_EDGE_CASES = st.sampled_from(["true", "nan", "-inf", "2025-01-01", "'~nobody/x'", "''", '"\\u0000"', "{}"])
TOML_STRINGS = st.text().map(lambda text: msgspec.json.encode(text).decode())
TOML_SCALARS = TOML_EDGE_CASES | st.integers().map(str) | st.floats().map(repr) | TOML_STRINGS
TOML_ARRAYS = st.lists(TOML_SCALARS, max_size=3).map(lambda items: f"[{', '.join(items)}]")


@settings(max_examples=400, deadline=None, database=None)
@given(st.sampled_from(SETTING_KEYS), TOML_SCALARS | TOML_ARRAYS)
def test_any_value_gives_valid_settings_or_error_that_names_file(tmp_path_factory, key, value):
    section, name = key
    path = write_toml(tmp_path_factory.getbasetemp(), f"[{section}]\n{name} = {value}")
    try:
        loaded = load_settings(path)
    except SettingsError as error:
        assert str(path) in str(error)
    else:
        assert loaded.apply_overrides({}) == loaded


@settings(max_examples=100, deadline=None, database=None)
@given(st.sampled_from([(section, name) for section, name in SETTING_KEYS if len(name) > 5]), st.integers(0, 5))
def test_error_for_key_with_doubled_letter_suggests_correct_key(key, letter_index):
    section, name = key
    misspelt_name = name[: letter_index + 1] + name[letter_index:]
    with pytest.raises(SettingsError, match=rf"Did you mean {section}\.{name}\?"):
        Settings().apply_overrides({section: {misspelt_name: 1}})


def test_lsl_discovery_is_limited_to_localhost_and_configured_peers():
    assert "KnownPeers = {127.0.0.1}" in format_lsl_config(LslSettings())
    peer_configuration = format_lsl_config(LslSettings(("lab-pc",)))
    assert "KnownPeers = {127.0.0.1, lab-pc}" in peer_configuration
    assert "ResolveScope = machine" in peer_configuration


def test_brite24_layout_has_channels_of_nemo_data_set(data_directory):
    montage = build_brite24_layout().build_montage()
    with (data_directory / "nemo" / "features.csv").open() as table:
        header = table.readline().split(",")
    assert [f"{name}_w1" for name in montage.channel_names] == header[3:27]
    assert {channel.distance_mm for channel in montage.channels} == {30}


def test_montage_file_channels_are_sorted_by_optode_number(tmp_path):
    text = "channels = ['S10_D1', 'Rx1 - Tx2']\n[positions_mm]\nTx2 = [8, 0]\nS10 = [0, 30, 0]\nD1 = [0, 0]"
    montage = read_layout(write_toml(tmp_path, text)).build_montage()
    assert [(channel.name, channel.distance_mm, channel.is_short) for channel in montage.channels] == [
        ("S2_D1", 8, True),
        ("S10_D1", 30, False),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("channels = ['left']", '"left" is not a channel'),
        ("channels = []", "lists no channels"),
        ("channels = ['S1_D1']", r"montage\.distance_mm"),
        ("channels = ['S1_D1']\n[positions_mm]\nS1 = [0, 0]", "no position for D1"),
        ("channels = ['S1_D1']\n[positions_mm]\nS1 = [0]", "position S1 is invalid"),
    ],
)
def test_invalid_montage_file_error_names_cause(tmp_path, text, message):
    with pytest.raises(AffectloopError, match=message):
        read_layout(write_toml(tmp_path, text)).build_montage()
