"""Run each benchmark in its own process, and write its output between its marker comments in docs/."""

import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import joblib

from benchmarks.harness import TARGET_MISSED

DOC_PAGE_PATHS = [Path(__file__).parents[1] / "docs" / name for name in ("figures.md", "reliability.md")]
TIMED_BENCHMARKS = (
    "latency",
    "sessions",
    "startup_time",
    "throughput",
    "indexing",
    "search_latency",
    "recommendation_latency",
    "frames",
    "decoding",
    "presenter",
    "soak",
    "faults",
)
UNTIMED_BENCHMARKS = ("saliency", "ranking", "closed_loop_gain", "simulator", "offline_correlation", "gaze")


def run_benchmark(benchmark):
    """Run the module `benchmark`, and print and return its output. Return None if it fails."""
    start_time = time.monotonic()
    completed_process = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{benchmark}"], stdout=subprocess.PIPE, text=True
    )
    text = completed_process.stdout.replace("loadEvents = 1\n", "").strip()  # SR Research's EDF library prints that
    print(f"\n## {benchmark}, in {time.monotonic() - start_time:.0f} s\n\n{text}", flush=True)
    return None if completed_process.returncode else text


def retry_benchmark(benchmark):
    """Run a failed benchmark again, and return its output with a missed target that reports the failure."""
    output = run_benchmark(benchmark) or "There are no figures."
    failure_row = f"| `benchmarks.{benchmark}` runs at its first try | It failed | {TARGET_MISSED} |"
    return f"{output}\n\n| Target | Measured | |\n|---|---|---|\n{failure_row}"


def format_missed_targets(outputs):
    """Return a Markdown table of the missed targets in the benchmarks' `outputs`."""
    rows = ["| Target | Measured |", "|---|---|"]
    for output in outputs:
        for line in output.splitlines():
            if line.endswith(f"{TARGET_MISSED} |"):
                rows.append(line.removesuffix(f" {TARGET_MISSED} |"))
    return "\n".join(rows)


def write_blocks(page_path, blocks):
    """Replace the text between each `<!-- NAME -->` and the next `<!-- /` of a page with `blocks[NAME]`."""

    def format_block(match):
        return f"{match['opening']}\n{blocks[match['name']]}\n\n"

    text = page_path.read_text("utf-8")
    text = re.sub(r"(?s)(?P<opening><!-- (?P<name>\w+) -->\n).*?(?=<!-- /)", format_block, text)
    page_path.write_text(text, "utf-8")


def main():
    start_time = time.monotonic()
    blocks = {benchmark: run_benchmark(benchmark) for benchmark in TIMED_BENCHMARKS}
    with ThreadPoolExecutor(2) as pool:
        untimed_outputs = pool.map(run_benchmark, UNTIMED_BENCHMARKS)
        blocks |= zip(UNTIMED_BENCHMARKS, untimed_outputs, strict=True)
    # The whole run takes an hour, so one failure must not discard the other results.
    failed_benchmarks = [benchmark for benchmark, output in blocks.items() if output is None]
    for benchmark in failed_benchmarks:
        blocks[benchmark] = retry_benchmark(benchmark)
    blocks["missed"] = format_missed_targets(blocks.values())
    machine = f"{joblib.cpu_count()} {platform.machine()} cores under {platform.system()}"
    minutes = (time.monotonic() - start_time) / 60
    blocks["run"] = (
        f"It ran on {date.today()}, on {machine} and Python {platform.python_version()}, in {minutes:.0f} min."
    )
    for page_path in DOC_PAGE_PATHS:
        write_blocks(page_path, blocks)


if __name__ == "__main__":
    main()
