"""Text files as people and spreadsheets save them."""

import gzip
import json
import sys

import pytest

import ope_jax as ope
from ope_jax.logs.formats import files
from tests.logs.samples import CSV, assert_same, contents

HEADER, BODY = CSV.split("\n", 1)
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
SAME = {
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": "".join(
        '"' + line.replace(";", '","') + '"\n' for line in EUROPEAN.splitlines()
    ),
    "BOM": "\ufeff" + CSV,
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "mixed line ends": CSV.replace("\n", "\r\n", 3),
    "header as words": HEADER.replace("_", " ").title().replace(",", " , ") + "\n" + BODY,
    "spaces": CSV.replace(",", ", "),
    "empty rows": CSV.replace("\n2,0", "\n\n,,,,,\n   \n2,0") + ",,,,,\n\n",
    "title": "Trial 4, March\n\n" + CSV,
    "padded title": "Trial 4,,,,,\r\n,,,,,\r\n" + CSV,
    "separator line": "sep=;\n" + EUROPEAN,
    "index": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CSV.splitlines())),
    "trailing separator": CSV.replace("\n", ",\n"),
    "whole numbers with a point": CSV.replace("\n1,0,", "\n1.0,0.0,"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_ordinary_ways_of_saving_give_the_same_log(text, read_text):
    log = read_text(text)
    assert list(log.steps.rewards) == [1.5, 0.25, 2.125, 1200.5, -1.5]
    assert_same(contents(log), contents(read_text(CSV)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("1200.5", '"1,200.5"'), "reward is '1,200.5' at row 4"),
        (CSV.replace("1200.5", '"1,200"'), "reward is '1,200' at row 4"),
        (EUROPEAN.replace("1200,5", "1.200"), "reward is '1.200.*at row 4"),
        (CSV.replace("0.25,0.5,0.25", "#N/A,0.5,0.25"), "reward is '#N/A' at row 2"),
        (CSV.replace("2.125", ""), r"reward is nan at row 3 \(episode 2, step 0\).*empty"),
        (CSV.replace("2.125,", ""), "Line: 4"),
        (CSV.replace("2.125", "2,125"), "Line: 4"),
        (CSV + "Total,,,1202.875,,\n", "at row 6"),
        (CSV.replace("left", "lëft").encode("cp1252"), "not UTF-8"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (HEADER + "\n", "empty"),
        ("", "empty"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(text, message, read_text):
    with pytest.raises(ope.InputError, match=f"log.csv: .*{message}"):
        read_text(text)


@pytest.mark.parametrize("ids", [(2**62, 2**62 + 1), ("1.1", "1.10"), ("x", "y"), (2**64 - 2, 2**64 - 1)])
def test_ids_far_down_the_file_are_not_rounded_together(ids, read_text):
    text = "episode,reward,behavior_prob\n" + "".join(f"{i},1,0.5\n" for i in [*range(2, 302), *ids])
    assert len(read_text(text).ids) == 302


def test_json_types_come_from_every_line(read_text):
    rows = [{"episode": i, "reward": 1, "behavior_prob": 1} for i in range(30_000)]
    rows.append({"episode": "last", "reward": 0.25, "behavior_prob": 0.5})
    log = read_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), "log.jsonl")
    assert log.steps.rewards.sum() == 30_000.25 and "last" in log.ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"reward": 1, "behavior_prob": 0.5}\n{"reward": 1, "beh', "cannot be read"),
        ('{"reward": 1, "behavior_prob": 0.5}\n{"behavior_prob": 0.5}', "reward is nan at row 2"),
        ('{"reward": 1, "action": 0, "obs": [1, 2]}\n{"reward": 1, "action": 0, "obs": [1]}', "at row 2"),
        ('{"reward": 1, "action": 0, "obs": ' + '{"a": ' * 5000 + "1" + "}" * 5001, "depth|deep"),
    ],
    ids=["cut", "missing", "ragged", "deep"],
)
def test_broken_json_is_named(text, message, read_text):
    with pytest.raises(ope.InputError, match=message):
        read_text(text, "log.jsonl")


def test_compressed_files_are_checked(read_text, monkeypatch):
    with pytest.raises(ope.InputError, match=r"log\.csv\.gz: It cannot be read"):
        read_text(gzip.compress(CSV.encode())[:-12], "log.csv.gz")
    monkeypatch.setattr(files, "FREE_BYTES", 2**20)
    with pytest.raises(ope.InputError, match="unpacks to more than"):
        read_text(gzip.compress(b"0" * 2**23), "log.csv.gz")


def test_a_missing_library_gives_the_command_that_installs_it(read_text, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ope.InputError, match="pip install h5py"):
        read_text("", "log.hdf5")
