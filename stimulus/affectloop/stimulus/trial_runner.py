"""The trial logic: the sequence of scenes, the markers that describe it, and the response to command keys.

It uses only the protocols in `interfaces`, so it depends on no display library, tracker model or socket.
"""

import contextlib
import functools
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from affectloop.core.errors import ImageError
from affectloop.core.events import Choice, Hold, HoldReason, Order, PlannedTrial, Viewing
from affectloop.core.images.image_set import StimulusImage
from affectloop.core.markers import OffsetMarker, Onset, PresenterReport
from affectloop.stimulus.frame_loop import (
    ACCEPT_KEY,
    BLANK_KEY,
    CALIBRATE_KEY,
    CONTINUE_KEY,
    PAUSE_KEY,
    QUIT_KEY,
    SKIP_KEY,
    START_KEY,
    FrameLoop,
    KeyInterrupt,
)
from affectloop.stimulus.interfaces import ImagePlacement, Scene, SessionClient, StimulusScreen
from affectloop.stimulus.paradigm import Paradigm
from affectloop.stimulus.trackers import eyelink_messages
from affectloop.stimulus.trackers.gaze_monitor import GazeMonitor

_BLANK_SCENE = Scene("blank")
_CROSS_SCENE = Scene("cross")
_DOT_SCENE = Scene("dot")
_IMAGE_SCENE = Scene("picture")
_FINAL_SCENE = Scene("text", "That was the last picture. Thank you.")
_FINAL_SCENE_DURATION_S = 2.0
_CONTINUE_PROMPT = "\n\nPress the space bar to go on."
_RATING_KEYS = tuple("123456789")
_NEUTRAL_RATING = 5
_MAX_DRIFT_CORRECTION_ATTEMPTS = 3
_DRIFT_RETRY_BLANK_S = 0.2  # the dot disappears for this long, so that the participant notices the repeated request
_RECOMMENDATION_TIMEOUT_S = 0.5  # the recommendation has already arrived, unless the previous image ended early
_GAZE_PUBLISH_INTERVAL_FRAMES = 6

# The command keys that interrupt each phase. The others stay pending until a phase that accepts them.
_DEFAULT_INTERRUPTS = (QUIT_KEY,)
_REST_INTERRUPTS = (QUIT_KEY, SKIP_KEY)
_PRE_STIMULUS_INTERRUPTS = (QUIT_KEY, SKIP_KEY, PAUSE_KEY, CALIBRATE_KEY)
_STIMULUS_INTERRUPTS = (QUIT_KEY, BLANK_KEY, SKIP_KEY)
_RATING_INTERRUPTS = (QUIT_KEY, SKIP_KEY)


class TrialRunner:
    """Present the trials of an order, and report one `Viewing` for each, unless it is quit before its image.

    Parameters
    ----------
    paradigm
        The phases of a trial and their durations.
    order
        The planned trials. The presentation begins with the trial `order.start_at`.
    images_by_name
        The images that may be shown. A trial whose image is missing here is skipped.
    screen
        The participant's screen and keyboard.
    session_client
        Receives the markers, and supplies the recommendations.
    gaze_monitor
        None if there is no eye tracker.
    """

    def __init__(
        self,
        paradigm: Paradigm,
        order: Order,
        images_by_name: Mapping[str, StimulusImage],
        screen: StimulusScreen,
        session_client: SessionClient,
        gaze_monitor: GazeMonitor | None = None,
    ) -> None:
        self._paradigm = paradigm
        self._order = order
        self._images_by_name = images_by_name
        self._screen = screen
        self._session_client = session_client
        self._gaze_monitor = gaze_monitor
        self._frame_loop = FrameLoop(screen, gaze_monitor)
        self._start_index = order.start_at - order.first_trial
        self._planned_trials = list(order.slots)  # a copy, in which recommended images replace the planned ones
        # These two describe the image that is loaded for the next trial.
        self._placement: ImagePlacement | None = None
        self._choice: Choice | None = None

    def run(self) -> bool:
        """Calibrate the tracker, and run the rest period and the trials. Return False if the quit key ended them."""
        try:
            self._wait_until_session_ready(_DEFAULT_INTERRUPTS, for_trial=False)
            if self._gaze_monitor:
                self._calibrate_tracker(self._gaze_monitor)
            self._prepare_trial_image(self._start_index)
            if self._start_index == 0 and self._paradigm.rest_s:
                self._run_rest_period()
            for trial_index in range(self._start_index, len(self._planned_trials)):
                if trial_index > self._start_index:
                    self._pause_between_blocks(trial_index)
                self._run_trial(trial_index)
        except KeyInterrupt:
            return False
        with contextlib.suppress(KeyInterrupt):
            self._frame_loop.show_for_duration(_FINAL_SCENE, _FINAL_SCENE_DURATION_S, _DEFAULT_INTERRUPTS)
        return True

    def _run_rest_period(self) -> None:
        """Show the instruction, and then the cross for `rest_s` or until the skip key is pressed."""
        frame_loop = self._frame_loop
        self._wait_for_resume("start", "First, please rest and keep your eyes on the cross.")
        frame_loop.discard_pending_keys(SKIP_KEY)
        try:
            frame_loop.show_for_duration(_CROSS_SCENE, self._paradigm.rest_s, _REST_INTERRUPTS)
        except KeyInterrupt as interrupt:
            if interrupt.key == QUIT_KEY:
                raise

    def _pause_between_blocks(self, trial_index: int) -> None:
        """Offer a break if the trial at `trial_index` begins a new block."""
        previous_block = self._planned_trials[trial_index - 1].block
        if self._planned_trials[trial_index].block != previous_block:
            self._wait_for_resume("break", f"That was part {previous_block}. Take a short break.")

    def _wait_for_resume(self, reason: HoldReason, text: str) -> None:
        """Show `text` until the participant presses the space bar or the operator sends the start command."""
        scene = Scene("text", text + _CONTINUE_PROMPT)
        self._request_response(scene, _DEFAULT_INTERRUPTS, (CONTINUE_KEY, START_KEY), reason)

    def _request_response(
        self,
        scene: Scene,
        interrupt_keys: Collection[str],
        response_keys: Collection[str] = (CONTINUE_KEY,),
        reason: HoldReason = "participant",
    ) -> str:
        """Show `scene` until one of `response_keys` is pressed, and return that key. Report the wait as a `Hold`."""
        frame_loop = self._frame_loop
        frame_loop.poll_input(interrupt_keys)  # a key that was pressed before the scene must not count as the response
        onset_timestamp = frame_loop.show_frame(scene)
        self._report_hold(reason, onset_timestamp)
        try:
            return frame_loop.wait_for_key(scene, response_keys, interrupt_keys)
        finally:
            self._report_hold(None, frame_loop.last_flip_timestamp)

    def _report_hold(self, reason: HoldReason | None, timestamp: float) -> None:
        """Report why the presentation is waiting, or with None that it continues."""
        self._session_client.send_marker(PresenterReport(Hold(reason=reason)), timestamp)

    def _calibrate_tracker(self, gaze_monitor: GazeMonitor) -> None:
        """Repeat the calibration until it succeeds or its failure is accepted."""
        frame_loop = self._frame_loop
        while True:
            start_timestamp = frame_loop.show_frame(_BLANK_SCENE)
            self._report_hold("tracker", start_timestamp)
            failure = gaze_monitor.calibrate()
            end_timestamp = frame_loop.show_frame(_BLANK_SCENE)
            self._report_hold(None, end_timestamp)
            frame_loop.discard_pending_keys(CALIBRATE_KEY)
            if failure is None:
                return
            prompt = Scene("text", f"{failure}\n\nPress C to calibrate, or Enter to go on regardless.")
            response_keys = (CALIBRATE_KEY, ACCEPT_KEY, START_KEY)
            response_key = self._request_response(prompt, _DEFAULT_INTERRUPTS, response_keys, "pause")
            if response_key != CALIBRATE_KEY:
                return

    def _prepare_trial_image(self, trial_index: int) -> None:
        """Load the image of the trial at `trial_index`: the recommended one if that is usable, else the planned one."""
        self._placement = None
        self._choice = None
        if trial_index == len(self._planned_trials):
            return
        planned_trial = self._planned_trials[trial_index]
        if planned_trial.role == "chosen":
            self._choice = self._load_recommended_image(trial_index)
        if self._choice != "recommended":
            self._try_load_image(planned_trial.image)

    def _load_recommended_image(self, trial_index: int) -> Choice:
        """Wait for the trial's recommendation, load its image, and substitute it for the planned one.

        Return "late" if no recommendation arrives, and "refused" if its image cannot be loaded or belongs to another
        trial of this run.
        """
        recommended_image = self._wait_for_recommendation(self._order.first_trial + trial_index)
        if not recommended_image:
            return "late"
        current_trial = self._planned_trials[trial_index]
        trials_in_run = self._planned_trials[self._start_index :]
        other_images = {trial.image for trial in trials_in_run if trial is not current_trial}
        if recommended_image in other_images:
            return "refused"
        if not self._try_load_image(recommended_image):
            return "refused"
        self._planned_trials[trial_index] = replace(current_trial, image=recommended_image)
        return "recommended"

    def _wait_for_recommendation(self, trial: int) -> str | None:
        """Show blank frames until an image is recommended for `trial`. Return its name, or None after the timeout."""
        frame_loop = self._frame_loop
        deadline_frame = frame_loop.frame_count + frame_loop.count_refreshes(_RECOMMENDATION_TIMEOUT_S)

        def get_waiting_scene() -> Scene | None:
            if self._session_client.get_recommendation(trial) or frame_loop.frame_count >= deadline_frame:
                return None
            return _BLANK_SCENE

        frame_loop.show_scenes(get_waiting_scene, _DEFAULT_INTERRUPTS)
        return self._session_client.get_recommendation(trial)

    def _try_load_image(self, image_name: str) -> bool:
        """Load an image. Return False if it is excluded, or its file has become unreadable since the start."""
        with contextlib.suppress(KeyError, ImageError):
            image = self._images_by_name[image_name]
            self._placement = self._screen.load_image(image, self._paradigm.size_px)
        return self._placement is not None

    def _run_trial(self, trial_index: int) -> None:
        """Run one trial, report its `Viewing`, and load the next image during the blank that follows."""
        frame_loop = self._frame_loop
        planned_trial = self._planned_trials[trial_index]
        placement = self._placement
        viewing = Viewing(
            trial=self._order.first_trial + trial_index,
            image=planned_trial.image,
            ending="skipped",
            role=planned_trial.role,
            choice=self._choice,
        )
        frame_loop.discard_pending_keys(SKIP_KEY, BLANK_KEY)  # these presses refer to the previous image
        self._send_tracker_messages(eyelink_messages.build_trial_start_messages(viewing.trial))
        try:
            if placement and self._run_pre_stimulus_phase(viewing):
                self._present_image(planned_trial, placement, viewing)
            else:
                self._end_image_phase(viewing)
            if viewing.ending == "shown" and self._paradigm.ratings != "off":
                self._collect_rating(viewing)
        except KeyInterrupt:
            # The quit key came before the image. The trial gets no outcome, so the order resumes with it.
            viewing.ending = "aborted"
            raise
        finally:
            self._send_tracker_messages(eyelink_messages.build_trial_end_messages(planned_trial, viewing))
        blank_onset_timestamp = frame_loop.last_flip_timestamp
        self._session_client.send_marker(PresenterReport(viewing), blank_onset_timestamp)
        frame_loop.raise_pending_interrupt(_DEFAULT_INTERRUPTS)
        self._prepare_trial_image(trial_index + 1)
        frame_loop.show_for_duration(_BLANK_SCENE, self._paradigm.blank_s, _DEFAULT_INTERRUPTS, blank_onset_timestamp)

    def _run_pre_stimulus_phase(self, viewing: Viewing) -> bool:
        """Run the part of a trial that precedes its image. Return False if the trial is skipped.

        The phase restarts after a pause or a calibration, and if the session is not ready at its end.
        """
        while True:
            try:
                self._show_pre_stimulus_scenes(viewing)
                if self._session_client.get_blocking_reason(for_trial=True) is None:
                    return True
            except KeyInterrupt as interrupt:
                if interrupt.key == QUIT_KEY:
                    raise
                if interrupt.key == SKIP_KEY:
                    return False
                if interrupt.key == PAUSE_KEY:
                    self._wait_for_resume("pause", "Paused.")
                    self._frame_loop.discard_pending_keys(PAUSE_KEY, SKIP_KEY)  # presses during the pause
                elif self._gaze_monitor:
                    self._calibrate_tracker(self._gaze_monitor)

    def _show_pre_stimulus_scenes(self, viewing: Viewing) -> None:
        """Run the instruction, drift correction, cross and gaze trigger, as far as the paradigm has them."""
        paradigm = self._paradigm
        self._frame_loop.poll_input(_PRE_STIMULUS_INTERRUPTS)
        self._wait_until_session_ready(_PRE_STIMULUS_INTERRUPTS, for_trial=True)
        if paradigm.instruction:
            instruction_scene = Scene("text", paradigm.instruction + _CONTINUE_PROMPT)
            self._request_response(instruction_scene, _PRE_STIMULUS_INTERRUPTS)
        if paradigm.drift_correction:
            self._correct_drift()
        self._frame_loop.show_for_duration(_CROSS_SCENE, paradigm.cross_s, _PRE_STIMULUS_INTERRUPTS)
        if paradigm.gaze_trigger and self._gaze_monitor:
            viewing.triggered = self._wait_for_central_fixation(self._gaze_monitor)

    def _wait_until_session_ready(self, interrupt_keys: Collection[str], for_trial: bool) -> None:
        """Show the session's blocking reason for as long as it has one."""

        def get_waiting_scene() -> Scene | None:
            blocking_reason = self._session_client.get_blocking_reason(for_trial)
            return Scene("text", f"One moment, please.\n\n{blocking_reason}") if blocking_reason else None

        self._frame_loop.show_scenes(get_waiting_scene, interrupt_keys)

    def _correct_drift(self) -> None:
        """Measure the drift while the participant fixates a dot. After three failures, offer a calibration."""
        frame_loop = self._frame_loop
        for _ in range(_MAX_DRIFT_CORRECTION_ATTEMPTS):
            self._request_response(_DOT_SCENE, _PRE_STIMULUS_INTERRUPTS)
            if not self._gaze_monitor:
                return
            if self._gaze_monitor.correct_drift(frame_loop.last_flip_timestamp):
                return
            frame_loop.show_for_duration(_BLANK_SCENE, _DRIFT_RETRY_BLANK_S, _PRE_STIMULUS_INTERRUPTS)
        self._show_calibration_prompt()

    def _wait_for_central_fixation(self, gaze_monitor: GazeMonitor) -> bool:
        """Show the cross until it is fixated. After `tracker.timeout_s`, offer a calibration and return False."""
        frame_loop = self._frame_loop
        if not self._paradigm.cross_s:
            frame_loop.show_frame(_CROSS_SCENE)
        deadline = frame_loop.last_flip_timestamp + gaze_monitor.settings.timeout_s

        def get_waiting_scene() -> Scene | None:
            timestamp = frame_loop.last_flip_timestamp
            if gaze_monitor.is_fixating_centre(timestamp) or timestamp > deadline:
                return None
            return _CROSS_SCENE

        frame_loop.show_scenes(get_waiting_scene, _PRE_STIMULUS_INTERRUPTS)
        if gaze_monitor.is_fixating_centre(frame_loop.last_flip_timestamp):
            return True
        self._show_calibration_prompt()
        # The fNIRS baseline must be recorded during the cross, not during the prompt.
        frame_loop.show_for_duration(_CROSS_SCENE, self._paradigm.cross_s, _PRE_STIMULUS_INTERRUPTS)
        return False

    def _show_calibration_prompt(self) -> None:
        """Wait for the space bar. The calibration key raises `KeyInterrupt`, which starts a calibration."""
        text = (
            "The eye tracker does not see your eyes on the centre.\n\nPress C to calibrate, or the space bar to go on."
        )
        self._request_response(Scene("text", text), _PRE_STIMULUS_INTERRUPTS)

    def _present_image(self, planned_trial: PlannedTrial, placement: ImagePlacement, viewing: Viewing) -> None:
        """Show the loaded image, send its onset and offset markers, and store its timing and gaze in `viewing`."""
        frame_loop = self._frame_loop
        paradigm = self._paradigm
        label = None if paradigm.ratings == "labels" else planned_trial.label
        onset_marker = Onset(planned_trial.image, label, planned_trial.arousal, viewing.trial, paradigm.picture_s)
        frame_loop.discard_pending_keys(BLANK_KEY)
        viewing.ending = "shown"
        on_gaze = functools.partial(self._publish_gaze_position, viewing.trial, placement)

        onset_timestamp = frame_loop.show_frame(_IMAGE_SCENE)
        onset_frame_count = frame_loop.frame_count
        self._session_client.send_marker(onset_marker, onset_timestamp)
        onset_messages = eyelink_messages.build_image_onset_messages(planned_trial, placement, self._screen.size_px)
        self._send_tracker_messages(onset_messages, onset_timestamp)
        try:
            frame_loop.show_for_duration(
                _IMAGE_SCENE, paradigm.picture_s, _STIMULUS_INTERRUPTS, onset_timestamp, on_gaze
            )
        except KeyInterrupt as interrupt:
            self._handle_image_interrupt(interrupt.key, viewing)
        offset_timestamp = self._end_image_phase(viewing)
        self._send_tracker_messages(eyelink_messages.build_image_offset_messages(), offset_timestamp)

        duration_s = offset_timestamp - onset_timestamp
        shown_frame_count = frame_loop.frame_count - onset_frame_count
        viewing.shown_s = round(duration_s, 4)
        viewing.dropped_frames = max(0, frame_loop.count_refreshes(duration_s) - shown_frame_count)
        viewing.size_px = placement.original_size_px
        if self._gaze_monitor:
            _add_gaze_results(viewing, self._gaze_monitor, placement, onset_timestamp, offset_timestamp)

    def _handle_image_interrupt(self, key: str, viewing: Viewing) -> None:
        """Set the ending of `viewing` from the command `key` that ended its image early."""
        if key == BLANK_KEY:
            viewing.ending = "blanked"
            self._frame_loop.add_pending_key(PAUSE_KEY)  # after a distressing image, the next trial starts paused
        elif key == SKIP_KEY:
            viewing.ending = "skipped"
        else:
            viewing.ending = "aborted"
            self._frame_loop.add_pending_key(QUIT_KEY)  # takes effect after the trial is reported

    def _end_image_phase(self, viewing: Viewing) -> float:
        """Blank the screen, send the offset marker of `viewing`, and return the offset's LSL time."""
        offset_timestamp = self._frame_loop.show_frame(_BLANK_SCENE)
        offset_marker = OffsetMarker(viewing.trial, viewing.ending, viewing.image)
        self._session_client.send_marker(offset_marker, offset_timestamp)
        return offset_timestamp

    def _publish_gaze_position(self, trial: int, placement: ImagePlacement, gaze_monitor: GazeMonitor) -> None:
        """Publish the latest gaze position, once in `_GAZE_PUBLISH_INTERVAL_FRAMES` frames."""
        if self._frame_loop.frame_count % _GAZE_PUBLISH_INTERVAL_FRAMES != 0:
            return
        position = gaze_monitor.get_latest_position(placement)
        if position is not None:
            x, y = position.round(3).tolist()
            self._session_client.publish_gaze_position(trial, x, y)

    def _collect_rating(self, viewing: Viewing) -> None:
        """Request a valence rating and store it in `viewing`, also as its label if the paradigm says so."""
        frame_loop = self._frame_loop
        prompt = Scene("rating", "How did the picture make you feel?")
        try:
            rating_key = self._request_response(prompt, _RATING_INTERRUPTS, _RATING_KEYS)
            viewing.rating = int(rating_key)
        except KeyInterrupt as interrupt:
            if interrupt.key == QUIT_KEY:
                frame_loop.add_pending_key(QUIT_KEY)  # takes effect after the trial is reported
        if self._paradigm.ratings == "labels" and viewing.rating and viewing.rating != _NEUTRAL_RATING:
            viewing.label = "positive" if viewing.rating > _NEUTRAL_RATING else "negative"
        frame_loop.show_frame(_BLANK_SCENE)

    def _send_tracker_messages(self, messages: list[str], timestamp: float | None = None) -> None:
        if self._gaze_monitor:
            for text in messages:
                self._gaze_monitor.tracker.send_message(text, timestamp)


def _add_gaze_results(
    viewing: Viewing,
    gaze_monitor: GazeMonitor,
    placement: ImagePlacement,
    onset_timestamp: float,
    offset_timestamp: float,
) -> None:
    """Store the fixations, the image file's pixels per degree and the tracker's drift in `viewing`."""
    gaze_monitor.poll_tracker(keep_all_samples=True)
    viewing.fixations = gaze_monitor.compute_fixations(onset_timestamp, offset_timestamp, placement)
    original_width_px, _ = placement.original_size_px
    displayed_width_px, _ = placement.displayed_size_px
    viewing.px_per_degree = round(gaze_monitor.px_per_degree * original_width_px / displayed_width_px, 3)
    drift_x_px, drift_y_px = gaze_monitor.drift_px.tolist()
    viewing.drift_px = (round(drift_x_px, 1), round(drift_y_px, 1))
