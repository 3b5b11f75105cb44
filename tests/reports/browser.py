"""Drives a real Chromium through its DevTools protocol, with real mouse and keyboard events."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from candle_cli.imaging.reading import decode

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)
HELPERS = """
var all = selector => [...document.querySelectorAll(selector)];
var one = selector => document.querySelector(selector);
var texts = selector => all(selector).map(element => element.textContent.trim());
var frame = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
var until = async test => {
  for (let count = 0; !test(); count++) { if (count > 2000) throw `never: ${test}`; await frame(); }
};
"""
KEY_CODES = {"Enter": 13, "Escape": 27}


@contextmanager
def open_browser(profile):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program or os.name != "posix":
        pytest.skip("needs chromium on PATH")
    flags = [*FLAGS.split(), f"--user-data-dir={profile}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads commands from file descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


class Browser:
    """One tab. A script error in the page fails the test."""

    def __init__(self, process):
        self._process, self._received, self._session, self._calls = process, b"", {}, 0
        self._events = []
        tab = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **tab)
        self._call("Page.enable")
        self._call("Runtime.enable")
        self._call("Page.addScriptToEvaluateOnNewDocument", source=HELPERS)

    def _read(self):
        while b"\0" not in self._received:
            more = self._process.stdout.read1()
            assert more, "the browser has ended"
            self._received += more
        text, _, self._received = self._received.partition(b"\0")
        message = json.loads(text)
        assert message.get("method") != "Runtime.exceptionThrown", message
        self._events.append(message.get("method"))
        return message

    def _call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._read()).get("id") != self._calls:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _navigate(self, method, **params):
        self._events.clear()
        self._call(method, **params)
        while "Page.frameStoppedLoading" not in self._events:
            self._read()
        self.get("frame()")

    def open(self, path, width=1280, height=800):
        window = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **window)
        self._navigate("Page.navigate", url=Path(path).resolve().as_uri())

    def back(self):
        history = self._call("Page.getNavigationHistory")
        entry = history["entries"][history["currentIndex"] - 1]
        self._navigate("Page.navigateToHistoryEntry", entryId=entry["id"])

    @contextmanager
    def as_printed(self):
        self._call("Emulation.setEmulatedMedia", media="print")
        yield
        self._call("Emulation.setEmulatedMedia", media="")

    def get(self, script):
        """The value of a script, which may use the functions in `HELPERS`."""
        answer = self._call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.get(f"texts({selector!r})")

    def box(self, selector):
        return self.get(f"frame().then(() => one({selector!r}).getBoundingClientRect().toJSON())")

    def click(self, selector, drag=(0, 0), count=1):
        """Press the mouse on an element's centre, move it by `drag`, and release it."""
        self.get(f"one({selector!r}).scrollIntoView({{block: 'nearest', inline: 'nearest'}})")
        box = self.box(selector)
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind, moved in (("mousePressed", 0), ("mouseMoved", 1), ("mouseReleased", 1)):
            place = {"x": x + moved * drag[0], "y": y + moved * drag[1]}
            self._call(
                "Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **place
            )

    def press(self, *keys, shift=False):
        for key in keys:
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            event = {"key": key, "windowsVirtualKeyCode": KEY_CODES.get(key, 0)}
            self._call(
                "Input.dispatchKeyEvent", type="keyDown", text=text, modifiers=8 * shift, **event
            )
            self._call("Input.dispatchKeyEvent", type="keyUp", **event)

    def screenshot(self):
        self.get("Promise.allSettled(all('#pair img').map(image => image.decode())).then(frame)")
        return decode(base64.b64decode(self._call("Page.captureScreenshot")["data"]), "screenshot")
