"""A closed-loop session of a simulated participant, in one process."""

from affectloop.acquisition.engine import Engine
from affectloop.console.demo.session import plan_demo
from affectloop.console.demo.simulated_participant import SimulatedParticipant
from affectloop.core.events import Session, Valence
from affectloop.decoder.initial_model import load_initial_model
from affectloop.decoder.online_decoder import OnlineDecoder
from affectloop.retrieval.recommendation.recommender import Recommender


class InProcessClosedLoop:
    """The demo's engine, decoder and recommender, connected by calls instead of sockets.

    `modify_outcome` may change each outcome in place before the recommender receives it. `images_by_trial` holds the
    recommended images.
    """

    def __init__(self, info, posterior_model, modify_outcome=lambda outcome: None):
        self.images_by_trial = {}
        self.outcomes = []
        self._modify_outcome = modify_outcome
        self._engine = Engine(info.settings, info.montage)
        initial_model = load_initial_model(info.settings.decoder, info.montage.long_channel_names, info.settings.signal)
        self._decoder = OnlineDecoder(info.settings.decoder.model, initial_model, self._handle_outcome)
        self._decoder.handle_event(Session(state="started", channels=info.montage.channel_names))
        self.recommender = Recommender(posterior_model, info.settings.loop, info.loop, self._handle_recommendation)

    def _handle_recommendation(self, recommendation):
        self.images_by_trial[recommendation.trial] = recommendation.image

    def _handle_outcome(self, outcome):
        self._modify_outcome(outcome)
        self.outcomes.append(outcome)
        self.recommender.handle_event(outcome)

    def send_record(self, record):
        for event in self._engine.process_record(record):
            self._decoder.handle_event(event)
            self.recommender.handle_event(event)

    def wait_for_recommendation(self, trial):
        return self.images_by_trial.get(trial)

    def read_operator_keys(self, is_paused):
        return []

    def publish_gaze_position(self, trial, x, y):
        pass


def simulate_session(settings, searcher, true_valence, study, modify_outcome=lambda outcome: None):
    """Run `study` with a participant whose valence by library row is `true_valence`, and return the finished loop."""
    info, paradigm, order = plan_demo(settings, study, searcher)
    loop = InProcessClosedLoop(info, searcher.posterior_model, modify_outcome)
    participant = SimulatedParticipant(study, searcher.library, true_valence, settings.signal.warm_up_s, loop)
    participant.send_interval_frames = 100
    participant.run(paradigm, order)
    return loop


def recommend_from_norms(settings, searcher, study):
    """Run `study` without any decoded trial, so that only the prior valence determines the recommendations."""
    info, _, order = plan_demo(settings, study, searcher)
    loop = InProcessClosedLoop(info, searcher.posterior_model)
    loop.recommender.handle_event(order)
    for trial, slot in enumerate(order.slots, 1):
        image_name = loop.images_by_trial.get(trial, slot.image)
        loop.recommender.handle_event(Valence(trial=trial, onset_s=0, image=image_name, model=""))
    return loop
