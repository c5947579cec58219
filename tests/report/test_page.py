import json
import re
from base64 import b64decode
from html import escape, unescape
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

import ope_jax as ope
from benchmarks.screenshot import chromium, find_chromium
from ope_jax.estimators.registry import ESTIMATORS
from ope_jax.report.text import ends, numbers, outward
from tests.report.samples import AWKWARD, MAKERS, report


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def text_of(markup):
    return " ".join(" ".join(Parsed(markup).texts).split())


def rows(page):
    """The text of each candidate's part of the table, in order."""
    return [text_of(row) for row in re.findall("<tbody>.*?</tbody>", page)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MAKERS)
def test_the_page_is_self_contained_and_gives_every_value_its_interval_and_verdict(name):
    page, summary = report(name).to_html(), report(name).to_dict()
    for tag, attributes in Parsed(page).tags:
        assert tag not in ("script", "link", "a", "iframe")
        assert not any(key.startswith("on") for key in attributes)
        if tag == "img":
            picture = b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
            assert ElementTree.fromstring(picture).tag.endswith("svg")
    table = rows(page)
    assert len(table) == len(summary["candidates"])
    for c in summary["candidates"][: 5 if name == "awkward" else None]:
        (row,) = [row for row in table if row.startswith(f"{c['name']} ")]
        value = "-" if c["value"] is None else " ".join(numbers(c))
        assert f"{c['verdict'].replace('_', ' ')} {value}" in row
        assert all(reason in row for reason in c["reasons"])
    assert all(note in text_of(page) for note in summary["notes"])


def test_the_page_leads_with_the_decision():
    page, summary = report("three").to_html(), report("three").to_dict()
    chosen = summary["selection"]["recommended"]
    header = text_of(re.search("<main><header.*?</header>", page)[0])
    assert f"Recommended: {chosen} {summary['selection']['decision']}" in header
    assert rows(page)[0].startswith(f"{chosen} recommended")
    assert "No candidate is recommended" in report("no overlap").to_html()


def test_gains_and_every_kind_of_interval_are_shown():
    small = report("three").to_dict()["candidates"][0]
    (row,) = [row for row in rows(report("three").to_html()) if row.startswith("small")]
    drawn = small["estimates"]["wis"]["bootstrap"]
    for interval in (
        small["gain"],
        small["simultaneous"],
        drawn["percentile"],
        drawn["bca"],
    ):
        assert ends(interval) in row
    assert outward(small["guaranteed"]) in row


def test_unreliable_candidates_come_last_however_high_they_are():
    candidates = report("many").to_dict()["candidates"]
    doubted = [c["name"] for c in candidates if c["verdict"] == "unreliable"]
    order = [" ".join(row.split()[:2]) for row in rows(report("many").to_html())]
    assert len(doubted) > 1
    assert order[-len(doubted) :] == doubted


def test_the_page_stays_small():
    assert len(report("three").to_html()) < 300_000
    assert len(report("many").to_html()) < 1_000_000


def test_the_page_neither_follows_nor_changes_the_users_plot_settings():
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "font.size": 30}):
        page = ope.Report(report("no weights").evidence).to_html()
        assert matplotlib.rcParams["svg.fonttype"] == "path"
    assert page == report("no weights").to_html()


def test_a_notebook_gets_the_page_inside_a_sandboxed_frame():
    ((tag, attributes),) = Parsed(report("awkward")._repr_html_()).tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "", report("awkward").to_html())


def test_a_file_is_replaced_whole_and_keeps_its_permissions(tmp_path):
    target = tmp_path / "report.html"
    target.touch(0o600)
    report("awkward").to_html(str(target))
    assert target.read_text("utf-8") == report("awkward").to_html()
    assert target.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [target]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(text[:10].encode(encoding))
        raise OSError("No space left")

    target = tmp_path / "report.html"
    target.write_text("old")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        report("three").to_html(target)
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("place", ["", "missing/report.html"])
def test_a_path_that_is_no_file_is_refused(tmp_path, place):
    with pytest.raises(ope.InputError, match="cannot be written"):
        report("three").to_html(tmp_path / place)


def test_the_manual_names_every_key():
    def keys(data):
        if isinstance(data, dict):
            return set(data).union(*map(keys, data.values()))
        return set().union(*map(keys, data)) if isinstance(data, list) else set()

    summary = report("three").to_dict()
    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text("utf-8")
    assert {key for key in keys(summary) - set(ESTIMATORS) if f"`{key}`" not in manual} == set()


# The page may run no script, so it is measured from a page that frames it.
MEASURE = """
onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const shown = selector => all(selector).filter(element => element.checkVisibility()).length;
    const opened = shown(".more");
    const height = page.documentElement.scrollHeight;
    page.querySelector("summary").click();
    found[frame.name] = {
      title: page.title, height, opened: [opened, shown(".more")], rows: shown("td.name"),
      overflow: page.documentElement.scrollWidth > frame.clientWidth,
      decided: page.querySelector("header").getBoundingClientRect().height,
      images: all("img").map(image => image.naturalWidth), names: all("td.name bdi").map(e => e.textContent),
    };
  }
  document.body.textContent = JSON.stringify(found);
};
"""


@pytest.mark.skipif(not find_chromium(), reason="needs Chromium on PATH")
def test_in_a_browser(tmp_path):
    widths = {"three": 400, "many": 1100, "awkward": 1100, "one episode": 1100, "no overlap": 1100}
    frames = [
        f'<iframe name="{name}" width="{width}" srcdoc="{escape(report(name).to_html())}"></iframe>'
        for name, width in widths.items()
    ]
    harness = tmp_path / "harness.html"
    harness.write_text(f'<meta charset="utf-8"><script>{MEASURE}</script><body>{"".join(frames)}', "utf-8")
    found = json.loads(unescape(re.search("<body>(.*)</body>", chromium(harness, "--dump-dom"), re.S)[1]))
    assert set(found) == set(widths)
    for name, seen in found.items():
        assert seen["title"] == "Off-policy evaluation"
        assert len(seen["images"]) == 5 and all(seen["images"])
        assert seen["opened"] == [0, 1]
        assert not seen["overflow"]
        assert seen["height"] < 6000
        assert seen["decided"] < 600 or widths[name] < 600
    assert (found["many"]["rows"], len(found["many"]["names"])) == (30, 500)
    assert set(found["awkward"]["names"]) == {*AWKWARD[:5], r"日本語 \u202e\x00\ud800"}
