"""The content types and contents of the page's files."""

import mimetypes
import threading

import httpx

from affectloop.console.web.dashboard_server import DashboardServer
from affectloop.console.web.static_files import STATIC_DIRECTORY
from affectloop.core.config.settings import Settings

EXPECTED_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def test_content_types_are_independent_of_windows_registry(monkeypatch):
    mimetypes.init()  # which reads the registry on Windows
    for suffix in EXPECTED_TYPES:
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    assert mimetypes.guess_file_type("console.js")[0] == "text/plain"
    messages = []
    with DashboardServer(threading.Event(), messages.append) as console:
        console.start_server(Settings().apply_overrides({"console": {"port": 0}}))
        console.show_url()
        url = messages[0].split()[-1]
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            for path in STATIC_DIRECTORY.iterdir():
                response = client.get(path.name)
                assert response.headers["content-type"] == f"{EXPECTED_TYPES[path.suffix]}; charset=utf-8"
                assert response.content == path.read_bytes()
            assert client.get("/").content == (STATIC_DIRECTORY / "index.html").read_bytes()
            assert client.get("/..%5Capp.py").status_code == 404
