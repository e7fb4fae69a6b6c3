import re
import shutil
import threading

from affectloop.console.demo.session import DemoOptions, prepare_demo_settings, run_demo
from affectloop.console.observer import SessionObserver
from affectloop.console.replay import replay
from affectloop.console.report import render
from affectloop.core import subscribe
from affectloop.core.config.settings import Settings, load_settings
from affectloop.core.session.directory import read_session_info
from tests.support.cli_runner import wait_until
from tests.support.live_session import FakeLslDevice
from tests.support.session_results import read_topic_events

POLICY_TERMS = re.compile(r"explore|least sure", re.IGNORECASE)


class StopAtRecommendation(SessionObserver):
    def __init__(self):
        self.stop = threading.Event()

    def on_event(self, event):
        if event.topic == "recommendation":
            self.stop.set()


def read_visible_text(directory):
    """Return the report and every file but session.json, which `--resume` and `replay` need the policy from."""
    paths = (path for path in directory.iterdir() if path.name != "session.json")
    return render([directory]) + "".join(path.read_text("latin-1") for path in paths)


def test_policy_stays_hidden_after_early_stop_until_unblind_command(commands, config, tmp_path):
    settings = load_settings(config).apply_overrides({"loop": {"policy": "explore", "blind": True}})
    observer = StopAtRecommendation()
    session = run_demo(settings, DemoOptions(trial_count=12, speed=100), tmp_path / "stopped", observer, observer.stop)
    assert read_session_info(session).state == "ended"
    assert read_topic_events(session, "recommendation")
    assert not POLICY_TERMS.search(read_visible_text(session))

    (tmp_path / "other.toml").write_text(
        f'[loop]\npolicy = "steer"\nblind = false\n[bus]\naddress = "{settings.bus.address}"\n'
    )
    replay_process = commands.start("replay", session, "--out", "replayed", "--config", "other.toml")
    output_texts = replay_process.communicate(timeout=120)
    assert not POLICY_TERMS.search("".join(output_texts) + read_visible_text(tmp_path / "replayed"))
    assert not read_session_info(tmp_path / "replayed").reanalysis

    assert "The policy is explore." in commands.run("unblind", session)
    assert "explore" in render([session])
    assert "unblinded on request" in read_session_info(session).notes[-1]
    replay(session, tmp_path / "unblinded")
    (unblinding,) = read_topic_events(tmp_path / "unblinded", "unblinding")
    assert "least sure" in unblinding.recommendations[0].reason


def test_live_session_stays_blinded_in_presenter_files_and_across_resume(
    commands, config, stream_name, address, desktop, tmp_path
):
    demo_settings = prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())
    shutil.copytree(demo_settings.retrieval.library, tmp_path / "library")
    stimulus = demo_settings.stimulus
    config.write_text(
        f"{config.read_text()}[stimulus]\npictures = '{stimulus.pictures}'\nnorms = '{stimulus.norms}'\n"
        "norms_scale = [-1, 1]\n[retrieval]\nlibrary = 'library'\n[loop]\npolicy = 'explore'\nblind = true\n"
    )
    device = FakeLslDevice(stream_name)
    run_process = commands.start("run", "--participant", "P1", "--config", config)
    with subscribe(address=address, follow=True) as bus_events:
        assert device.signal_outlet.wait_for_consumers(60)
        presenter = commands.start("present", "--config", config, env=desktop.environment)
        wait_until(lambda: getattr(bus_events.receive(1), "topic", None) == "order")
        output_texts = [stop_process(presenter), stop_process(run_process)]
        (directory,) = (path.parent for path in tmp_path.glob("sessions/*/session.json"))
        run_process = commands.start("run", "--resume", directory)
        wait_until(lambda: getattr(bus_events.receive(1), "state", None) == "resumed")
        output_texts.append(stop_process(run_process))
    (presentation,) = tmp_path.glob("sessions/*/presentation.jsonl")
    assert "The presenter process finished." in (directory / "presenter.log").read_text("utf-8")
    assert "affectloop unblind" in output_texts[-1]
    visible_text = "".join(output_texts) + presentation.read_text("utf-8") + read_visible_text(directory)
    assert not POLICY_TERMS.search(visible_text)


def stop_process(process):
    """Stop `process` in an orderly way, and return its standard output and standard error."""
    process.terminate()
    return "".join(process.communicate(timeout=60))
