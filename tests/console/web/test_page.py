"""The operator's console, in Chromium."""

import contextlib
import io
import re
import shutil
import socket
import threading

import httpx
import numpy as np
import psutil
import pylsl
import pytest
from PIL import Image
from playwright.sync_api import expect

from affectloop.acquisition.montage_selection import choose_montage
from affectloop.console.demo.session import DemoOptions, prepare_demo_settings
from affectloop.console.observer import SessionObserver
from affectloop.console.web.dashboard_server import DashboardServer
from affectloop.core import subscribe
from affectloop.core.bus.journal import read_journal
from affectloop.core.config.settings import Settings
from affectloop.core.events import Hold, Order, Session, Trial
from affectloop.core.session.directory import create_session_info
from tests.support.browser import open_browser, read_console_url, save_screenshot
from tests.support.cli_runner import PORTS, run_periodically, wait_for_output, wait_until
from tests.support.live_session import FakeLslDevice

MARKUP_NOTE = '<img src=x onerror="throw 1"> coughed, =1+1'
SHORT_PARADIGM = """
pictures = 7
blocks = 1
rest_s = 0.5
cross_s = 0.3
instruction = ""
picture_s = 12.5
gaze_trigger = false
"""
SAMPLE_RATE_HZ = 10  # of `FakeLslDevice`
WEBSOCKET_UPGRADE_HEADERS = (
    "Upgrade: websocket\r\n"
    "Connection: Upgrade\r\n"
    "Sec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)


@pytest.fixture
def closed_loop_config(tmp_path, config, stream_name):
    """Return the path of settings for a short closed loop on a copy of the demo's library."""
    settings = prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())
    shutil.copytree(settings.retrieval.library, tmp_path / "library")
    (tmp_path / "short.toml").write_text(SHORT_PARADIGM)
    sections = [
        f"[stimulus]\npictures = '{settings.stimulus.pictures}'\nparadigm = 'short.toml'",
        "[retrieval]\nlibrary = 'library'",
        "[loop]\npolicy = 'steer'\ncalibration = 4",
        f"[tracker]\nkind = 'lsl'\nstream = '{stream_name}-gaze'\ncolumns = [1, 2]",
        "[console]\nport = 0\n",
    ]
    config.write_text("\n".join([config.read_text(), *sections]), "utf-8")
    return config


class RealTimeDevices:
    """An fNIRS device whose signal can be interrupted, and an eye tracker, both on LSL."""

    def __init__(self, stream_name):
        self.is_signal_enabled = True
        self._fnirs_device = FakeLslDevice(stream_name)
        self._fnirs_device.start_time -= 40  # the first push then covers the whole warm-up
        assert self._fnirs_device.signal_outlet.wait_for_consumers(60)
        gaze_name = f"{stream_name}-gaze"
        self._gaze_outlet = pylsl.StreamOutlet(pylsl.StreamInfo(gaze_name, "Gaze", 2, 20, "float32", gaze_name))

    def push_samples(self):
        """Push one gaze sample, and the fNIRS samples that are due."""
        self._gaze_outlet.push_sample([0.55, 0.45])
        elapsed_s = pylsl.local_clock() - self._fnirs_device.start_time
        due_sample_count = int(elapsed_s * SAMPLE_RATE_HZ)
        if self.is_signal_enabled and due_sample_count > self._fnirs_device.sample_count:
            self._fnirs_device.push_samples(due_sample_count / SAMPLE_RATE_HZ)

    def wait_for_samples(self, sample_count):
        """Wait until `sample_count` more fNIRS samples have been pushed."""
        expected_count = self._fnirs_device.sample_count + sample_count
        wait_until(lambda: self._fnirs_device.sample_count >= expected_count)


def measure_sharpness(page):
    """Return the largest difference between horizontal neighbours in the image that `page` displays."""
    image_element = page.locator("#current-image")
    expect(image_element).to_be_visible()
    image_url = image_element.evaluate("image => image.src")
    content = page.request.get(image_url).body()
    with Image.open(io.BytesIO(content)) as image:
        luminance = np.asarray(image.convert("L"), float)
    return np.abs(np.diff(luminance)).max()


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def expect_heading(page, text):
    expect(page.locator("#phase")).to_have_text(text)


def wait_for_open_port(process, port):
    def is_port_open():
        connections = psutil.Process(process.pid).net_connections()
        return any(connection.laddr.port == port for connection in connections)

    wait_until(is_port_open)


def start_and_blank_first_trial(page):
    expect_heading(page, "Ready to start")
    save_screenshot(page, "ready")
    click_button(page, "Start")
    expect_heading(page, "Trial 1 of 7")
    expect(page.locator("#gaze circle").last).to_be_attached()
    click_button(page, "Blank")
    expect_heading(page, "Paused")
    expect(page.locator("#latest-outcome")).to_have_text("✕ interrupted")


def enable_blur(page):
    page.uncheck("#saliency")
    unblurred_sharpness = measure_sharpness(page)
    page.check("#view-session .blur")
    expect(page.locator("#current-image")).to_have_attribute("src", re.compile("&blur=true&"))
    assert measure_sharpness(page) < unblurred_sharpness / 4


def add_markup_note(page):
    page.fill("#note-text", MARKUP_NOTE)
    click_button(page, "Add note")
    expect(page.locator("#log-entries")).to_contain_text(MARKUP_NOTE)


def check_tabs_share_state(page, url):
    """Check that a new tab and a reloaded one show the pause, the note and the blur, and that one changes the other."""
    second_page = page.context.new_page()
    second_page.goto(url)
    page.reload()
    for tab in (page, second_page):
        expect_heading(tab, "Paused")
        expect(tab.locator("#log-entries")).to_contain_text(MARKUP_NOTE)
        expect(tab.locator("#view-session .blur")).to_be_checked()
    second_page.uncheck("#view-session .blur")
    expect(page.locator("#view-session .blur")).not_to_be_checked()
    second_page.close()


def check_signal_outage_alarm(page, devices):
    alarm = page.locator("#alarm")
    devices.is_signal_enabled = False
    expect(alarm).to_contain_text("NO SIGNAL")
    expect(page.locator("#log-entries")).to_contain_text("has stopped sending")
    save_screenshot(page, "alarm")
    devices.is_signal_enabled = True
    click_button(page, "Seen")
    expect(alarm).to_be_hidden()


def finish_calibration(page, devices):
    """Skip trials 2 and 3, and pause after trial 4 has been decoded."""
    click_button(page, "Start")
    expect_heading(page, "Trial 2 of 7")
    click_button(page, "Skip")
    expect_heading(page, "Trial 3 of 7")
    devices.wait_for_samples(52)  # 5.2 s, so that this onset precedes the baseline of trial 4
    click_button(page, "Skip")
    expect_heading(page, "Trial 4 of 7")
    click_button(page, "Pause")
    expect_heading(page, "Paused")  # after the image's full duration
    expect(page.locator("#latest-outcome")).to_have_text(re.compile(r"[▲▼] 0\.\d\d"))


def skip_recommended_trials(page):
    """Check that the announced recommendation is shown next, and skip trials 5 to 7."""
    expect(page.locator("#next-explanation")).to_contain_text("nearest the target")
    recommended_image = page.locator("#next-image-name").inner_text().split()[0]
    save_screenshot(page, "session")
    click_button(page, "Start")
    expect(page.locator("#image-title")).to_have_text(recommended_image)
    for trial in (5, 6, 7):
        expect_heading(page, f"Trial {trial} of 7")
        click_button(page, "Skip")


def stop_session(page):
    """Cancel the confirmation dialog once, and then confirm it."""
    click_button(page, "Stop")
    click_button(page, "Keep recording")
    click_button(page, "Stop")
    click_button(page, "End it")
    expect_heading(page, "Finished")


def check_report_after_reload(page):
    page.reload()
    expect_heading(page, "Finished")
    save_screenshot(page, "finished")
    with page.context.expect_page() as new_page_info:
        page.get_by_text("Open the report").click()
    report_page = new_page_info.value
    expect(report_page.locator("body")).to_contain_text(MARKUP_NOTE)
    save_screenshot(report_page, "report")


def check_journal(journal_path):
    """Check that the journal has each trial's ending, and the note between the first two trials."""
    journal = list(read_journal(journal_path))
    viewings = [(event.ending, event.choice) for event in journal if event.topic == "viewing"]
    assert viewings == [
        ("blanked", None),
        ("skipped", None),
        ("skipped", None),
        ("shown", None),
        ("skipped", "recommended"),
        ("skipped", "recommended"),
        ("skipped", "recommended"),
    ]
    [note] = [event for event in journal if event.topic == "command" and event.action == "note"]
    onsets_s = [event.onset_s for event in journal if event.topic == "trial"]
    assert note.text == MARKUP_NOTE
    assert onsets_s[0] < note.time_s < onsets_s[1]


def test_operator_runs_whole_session_from_console(tmp_path, commands, closed_loop_config, stream_name, desktop):
    port = next(PORTS)
    url = f"http://127.0.0.1:{port}"
    closed_loop_config.write_text(closed_loop_config.read_text().replace("port = 0", f"port = {port}"))
    run_process = commands.start("run", "--participant", "P1", "--config", closed_loop_config)
    with open_browser() as context:
        page = context.new_page()
        wait_for_open_port(run_process, port)
        page.goto(url)
        expect_heading(page, "Waiting for the signal")
        save_screenshot(page, "waiting")
        devices = RealTimeDevices(stream_name)
        with run_periodically(devices.push_samples, 0.05):
            expect(page.locator("#cap-advice")).to_have_text("✓ All 24 channels are good")
            presenter = commands.start("present", "--config", closed_loop_config, env=desktop.environment)
            start_and_blank_first_trial(page)
            enable_blur(page)
            add_markup_note(page)
            check_tabs_share_state(page, url)
            check_signal_outage_alarm(page, devices)
            finish_calibration(page, devices)
            skip_recommended_trials(page)
            assert "Finished." in wait_for_output(presenter)
            stop_session(page)
        check_report_after_reload(page)
        participants = httpx.get(f"{url}/library/participants", trust_env=False).json()
        assert participants == [{"participant": "P1", "simulated": False, "trials": 1}]
    wait_for_output(run_process)  # it exits once its page has closed
    check_journal(next(tmp_path.glob("sessions/*/events.jsonl")))


def search_nearest_images(page, valence_weight):
    """Set the weight of valence, reload `page`, and return the names of the eight results after the query image."""
    page.fill("#valence-weight", valence_weight)
    with page.expect_response(re.compile(f"feeling={valence_weight}&")):
        page.reload()
    tiles = page.locator("#image-grid button")
    expect(tiles.first).to_contain_text("the query")
    image_names = [tile.get_attribute("title") for tile in tiles.all()[1:9]]
    assert len(image_names) == 8
    return image_names


def test_console_lists_stored_sessions_and_searches_library(commands, closed_loop_config):
    commands.run("demo", "--headless", "--trials", 2, "--speed", "max", "--config", closed_loop_config)
    console_process = commands.start("console", "--config", closed_loop_config)
    with open_browser() as context:
        page = context.new_page()
        url = console_process.stdout.readline().split()[-1]
        page.goto(url)
        expect_heading(page, "No session")
        save_screenshot(page, "empty")
        page.get_by_text("Past sessions", exact=True).click()
        expect(page.locator("#sessions tr")).to_have_text([re.compile("SIMULATED2steerendedReport")])
        save_screenshot(page, "past")

        page.get_by_text("Library", exact=True).click()
        page.get_by_title("simulated-faces-10.png").click()
        visual_matches = search_nearest_images(page, valence_weight="0")
        assert all("faces" in name for name in visual_matches)
        valence_matches = search_nearest_images(page, valence_weight="1")
        assert all(name.endswith(("-09.png", "-10.png")) for name in valence_matches)
        save_screenshot(page, "library")

        search_field = page.locator("#search-text")
        search_field.press_sequentially("a wood")  # unlike `fill`, this goes through the keydown handler
        expect(search_field).to_have_value("a wood")
        search_field.press("Enter")
        expect(page.locator("#image-grid button").first).to_contain_text("forest")


@contextlib.contextmanager
def open_stalled_connection(url, path, headers="", request_count=1):
    """Send GET requests for `path` to the console at `url`, and never read the responses."""
    port = int(url.rpartition(":")[2])
    request = f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n{headers}\r\n".encode()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(request * request_count)
        yield


def test_stalled_clients_do_not_block_session_and_blinded_policy_stays_hidden(commands, closed_loop_config, address):
    blinded_settings = closed_loop_config.read_text().replace("calibration = 4", "calibration = 4\nblind = true")
    closed_loop_config.write_text(blinded_settings)
    demo_process = commands.start("demo", "--headless", "--trials", 12, "--speed", 30, "--config", closed_loop_config)
    url = read_console_url(demo_process)
    with (
        open_stalled_connection(url, "/events?topic=signal", WEBSOCKET_UPGRADE_HEADERS),
        open_stalled_connection(url, "/api/state", request_count=500),
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        response_bodies = []
        with subscribe("recommendation", address=address) as recommendations:
            for _ in range(2):
                assert recommendations.receive(60)
                response_bodies.append(client.get("/api/state").text)
                response_bodies.append(client.get("/api/sessions").text)
        assert '"policy":"blinded"' in response_bodies[0]
        for revealing_text in ('steer"', "target", "believed"):
            assert revealing_text not in "".join(response_bodies)
        cross_origin_response = client.post("/api/stop", json={}, headers={"Origin": "http://localhost:3000"})
        assert cross_origin_response.status_code == 403
        assert len(wait_for_output(demo_process).splitlines()) == 12


@contextlib.contextmanager
def serve_dashboard(overrides):
    """Serve a console without a bus, with a session that has no stream yet. Yield its URL and its state."""
    settings = Settings().apply_overrides({"console": {"port": 0}, **overrides})
    messages = []
    with DashboardServer(threading.Event(), messages.append) as console:
        dashboard_state = console.start_server(settings).state
        dashboard_state.session_info = create_session_info(settings, choose_montage(settings.montage), "P1")
        console.show_url()
        url = messages[0].split()[-1]
        yield url, dashboard_state


def test_page_shows_simulated_badge_initial_rest_and_participant_hold():
    with serve_dashboard({}) as (url, dashboard_state), open_browser() as context:
        dashboard_state.handle_event(Session(state="started", simulated=True))
        page = context.new_page()
        page.goto(url)
        expect_heading(page, "Fitting the cap")
        expect(page.locator("#simulated")).to_be_visible()
        dashboard_state.handle_event(Order(paradigm="iaps", seed=0, first_trial=1, start_at=1, slots=[]))
        expect_heading(page, "Before the first picture")
        dashboard_state.handle_event(Hold(reason="participant"))
        expect(page.get_by_text("Waits for the participant's key")).to_be_visible()
        expect(page.get_by_role("button", name="Pause")).to_be_enabled()
        save_screenshot(page, "participant-hold")
        dashboard_state.handle_event(Hold(reason=None))
        expect(page.locator("#participant-wait")).to_be_hidden()


def write_checkerboard(path):
    squares = np.indices((6, 8)).sum(axis=0) % 2
    pixels = np.kron(255 * squares, np.ones((40, 40)))
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def wait_for_three_polls(page):
    for _ in range(3):
        page.wait_for_event("response", lambda response: response.url.endswith("/api/state"))


def test_blur_applies_on_click_while_its_request_is_delayed(tmp_path):
    write_checkerboard(tmp_path / "a.png")
    trial_event = Trial(
        trial=1, onset_s=1.0, image="a.png", label=None, arousal=None, marker="", clock_offset_s=0.0, arrived_s=1.0
    )
    overrides = {"stimulus": {"pictures": str(tmp_path)}}
    with serve_dashboard(overrides) as (url, dashboard_state), open_browser() as context:
        dashboard_state.handle_event(trial_event)
        page = context.new_page()
        intercepted_routes = []
        page.route("**/api/blur", lambda route: intercepted_routes.append(route))
        page.goto(url)
        unblurred_sharpness = measure_sharpness(page)
        blur_checkbox = page.locator("#view-session .blur")

        blur_checkbox.click()
        wait_for_three_polls(page)
        assert blur_checkbox.is_checked()
        assert dashboard_state.is_blurred is False
        assert measure_sharpness(page) < unblurred_sharpness / 4

        intercepted_routes.pop().continue_()
        wait_for_three_polls(page)
        assert blur_checkbox.is_checked()
        wait_until(lambda: dashboard_state.is_blurred)

        dashboard_state.is_blurred = False  # as another tab would
        expect(blur_checkbox).not_to_be_checked()
        assert measure_sharpness(page) == unblurred_sharpness
