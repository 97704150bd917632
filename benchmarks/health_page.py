"""The size of a long run's health, and how soon its page is drawn in Chromium."""

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from gradsan.findings.health_log import HealthLog, Label, Sample, pack, stride_at
from gradsan.findings.model import Coverage
from gradsan.findings.report import Process, Report
from gradsan.findings.storage import write_report

PARAMETERS, STEPS, TARGET = 1_000, 1_000_000, 2.0
DRAWN = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def simulated():
    """Each number is random, so that none is short."""
    names = [f"model.blocks.{at // 16}.part_{at // 2 % 8}.{('weight', 'bias')[at % 2]}" for at in range(PARAMETERS)]
    labels = [Label(at, name, "float32[512, 512]", 512**2, "AdamW") for at, name in enumerate(names)]
    log, step, noise = HealthLog(), 0, random.Random(0).lognormvariate
    while step < STEPS:
        rows = [
            (at, "trained", [size * noise(0, 0.4) for size in (0.1, 10, 1e-3, 0.01, 0.01)]) for at in range(PARAMETERS)
        ]
        log.add(Sample(step, "AdamW", labels, pack(rows), noise(0, 0.1), {"AdamW": 1e-3}))
        step += stride_at(step)
    coverage = Coverage(STEPS, STEPS, STEPS // 100)
    return Report(findings=[], coverage=coverage, processes=[Process(1, None, coverage)], health=log.health())


def opening_seconds(page):
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser, times = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags), []
        for _ in range(5):
            tab, began = browser.new_page(), time.perf_counter()
            tab.goto(page.as_uri())
            tab.wait_for_selector(".charts .uplot")
            tab.evaluate(DRAWN)
            times.append(time.perf_counter() - began)
            tab.close()
    return statistics.median(times)


def main():
    with tempfile.TemporaryDirectory() as folder:
        stored, page = Path(folder, "report.json"), Path(folder, "report.html")
        write_report(simulated(), stored)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "gradsan", "report", "--html", page, stored], check=True)
        writing, opening = time.perf_counter() - began, opening_seconds(page)
        print(f"report {stored.stat().st_size / 1e6:.1f} MB, page {page.stat().st_size / 1e6:.1f} MB")
    print(f"the page is written in {writing:.1f} s, and opens in {opening:.2f} s (target: {TARGET:.0f} s)")
    return opening > TARGET


if __name__ == "__main__":
    sys.exit(main())
