"""Decode simulated participants through the live pipeline, with seeds that were not used to tune the simulator."""

import joblib
import numpy as np

from affectloop.acquisition.engine import Engine
from affectloop.acquisition.simulator.oxysoft_stream import generate_oxysoft_records
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.core.config.settings import Settings
from affectloop.core.events import Epoch
from affectloop.core.session.feature_table import ParticipantTrials, encode_condition
from benchmarks.decoding import format_accuracy_and_auc
from benchmarks.harness import print_row
from tests.support.cohort_evaluation import score_cohort

SEEDS = range(62)  # twice the paper's cohort


def simulate_participant(seed, effect, trial_count=40):
    """Return the features and conditions of one simulated participant's usable trials."""
    study = SimulatedStudy(trial_count, seed, effect)
    engine = Engine(Settings(), study.montage)
    events = (event for record in generate_oxysoft_records(study) for event in engine.process_record(record))
    epochs = [event for event in events if isinstance(event, Epoch) and event.status == "ok"]
    features = np.array([epoch.features for epoch in epochs])
    conditions = np.array([encode_condition(epoch.label, epoch.arousal) for epoch in epochs])
    return ParticipantTrials(
        f"simulated-{seed}", tuple(study.montage.channel_names), features, conditions, simulated=True
    )


def main():
    print("| Simulated | Protocol | Model | High arousal | Low arousal | Combined |\n|---|---|---|---|---|---|")
    for effect, protocols in ((1, ["kfold"]), (0, ["kfold", "time", "lopo"])):
        cohort = joblib.Parallel(-1)(joblib.delayed(simulate_participant)(seed, effect) for seed in SEEDS)
        for protocol in protocols:
            for model in ("paper", "adaptive"):
                scores_by_subset = score_cohort(cohort, model=model, protocol=protocol)
                cells = [format_accuracy_and_auc(scores) for scores in scores_by_subset.values()]
                print_row(f"Effect {effect}", protocol, model, *cells)


if __name__ == "__main__":
    main()
