"""The top of the demo's `gpu report --html` page in Chromium, as a PNG."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpucoord.demo import tour
from gpucoord.demo.lab import Lab

WIDTH, HEIGHT, SCALE = 900, 884, 1
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def photograph(target):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("the picture of the report needs Chromium: sudo apt install chromium")
    with Lab() as lab:
        tour.set_up(lab, with_history=True)
        page = lab.root / "report.html"
        subprocess.run([lab.bin / "gpu", "report", "--html", page], env=lab.user_env("node01"), check=True)
        flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={lab.root}/chromium", *OFFLINE]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium does not start as root with its sandbox.
        flags += ["--hide-scrollbars", "--disable-lcd-text", f"--force-device-scale-factor={SCALE}"]
        flags += [f"--window-size={WIDTH},{HEIGHT}", f"--screenshot={target}"]
        subprocess.run([chromium, *flags, page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    photograph(Path(sys.argv[1]).absolute())
