"""Headless Chromium, driven through the DevTools protocol over a pair of pipes."""

import base64
import json
import os
import select
import shutil
import subprocess
from pathlib import Path
from typing import Any

CHROMIUM = shutil.which("chromium")
PATIENCE_SECONDS = 120
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it does not start as root with one
]
KEY_CODES = {"Enter": 13, "Escape": 27, "ArrowUp": 38, "ArrowDown": 40}


class Browser:
    """One tab. The pointer and the keys go through the browser, as a reader's do."""

    def __init__(self, folder: Path):
        # Chromium reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", CHROMIUM, *FLAGS]
        self.process = subprocess.Popen(
            [*command, f"--user-data-dir={folder}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.unread, self.session, self.calls = b"", {}, 0
        self.events: list[dict] = []
        self.call("Target.setDiscoverTargets", discover=True, filter=[{"type": "page"}])
        tab = self.wait_for("Target.targetCreated")["targetInfo"]["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=tab, flatten=True)
        for domain in ["Page", "Runtime", "Log", "Network"]:
            self.call(f"{domain}.enable")

    def close(self) -> None:
        try:
            self.process.communicate(timeout=PATIENCE_SECONDS)  # it ends when its input does
        finally:
            self.process.kill()

    # ---- The protocol ----

    def receive(self) -> dict:
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "no answer"
            data = self.process.stdout.read(1 << 20)
            assert data, "Chromium has exited"
            self.unread += data
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method: str, **parameters: Any) -> dict:
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.calls:
            pass
        assert "error" not in reply, reply["error"]
        return reply["result"]

    def seen(self, *methods: str) -> list[dict]:
        """Those events since the page was opened."""
        return [event["params"] for event in self.events if event["method"] in methods]

    def wait_for(self, method: str) -> dict:
        while not self.seen(method):
            self.receive()
        return self.seen(method)[0]

    # ---- Acting ----

    def open(self, page: Path, fragment: str = "", width: int = 1440, height: int = 1000) -> None:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        # The query keeps a page that is open already from only moving to the fragment.
        address = f"{page.as_uri()}?{self.calls}{fragment}"
        self.events.clear()
        self.call("Page.navigate", url=address)
        self.wait_for("Page.loadEventFired")

    def point(self, selector: str, text: str = "") -> dict:
        """Moves to the middle of the first match whose text begins with `text`."""
        place = self.evaluate(f"""{{
            const found = [...document.querySelectorAll({json.dumps(selector)})]
                .find(element => element.textContent.startsWith({json.dumps(text)}));
            found.scrollIntoView({{block: "nearest"}});
            const box = found.getBoundingClientRect();
            ({{x: box.x + box.width / 2, y: box.y + box.height / 2}});
        }}""")
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        return place

    def click(self, selector: str, text: str = "") -> None:
        place = self.point(selector, text)
        for step in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=step, button="left", clickCount=1, **place)

    def press(self, key: str) -> None:
        for step in ["keyDown", "keyUp"]:
            code = KEY_CODES.get(key, 0)
            self.call("Input.dispatchKeyEvent", type=step, key=key, windowsVirtualKeyCode=code)

    def type(self, text: str) -> None:
        self.call("Input.insertText", text=text)

    # ---- Looking ----

    def evaluate(self, script: str) -> Any:
        reply = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply["result"]
        return reply["result"].get("value")

    def each(self, selector: str, expression: str = "element.textContent") -> list:
        matches = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{matches}.map(element => {expression})")

    def text(self, selector: str) -> str:
        return " ".join(self.each(selector))

    def screenshot(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
