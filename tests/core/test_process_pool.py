import os
import subprocess
import sys

SCRIPT = "from affectloop.core.process_pool import *; print(map_in_processes(pow, [(2, 3), (3, 2), (5, 2)], 2))"


def test_results_are_in_order_with_non_ascii_temporary_directory(tmp_path):
    environment = os.environ | {"JOBLIB_TEMP_FOLDER": str(tmp_path / "Jörg")}
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, timeout=120)
    assert process.stderr == b""
    assert process.stdout.strip() == b"[8, 9, 25]"
