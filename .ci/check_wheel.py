"""Build the wheel, and run the demo, a report and the console from it. Run this with the Python of .venv.

The wheel goes into an empty environment that borrows this one's dependencies, but cannot see the checkout. The client
distribution is installed from a git URL on Python 3.15, and from its sdist on this Python, and apps use both.
"""

import contextlib
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import check_client
from check_client import PIP_COMMAND, ROOT, run_command

from affectloop.core.bus.server import bind_bus_with_fallback

STATIC_DIRECTORY = ROOT / "console/affectloop/console/web/static"
TRIAL_COUNT = 6


def install_wheel(directory):
    """Install the full distribution into a new environment, and return that environment's interpreter."""
    run_command(*PIP_COMMAND, "wheel", "--no-deps", ROOT, directory=directory)
    (wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        wheel_files = {name for name in archive.namelist() if ".dist-info/" not in name}
    source_files = {
        path.relative_to(package.parent).as_posix()
        for package in ROOT.glob("*/affectloop")
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert wheel_files == source_files, f"The wheel and the source differ in {sorted(wheel_files ^ source_files)}."

    environment_directory = directory / "venv"
    venv.create(environment_directory, symlinks=True)
    python = environment_directory / "bin/python"
    run_command(*PIP_COMMAND, "--python", python, "install", "--no-deps", wheel, directory=directory)
    (site_packages,) = environment_directory.glob("lib/*/site-packages")
    # Python reads no .pth file in a directory that is added this way, and one of those is what points at the checkout.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    script = "import affectloop; print(*affectloop.__path__)"
    package_path = run_command(python, "-c", script, directory=directory).strip()
    assert package_path == str(site_packages / "affectloop"), f"affectloop is imported from {package_path}."
    return python


def check_session(executable, client_pythons, directory):
    """Check that the demo decodes each trial, and that an app on each of `client_pythons` receives the same events."""
    with contextlib.closing(bind_bus_with_fallback("tcp://127.0.0.1:25640")) as bus:
        # 127.1 is 127.0.0.1 in a spelling for which affectloop demands keys, so they are tested on loopback.
        address = bus.address.replace("127.0.0.1", "127.1")
    (directory / "keyed.toml").write_text(f'[bus]\naddress = "{address}"\n[access]\nkeys = "keys"\n')
    run_command(executable, "keys", "--out", "keys", directory=directory)
    demo_command = f"demo --headless --trials {TRIAL_COUNT} --speed max --out sessions/demo --config keyed.toml"
    with contextlib.ExitStack() as stack:
        apps = [stack.enter_context(check_client.start_app(python, address, directory)) for python in client_pythons]
        output = run_command(executable, *demo_command.split(), directory=directory)
        events = [json.loads(line) for line in output.splitlines()]
        assert [event["status"] for event in events] == ["ok"] * TRIAL_COUNT
        for app in apps:
            assert check_client.read_app_events(app) == events


def check_report(executable, directory):
    """Check that the demo's session in `directory` gives a report with charts."""
    run_command(executable, "report", "sessions/demo", directory=directory)
    assert "<svg" in (directory / "report.html").read_text("utf-8")


def check_console(executable, directory):
    """Check that the console serves every static file of the checkout unchanged."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([executable, "console"], cwd=directory, stdout=subprocess.PIPE, text=True) as console:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", console.stdout.readline())[0]
            for path in STATIC_DIRECTORY.iterdir():
                with opener.open(f"{url}/{path.name}", timeout=30) as response:
                    assert response.read() == path.read_bytes(), path.name
        finally:
            console.terminate()


def main():
    """Install the wheel and the client in a temporary directory, and run every check."""
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor() as executor:
        directory = Path(temporary_directory).resolve()
        git_url = check_client.create_git_url(directory)
        git_installation = executor.submit(check_client.install_client, "python3.15", git_url, directory / "from-git")
        full_installation = executor.submit(install_wheel, directory)
        client_wheel = check_client.build_wheel_from_sdist(directory)
        sdist_python = check_client.install_client(sys.executable, client_wheel, directory / "from-sdist")
        check_client.check_types(sdist_python, directory)
        python = full_installation.result()
        executable = python.with_name("affectloop")

        # The full distribution must work beside the client, and after the client is uninstalled.
        run_command(*PIP_COMMAND, "--python", python, "install", "--no-deps", client_wheel, directory=directory)
        check_session(executable, [git_installation.result(), sdist_python], directory)
        run_command(*PIP_COMMAND, "--python", python, "uninstall", "--yes", "affectloop-client", directory=directory)
        check_report(executable, directory)
        check_console(executable, directory)
    print("The demo, a report and the console work from the wheel alone, and the client receives the demo's events.")


if __name__ == "__main__":
    main()
