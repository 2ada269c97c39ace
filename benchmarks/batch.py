"""A vendor batch from the command, at ten times the rows: its CPU and its memory."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time

from .harness import TOKEN, in_process, peak_megabytes, report

ROWS = 100_000
VENDORS = ("openai", "anthropic", "gemini")
REVIEW = "It came a day late and the box was dented, but it works and I would buy it again. " * 3


def cost(vendor, rows):
    """Return CPU seconds and peak megabytes. The scripted service has a process of its own."""
    from reasonix import cli

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    service = subprocess.Popen([sys.executable, "-m", "benchmarks.batch"], **pipes)
    with service, tempfile.TemporaryDirectory() as folder:
        source, output = f"{folder}/in.csv", f"{folder}/out.csv"
        with open(source, "w") as file:
            file.write("id,text\n")
            file.writelines(f'{number},"{number}: {REVIEW}"\n' for number in range(rows))
        os.environ["BENCHMARK_KEY"] = TOKEN
        server = ["--base-url", service.stdout.readline().strip(), "--key-env", "BENCHMARK_KEY"]
        task = ["--prompt", "Rate: {text}", "--schema", "mood: happy|unhappy, stars: int"]
        command = ["batch", source, "-o", output, "-m", f"{vendor}/m", "--vendor-batch"]
        start = time.process_time()
        with contextlib.redirect_stderr(io.StringIO()) as said:
            cli.main([*command, *task, *server])
        assert f"{rows} ok, 0 failed; 0 resumed" in said.getvalue(), said.getvalue()
    return time.process_time() - start, peak_megabytes()


def run(url, rows=ROWS):
    for vendor in VENDORS:
        small, lean = in_process(cost, vendor, rows // 10)
        large, peak = in_process(cost, vendor, rows)
        name = f"A batch of {rows:,} rows at {vendor}"
        report(f"{name}, CPU against a tenth", f"{small:.1f} s to {large:.1f} s", large / small, 12)
        report(f"{name}, memory", f"{lean:.0f} MB to {peak:.0f} MB", peak, 100)


if __name__ == "__main__":
    from reasonix.testing.batches import ScriptedBatchService

    with ScriptedBatchService('{"mood": "happy", "stars": 4}') as scripted:
        print(scripted.url, flush=True)
        sys.stdin.read()
