"""Drives a real Chromium that can resolve no name, and checks a page's text for defects."""

import base64
import contextlib
import shutil
from pathlib import Path

from selenium import webdriver

from tests.support import eventually

#: Returns a sentence for each piece of visible text that is cut off or that meets another.
_TEXT_DEFECTS = """
const pieces = [];
const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
while (walker.nextNode()) {
  const node = walker.currentNode;
  let parent = node.parentElement;
  while (getComputedStyle(parent).display === "contents") parent = parent.parentElement;
  if (!node.data.trim() || !parent.checkVisibility({ visibilityProperty: true })) continue;
  if (parent.closest(".hoverlayer, pre")) continue;
  const range = document.createRange();
  range.selectNodeContents(node);
  for (const box of range.getClientRects()) {
    if (box.width && box.height) pieces.push({ node, parent, box, text: node.data.trim() });
  }
}
const defects = [];
const page = document.documentElement;
if (page.scrollWidth > page.clientWidth) defects.push("the page scrolls sideways");
const FRAMES = "svg, section, button, .tiles > div, .attempts > div, td, th";
for (const { parent, box, text } of pieces) {
  for (let frame = parent; frame; frame = frame.parentElement) {
    if (!frame.matches(FRAMES) && getComputedStyle(frame).overflow === "visible") continue;
    const edge = frame.getBoundingClientRect();
    const over = Math.max(
      edge.left - box.left, box.right - edge.right, edge.top - box.top, box.bottom - edge.bottom);
    if (over > 1) defects.push(`${text} is cut off by ${frame.tagName}`);
  }
}
pieces.sort((a, b) => a.box.top - b.box.top);
pieces.forEach((a, index) => {
  for (let i = index + 1; i < pieces.length && pieces[i].box.top < a.box.bottom - 2; i++) {
    const b = pieces[i];
    const shared = Math.min(a.box.right, b.box.right) - Math.max(a.box.left, b.box.left);
    if (shared > 1 && a.node !== b.node) defects.push(`${a.text} overlaps ${b.text}`);
  }
});
return defects;
"""


class Browser:
    """One tab."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, path, width=1280, *, dark=False, touch=False):
        """Loads a page, and checks that it drew without an error and fetched nothing."""
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.cdp("Emulation.setEmulatedMedia", features=[scheme])
        self.cdp("Emulation.setTouchEmulationEnabled", enabled=touch)
        self._set_size(width)
        self.driver.get(Path(path).absolute().as_uri())
        self.settle()
        assert self.js("performance.getEntriesByType('resource').length") == 0
        return self

    def resize(self, width):
        self._set_size(width)
        self.settle()

    def settle(self):
        """Waits until the page has reacted to what was done to it."""
        self.driver.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        )
        eventually(lambda: self.js("document.body.classList.contains('drawn')"))
        assert [
            entry for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"
        ] == []

    def js(self, expression):
        """Evaluates JavaScript, in which `all(selector)` and `charts` are arrays of elements."""
        return self.driver.execute_script(
            "const all = (selector) => [...document.querySelectorAll(selector)];"
            f"const charts = all('.chart'); return {expression}"
        )

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        """The text of each visible element that matches."""
        return self.js(f"all({selector!r}).filter(e => e.checkVisibility()).map(e => e.innerText)")

    def text_defects(self):
        return self.driver.execute_script(_TEXT_DEFECTS)

    def cdp(self, command, **parameters):
        return self.driver.execute_cdp_cmd(command, parameters)

    def screenshot(self, height=None):
        """The page as a PNG: all of it, or that many pixels from its top."""
        width, whole = self.js("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height or whole, "scale": 1}
        shot = self.cdp("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(shot["data"])

    def pdf(self):
        return base64.b64decode(self.cdp("Page.printToPDF")["data"])

    def _set_size(self, width):
        self.cdp(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=800,
            deviceScaleFactor=1,
            mobile=False,
        )


def has_chromium():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "hide-scrollbars"):
        options.add_argument(f"--{flag}")
    options.add_argument("--disable-background-networking")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, Selenium looks nothing up and reports nothing.
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield Browser(driver)
