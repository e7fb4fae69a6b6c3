import pytest

from affectloop.core.config.settings import TrialSettings
from affectloop.core.participant_id import normalize_participant_id
from affectloop.core.session.feature_table import read_feature_table
from tests.support.workbooks import save_table


@pytest.mark.parametrize(
    "spellings",
    [["P01", "p01", " sub-P01"], ["Ren\xe9", "RENE\u0301"], ["7", "007", "Sub007", "subject_7"], ["0", "00"]],
)
def test_spellings_of_one_id_are_equal(spellings):
    assert len(set(map(normalize_participant_id, spellings))) == 1


def test_different_ids_stay_different():
    ids = ["P01", "P1", "P10", "Suban", "An", "0An", "Sub", "Subject", "0", "Rene", "Ren\xe9", "P2", "P\xb2"]
    assert len(set(map(normalize_participant_id, ids))) == len(ids)


@pytest.mark.parametrize("file_format", ["utf-8", "utf-16", "xlsx"])
def test_feature_table_groups_spellings_of_one_id_in_trial_order(tmp_path, file_format):
    rows = [["Rene\u0301", 3, "HAPV", 3, 0, 0], ["REN\xc9", 1, "LANV", 1, 0, 0], ["Ren\xe9", 2, "LANV", 2, 0, 0]]
    header = ["subject", "trial", "condition", "S1_D1_w1", "S1_D1_w2", "S1_D1_w3"]
    (participant,) = read_feature_table(save_table(tmp_path, [header, *rows], file_format), TrialSettings())
    assert participant.features[:, 0].tolist() == [1, 2, 3]
