"""The columns of a session's CSV files, which users' analyses depend on."""

import contextlib

from affectloop.core.events import Epoch, Fixation, Quality, Reliability, Valence, Viewing
from affectloop.core.session.csv_writers import SessionCsvWriters
from affectloop.core.storage.store import SessionStore

EXPECTED_LINES_BY_FILE = {
    "trials.csv": [
        "trial,onset_s,image,label,status,reason,p_positive,arousal,p_high_arousal,quality,model,detail,"
        "reliability,reliability_low,reliability_high",
        "1,35.0,a.png,positive,ok,,0.7,high,0.4,0.9,adaptive,,0.6,0.3,0.8",
    ],
    "features.csv": ["trial,onset_s,S1_D1_w1,S1_D1_w2,S1_D1_w3", "1,35.0,0.1,0.2,0.3"],
    "quality.csv": ["time_s,channel,sci,peak_power,good", "10.0,S1_D1,0.95,0.5,1"],
    "viewings.csv": [
        "trial,image,ending,shown_s,dropped_frames,triggered,rating,label,role,choice",
        "1,a.png,shown,14.0,2,True,7,positive,chosen,recommended",
    ],
    "fixations.csv": ["trial,image,start_s,duration_s,x,y", "1,a.png,0.5,0.25,30.0,40.0"],
}


def test_each_column_keeps_its_name_and_holds_its_event_field(tmp_path):
    trial_fields = {"trial": 1, "onset_s": 35.0, "image": "a.png", "label": "positive", "arousal": "high"}
    epoch = Epoch(**trial_fields, features=[0.1, 0.2, 0.3])
    reliability = Reliability(trials=20, accuracy=0.6, low=0.3, high=0.8, above_chance=False)
    outcome = Valence(
        **trial_fields, quality=0.9, p_positive=0.7, p_high_arousal=0.4, reliability=reliability, model="adaptive"
    )
    viewing = Viewing(
        trial=1,
        image="a.png",
        ending="shown",
        shown_s=14.0,
        dropped_frames=2,
        triggered=True,
        rating=7,
        label="positive",
        role="chosen",
        choice="recommended",
        fixations=[Fixation(start_s=0.5, duration_s=0.25, x=30.0, y=40.0)],
    )
    with contextlib.closing(SessionStore(tmp_path, "tables", {}, use_lock=False)) as store:
        tables = SessionCsvWriters(store, ["S1_D1"], is_simulated=False)
        tables.add_trial(epoch, outcome)
        tables.add_quality(Quality(time_s=10.0, sci=[0.95], peak_power=[0.5], good=[True], warm_up_left_s=0.0))
        tables.add_viewing(viewing)
        store.save_files()
    lines_by_file = {path.name: path.read_text("utf-8").splitlines() for path in tmp_path.glob("*.csv")}
    assert lines_by_file == EXPECTED_LINES_BY_FILE
