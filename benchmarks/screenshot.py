"""Remake docs/report.png, the README's picture: `python -m benchmarks.screenshot`. Needs Chromium on PATH."""

import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import ope_jax as ope
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy

TARGET = Path(__file__).parents[1] / "docs" / "report.png"
SIZE = 1100, 1030
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def chromium(page, *flags):
    """Open `page` in a new, empty profile, and return what Chromium prints."""
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # its sandbox will not start for root
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = [*QUIET.split(), *["--no-sandbox"] * as_root, f"--user-data-dir={profile}", *flags]
        command = [find_chromium(), *options, page.resolve().as_uri()]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8", timeout=120).stdout


def example():
    world = random_mdp(seed=0, horizon=12, stop=0.05)
    behavior = random_policy(world, seed=1, sharpness=0.5)
    q = world.q_values(behavior[None], 0.99)[0, 0]
    good, bad = np.eye(3)[q.argmax(1)], np.eye(3)[q.argmin(1)]
    policies = np.concatenate(
        [mixtures(behavior, good, [0.02, 0.15, 0.3, 0.8]), mixtures(behavior, bad, [0.2])]
    )
    names = ["checkpoint 100", "checkpoint 200", "checkpoint 300", "near greedy", "heuristic"]
    return ope.evaluate(
        world.sample(behavior, 2000, 1),
        ope.Tabular(policies),
        gamma=0.99,
        names=names,
        assume=["complete_state"],
    )


def main():
    if not find_chromium():
        raise SystemExit("Chromium is not on PATH.")
    with TemporaryDirectory() as folder:
        page, picture = Path(folder, "report.html"), Path(folder, "report.png")
        example().to_html(page)
        chromium(page, f"--window-size={SIZE[0]},{SIZE[1]}", f"--screenshot={picture}")
        Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
            TARGET, optimize=True
        )
    print(f"Wrote docs/{TARGET.name}: {TARGET.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
