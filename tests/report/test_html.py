"""The page, in a real Chromium that can resolve no name."""

import shutil
from pathlib import Path

import pytest
from selenium import webdriver

from tests.support import eventually
from tests.support.jsonl_runs import NASTY, imported, invoke, line, pretraining, steps, summary


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1200,900"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, Selenium looks nothing up and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def show(browser, *args):
    """Returns a function that evaluates JavaScript on the drawn page."""
    invoke("report", "runs/job", "--html", "page.html", *args)
    assert Path("page.html").stat().st_size < 10_000_000
    browser.get(Path("page.html").absolute().as_uri())

    def js(expression):
        charts = "const charts = [...document.querySelectorAll('.chart')];"
        return browser.execute_script(f"{charts} return {expression}")

    eventually(lambda: js("document.body.classList.contains('drawn')"))
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    assert js("performance.getEntriesByType('resource').length") == 0
    return js


def test_the_page_draws_everything_offline(browser):
    imported(pretraining(8, 600))
    js = show(browser, "--price-per-hour", 10)
    kinds = js("charts.map(chart => chart.data.at(-1).type)")
    assert kinds == ["bar", "bar", "bar", "scatter", "scatter", "heatmap"]
    assert js("charts.every(chart => chart.querySelector('.trace path, .hm image'))")
    text, report = js("document.body.textContent"), summary()
    shown = [item["message"] for item in report["findings"] + report["advice"]]
    assert all(x in text for x in (f"{report['goodput']:.1%}", "loss.backward()", *shown))
    peaks = js("charts.at(-1).data[0].z.map(row => row.filter(x => x > 1.15).length)")
    assert peaks.index(max(peaks)) == 5

    zoom = ["2026-01-01 00:10", "2026-01-01 00:20"]
    js(f"void Plotly.relayout(charts[3], {{'xaxis.range': {zoom}}})")
    eventually(lambda: js("charts[2].layout.xaxis.range") == zoom)


def test_thinning_keeps_spikes_and_marks_values_that_are_not_finite(browser):
    lines = steps(0, 0, 19_999, values={"loss": 2, "tokens": 8})
    lines[2 * 7777 + 1] |= {"values": {"loss": 90}}
    lines[2 * 9999 + 1] |= {"values": {"loss": "NaN"}}
    imported([*lines, line(20_000, "START_STEP", 20_000), *steps(20_050, 20_001, 20_500)])
    js = show(browser)
    times, losses = js("charts.slice(3).map(chart => chart.data)")
    assert max(filter(None, times[0]["y"])) == 50 and max(filter(None, losses[0]["y"])) == 90
    assert len(losses[1]["y"]) < 700 and any("step 7777" in text for text in losses[1]["text"])
    assert losses[2]["text"] == ["NaN or infinite at step 9999"]


def test_users_text_stays_text(browser):
    lines = []
    for rank in range(3):
        own = {"rank": rank, "host": NASTY, "role": NASTY, "run": NASTY, "metadata": {NASTY: NASTY}}
        lines += [line(0, "START_JOB", **own)]
        for step in range(60):
            lines += [
                line(step, "START_STEP", step, rank=rank, values={NASTY: step}),
                line(step + 0.5, "START_SECTION", name="sync", rank=rank),
                line(step + 0.6, "END_SECTION", name="sync", rank=rank),
                line(step + 0.7, "START_CUSTOM_BADPUT_EVENT", name="<b>x</b><br>", rank=rank),
                line(step + 0.8, "END_CUSTOM_BADPUT_EVENT", rank=rank),
            ]
        error = dict.fromkeys(("type", "message", "traceback", "actor"), NASTY)
        lines.append(line(60 + rank, "FAILURE", rank=rank, details=error))
    imported(lines)
    js = show(browser)
    assert (
        js("window.hacked") is None and js("document.querySelectorAll('main a, img').length") == 0
    )
    plain = NASTY.replace("\x1b", "\\x1b")
    assert js("['h1', 'pre'].map(tag => document.querySelector(tag).textContent)") == [plain] * 2
    assert "custom:<b>x</b><br>" in js("charts[0].textContent")
    assert "</script><img" in js("charts.at(-1).textContent")


def test_hundreds_of_attempts_with_long_tracebacks_stay_small(browser):
    lines = []
    for attempt in range(210):
        values = {f"value {index}": attempt for index in range(14)}
        error = {"type": "E", "traceback": "<" * 30_000}
        lines += [
            line(attempt * 9, "START_JOB"),
            *steps(attempt * 9, attempt * 5, attempt * 5 + 5, values=values),
            line(attempt * 9 + 7, "FAILURE", details=error),
        ]
    imported(lines)
    assert "The latest 200 of 210" in show(browser)("document.body.textContent")


def test_a_period_with_nothing_in_it_says_so(browser):
    imported(steps(0, 1, 3))
    assert "No time was recorded" in show(browser, "--until", 5)("document.body.textContent")
