"""MiniWoB++ (Liu et al., 2018; the Farama Foundation's package) as an environment, in headless Chromium.

A task is {"page": "click-button", "seed": 7}. An action is `click NAME` or `type NAME: TEXT`.
"""

import os
import random
import shutil
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from miniwob.constants import TASK_HEIGHT, TASK_WIDTH
from miniwob.dom import DOMElement
from miniwob.screenshot import get_screenshot
from selenium import webdriver

_KINDS = {"button": "button", "input_submit": "button", "a": "link", "input_radio": "radio"}
_KINDS |= {"input_checkbox": "checkbox", "input_text": "textbox", "input_password": "textbox", "textarea": "textbox"}
_FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip
# The pages allow 10 s, but an episode waits for the model and for the other episodes.
_BEGIN = """core.endEpisode(0); core.EPISODE_MAX_TIME = 1e9; Math.seedrandom(arguments[0]); core.setDataMode("train");
core.startEpisodeReal();"""
_OBSERVE = "return [WOB_DONE_GLOBAL, WOB_RAW_REWARD_GLOBAL, core.getUtterance(), core.getDOMInfo()];"


def start_chromium() -> webdriver.Chrome:
    """Start headless Chromium, cut off from the network."""
    browser = os.environ.get("MINIWOB_CHROME_BINARY") or shutil.which("chromium") or shutil.which("google-chrome")
    driver = os.environ.get("MINIWOB_CHROMEDRIVER") or shutil.which("chromedriver")
    if not browser or not driver:
        raise RuntimeError("install chromium and chromedriver, or set MINIWOB_CHROME_BINARY and MINIWOB_CHROMEDRIVER")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):  # Chromium's sandbox refuses to run as root
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class MiniWoB:
    """An environment that shows a page as lines of text, and as an image too with `screenshots`."""

    def __init__(self, screenshots: bool = False) -> None:
        self.screenshots, self.driver, self.page = screenshots, start_chromium(), ""
        self.controls: dict[str, DOMElement] = {}  # by the name that the model sees

    def reset(self, task: dict[str, Any]) -> Any:
        """Start an episode of the task's page and seed, and return its first observation."""
        if task["page"] != self.page:
            pages = {file.name.removesuffix(".html"): file for file in (files("miniwob") / "html/miniwob").iterdir()}
            if task["page"] not in pages:
                raise ValueError(f"MiniWoB++ has no page {task['page']!r}")
            self.driver.get(f"file://{pages[task['page']]}")
            self.page = task["page"]
        return self._observe(_BEGIN, int(task["seed"]))[0]

    def step(self, action: str) -> tuple[Any, float, bool]:
        """Act, and return (observation, reward, done). An action that names no control only costs its turn."""
        verb, _, rest = action.strip().partition(" ")
        name, _, text = rest.partition(": ") if verb == "type" else (rest, "", "")
        if verb not in ("click", "type") or name not in self.controls:
            return self._observe("")
        if not text:
            return self._observe("core.elementClick(arguments[0]);", self.controls[name].ref)
        self.driver.execute_script("core.elementClick(arguments[0]);", self.controls[name].ref)
        webdriver.ActionChains(self.driver).send_keys("".join(filter(str.isprintable, text))).perform()
        return self._observe("")

    def close(self) -> None:
        """Quit the browser."""
        self.driver.quit()

    def _observe(self, script: str, *arguments: int) -> tuple[Any, float, bool]:
        is_done, reward, instruction, tree = self.driver.execute_script(script + _OBSERVE, *arguments)
        self.controls = {}
        observation = {"prompt": "\n".join([instruction, *self._lines(DOMElement(tree), Counter())])}
        if self.screenshots and not is_done:
            width, height = self.driver.execute_script("return [innerWidth, innerHeight];")
            observation["image"] = get_screenshot(self.driver, width, height, TASK_WIDTH, TASK_HEIGHT)
        return observation, float(is_done and reward == 1), is_done  # partial credit is a failure

    def _lines(self, element: DOMElement, seen: Counter[str], label: str = "") -> Iterator[str]:
        """A line for each control, with its kind, name and state, and for each piece of other text."""
        if kind := _KINDS.get(element.tag):
            name = label or element.text or element.id or kind
            seen[name] += 1
            name += f" {seen[name]}" * (seen[name] > 1)
            self.controls[name] = element
            state = " (on)" if element.value is True else f": {element.value}" * bool(element.value)
            yield f"{kind} {name}{state}" if name.split()[0] != kind else name + state
        elif element.tag == "label" and (inner := [child for child in element.children if child.tag in _KINDS]):
            yield from self._lines(inner[0], seen, " ".join(child.text for child in element.children if child.text))
        elif element.text:
            yield element.text
        else:
            for child in element.children:
                yield from self._lines(child, seen)


def more_like(failed: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Propose tasks: new instances of the pages that failed, in proportion. Their seeds lie past those of the data."""
    rng = random.Random(repr(failed))
    return [{"page": rng.choice(failed)["page"], "seed": rng.randrange(10**6, 10**9)} for _ in range(count)]
