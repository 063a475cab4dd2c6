"""The pages, in one real Chromium that can resolve no name."""

from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support import eventually
from tests.support.browser import chromium, has_chromium
from tests.support.jsonl_runs import (
    NASTY,
    T0,
    as_bytes,
    imported,
    invoke,
    line,
    pretraining,
    restarted,
    sectioned,
    steps,
    summary,
)

# One group, so that parallel workers do not each start a browser.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("chromium")]


@pytest.fixture(scope="module")
def browser():
    if not has_chromium():
        pytest.skip("needs chromium and chromedriver")
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """The directory of a run with crashes, a stall and a straggler, and of its `page.html`."""
    directory = tmp_path_factory.mktemp("eventful")
    run = directory / "job"
    invoke("import", "-", "--into", run, input=as_bytes(pretraining(8, 600, sections=True)))
    invoke("report", run, "--html", directory / "page.html", "--price-per-hour", 10)
    return directory


def show(browser, *args, **options):
    """Opens the page of runs/job, and returns a function that evaluates JavaScript on it."""
    invoke("report", "runs/job", "--html", "page.html", *args)
    assert Path("page.html").stat().st_size < 10_000_000
    return browser.open("page.html", **options).js


def press(browser, *keys):
    ActionChains(browser.driver).send_keys(*keys).perform()
    browser.settle()


def tab_to(browser, selector):
    """Presses Tab until such an element has the focus."""
    for _ in range(60):
        if browser.js(f"document.activeElement.matches({selector!r})"):
            return
        ActionChains(browser.driver).send_keys(Keys.TAB).perform()
    pytest.fail(f"the keyboard does not reach {selector}")


def time_ranges(browser):
    return browser.js("all('#timeline .chart').map(chart => chart.layout.xaxis.range)")


def brightness(browser, selector, prop):
    color = browser.js(f"getComputedStyle(all({selector!r})[0]).{prop}")
    return sum(map(float, color[color.index("(") + 1 : -1].split(",")[:3])) / 3


def test_the_page_draws_everything_offline(browser, eventful):
    js = browser.open(eventful / "page.html").js
    kinds = js("charts.map(chart => chart.data.at(-1).type)")
    assert kinds == ["bar", "scatter", "scatter", "heatmap"]
    assert js("charts.every(chart => chart.querySelector('.trace path, .hm image'))")
    assert len(browser.texts("#categories .bar")) == 10 and len(browser.texts(".attempts div")) == 4
    text = js("all('main')[0].textContent")
    report = summary(eventful / "job")
    shown = [item["message"] for item in report["findings"] + report["advice"]]
    assert all(x in text for x in (f"{report['goodput']:.1%}", "loss.backward()", *shown))
    peaks = js("charts.at(-1).data[0].z.map(row => row.filter(x => x > 1.15).length)")
    assert peaks.index(max(peaks)) == 5


def test_dragging_over_one_chart_zooms_all_charts_of_time(browser, eventful):
    browser.open(eventful / "page.html")
    start, end = time_ranges(browser)[0]
    browser.js("charts[1].scrollIntoView({block: 'center'})")
    ActionChains(browser.driver).drag_and_drop_by_offset(browser.js("charts[1]"), 100, 0).perform()
    browser.settle()
    ((since, until),) = set(map(tuple, time_ranges(browser)))
    shares = [(time - start) / (end - start) for time in (since, until)]
    assert shares == pytest.approx([0.49, 0.58], abs=0.02)


def test_thinning_keeps_spikes_and_marks_values_that_are_not_finite(browser):
    lines = steps(0, 0, 19_999, values={"loss": 2, "tokens": 8})
    lines[2 * 7777 + 1] |= {"values": {"loss": 90}}
    lines[2 * 9999 + 1] |= {"values": {"loss": "NaN"}}
    imported([*lines, line(20_000, "START_STEP", 20_000), *steps(20_050, 20_001, 20_500)])
    js = show(browser)
    times, losses = js("charts.slice(1).map(chart => chart.data)")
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
    assert "custom:<b>x</b><br>" in js("all('#categories')[0].textContent")
    assert "<b>" not in js("charts[0].data.map(trace => trace.name).join()")
    assert "</script><img" in js("charts.at(-1).textContent")
    browser.resize(360)
    assert browser.text_defects() == []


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
    assert "The latest 200 of 210" in show(browser, width=360)("document.body.textContent")
    assert browser.text_defects() == []
    assert len(browser.texts("#attempts tbody tr")) == 10
    browser.find("#attempts .table > button").click()
    assert len(browser.texts("#attempts tbody tr")) == 200


def test_a_period_with_nothing_in_it_says_so(browser):
    imported(steps(0, 1, 3))
    assert "No time was recorded" in show(browser, "--until", 5)("document.body.textContent")


def test_the_check_of_text_finds_text_that_is_cut_off_or_overprinted(browser, eventful):
    browser.open(eventful / "page.html")
    browser.js("all('.tiles b')[0].style.cssText = 'overflow: hidden; width: 9px'")
    browser.js(
        "all('.xtick text').forEach(label => label.setAttribute('transform', 'translate(99)'))"
    )
    defects = " ".join(browser.text_defects())
    assert "is cut off by B" in defects and "overlaps" in defects


@pytest.mark.parametrize("width", [360, 390, 1280])
def test_no_text_is_cut_off_or_overprinted(browser, eventful, width):
    browser.open(eventful / "page.html", width)
    assert browser.text_defects() == []
    browser.js("all('[data-zoom]')[0].click()")
    browser.settle()
    assert browser.text_defects() == []


def test_no_text_of_the_fleet_page_is_cut_off_on_a_phone(browser, eventful):
    invoke("fleet", eventful, "--html", "fleet.html")
    assert browser.open("fleet.html", 360).text_defects() == []


def test_no_text_is_cut_off_or_overprinted_after_a_resize(browser, eventful):
    browser.open(eventful / "page.html", 1280)
    for width in (360, 700, 1101):
        browser.resize(width)
        assert browser.text_defects() == []
        assert browser.js("charts.every(chart => chart.layout.width == chart.clientWidth)")


def test_the_first_screen_has_the_costliest_thing_with_cause_evidence_and_action(browser):
    error = {"type": "OutOfMemoryError", "message": "CUDA out of memory"}
    imported([line(0, "START_JOB"), *steps(0, 1, 90), line(90, "FAILURE", details=error)])
    js = show(browser, width=390)
    assert browser.texts("#lead dt") == ["Cause", "Evidence", "Action"]
    assert "ran out of memory" in browser.texts("#lead")[0]
    assert js("all('#lead')[0].getBoundingClientRect().bottom < innerHeight")
    assert "1 min 30 s of training was never saved" in browser.texts(".unsaved")[0]
    assert "No advice" not in js("document.body.innerText")


def test_the_page_shows_what_a_step_is_made_of(browser):
    imported(sectioned(100, lambda step: step % 10 == 0, forward=0.3, backward=0.6))
    show(browser)
    assert browser.texts("#step .name") == ["backward", "forward", "rest of step"]
    assert browser.texts("#step .bar > span") == ["600 ms", "300 ms", "100 ms"]
    assert "timed on 10 of 99 steps" in browser.texts("#step")[0]


def test_incidents_sort_by_keyboard(browser, eventful):
    browser.open(eventful / "page.html")
    totals = "all('#incidents td.total').map(cell => Number(cell.dataset.sort))"
    by_time = browser.js(totals)
    assert by_time not in (sorted(by_time), sorted(by_time, reverse=True))
    tab_to(browser, "#incidents th:nth-child(10) button")
    press(browser, Keys.ENTER)
    assert browser.js(totals) == sorted(by_time, reverse=True)
    press(browser, Keys.SPACE)
    assert browser.js(totals) == sorted(by_time)
    assert browser.texts("#incidents th[aria-sort=ascending]") == ["total"]


def test_each_incident_is_marked_at_its_time_and_its_terms_are_explained(browser, eventful):
    browser.open(eventful / "page.html")
    report = summary(eventful / "job")
    left, width = browser.js(
        "[all('.nsewdrag')[0].getBoundingClientRect()].flatMap(r => [r.left, r.width])"
    )
    marks = browser.js(
        "all('.markers button').map(e => e.getBoundingClientRect()).map(r => r.left + r.width / 2)"
    )
    shares = [
        (i["time"] - report["start"]) / report["elapsed_seconds"] for i in report["incidents"]
    ]
    assert marks == pytest.approx([left + share * width for share in shares], abs=1.5)
    assert {"notice", "redone"} <= set(browser.texts("#incidents dt"))


def test_the_keyboard_zooms_to_an_incident_and_back_to_the_whole_run(browser, eventful):
    browser.open(eventful / "page.html")
    whole = time_ranges(browser)
    incident = summary(eventful / "job")["incidents"][-1]
    tab_to(browser, "#incidents tr:last-child [data-zoom]")
    press(browser, Keys.ENTER)
    ((since, until),) = set(map(tuple, time_ranges(browser)))
    assert since < incident["time"] < incident["time"] + incident["downtime_seconds"] < until
    assert until - since < 2 * incident["seconds"]
    assert 0 <= browser.js("Math.round(all('#timeline')[0].getBoundingClientRect().top)") < 100
    labels = browser.texts(".attempts > div")
    assert [label.split()[:2] for label in labels] == [["Attempt", "3"], ["Attempt", "4"]]

    tab_to(browser, "[data-move=whole]")
    press(browser, Keys.ENTER)
    assert time_ranges(browser) == whole


def test_zooming_rescales_the_y_axis(browser, eventful):
    browser.open(eventful / "page.html")
    loss_range = "all('[aria-label=loss]')[0].layout.yaxis.range"
    low, high = browser.js(loss_range)
    browser.find(".markers button:last-child").click()
    browser.settle()
    zoomed_low, zoomed_high = browser.js(loss_range)
    assert low < zoomed_low < zoomed_high < (low + high) / 2


def test_a_swipe_over_a_chart_scrolls_the_page(browser, eventful):
    browser.open(eventful / "page.html", 390, touch=True)
    whole = time_ranges(browser)
    for index in (0, 1, -1):
        browser.js(f"charts.at({index}).scrollIntoView({{block: 'center'}})")
        browser.settle()
        before, y = browser.js(f"[scrollY, charts.at({index}).getBoundingClientRect().top + 50]")
        browser.cdp("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": 220, "y": y}])
        for distance in range(20, 201, 20):
            point = {"x": 220, "y": y + distance}
            browser.cdp("Input.dispatchTouchEvent", type="touchMove", touchPoints=[point])
        browser.cdp("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        eventually(lambda before=before: browser.js("scrollY") < before - 100)
    assert time_ranges(browser) == whole


def test_the_dark_theme_reaches_the_charts_and_paper_stays_light(browser, eventful):
    browser.open(eventful / "page.html", dark=True)
    assert brightness(browser, "section", "backgroundColor") < 60
    assert brightness(browser, ".xtick text", "fill") > 140
    browser.js(
        "addEventListener('beforeprint', () => window.printed = [all('details:not([open])').length,"
        "getComputedStyle(all('section')[0]).backgroundColor,"
        "Math.max(...all('.main-svg').map(svg => svg.getBoundingClientRect().right))"
        " - all('main')[0].getBoundingClientRect().left])"
    )
    assert browser.pdf().startswith(b"%PDF")
    closed, background, chart_right = browser.js("window.printed")
    assert (closed, background) == (0, "rgb(255, 255, 255)") and chart_right <= 700
    browser.settle()
    assert brightness(browser, ".xtick text", "fill") > 140


def test_no_text_is_cut_off_or_overprinted_on_paper(browser, eventful):
    browser.open(eventful / "page.html", 720)
    browser.cdp("Emulation.setEmulatedMedia", media="print")
    browser.js("dispatchEvent(new Event('beforeprint'))")
    browser.settle()
    assert browser.text_defects() == [] and browser.texts("[data-move], [data-zoom]") == []


@pytest.mark.parametrize(("idle", "is_green"), [(88, False), (1, True)])
def test_the_goodput_tile_is_green_only_when_goodput_is_high(browser, idle, is_green):
    imported([line(0, "START_JOB"), *steps(idle, 1, 100 - idle), line(100, "END_JOB")])
    color = show(browser)("getComputedStyle(all('.tiles b')[0]).color")
    red, green, _ = map(int, color[4:-1].split(","))
    assert (green > red) == is_green


def test_a_window_says_so_and_shows_no_outcome_from_outside_it(browser):
    imported(restarted())
    js = show(browser, "--since", T0 + 135, "--until", T0 + 150.5)
    text = js("document.body.innerText")
    assert "This is a window of the run" in text and "Attempt 2" in text
    assert "completed" not in text and "killed" not in text and "120" not in text


def test_a_comparison_is_a_small_page_that_keeps_users_text_as_text(browser):
    for name, forward in (("a", 0.2), ("b", 0.6)):
        start = line(0, "START_JOB", metadata={NASTY: NASTY + name})
        imported([start, *sectioned(30, forward=forward, **{NASTY: 0.1})], f"runs/{name}")
    invoke("compare", "runs/a", "runs/b", "--html", "page.html")
    assert Path("page.html").stat().st_size < 100_000
    for width in (360, 1280):
        browser.open("page.html", width)
        assert browser.text_defects() == []
    assert "slower" in browser.texts("#lead h2")[0]
    assert browser.texts("#changes .name")[0] == "forward"
    assert browser.js("window.hacked") is None and browser.js("all('main a, img').length") == 0
