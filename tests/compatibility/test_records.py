"""Records that version 1 wrote keep opening. The samples are never written again."""

import pathlib

import pytest

from tedsl.runtime.records.exchange import read_records

SAMPLES = pathlib.Path(__file__).with_name("samples")


@pytest.mark.parametrize("name", ["records-v1.sqlite", "records-v1.json"])
def test_records_of_version_1_open(name):
    built_in, by_hand = read_records(str(SAMPLES / name))
    assert (built_in.name, built_in.shapes, len(built_in.trials)) == ("softmax", "float32[64,300]", 3)
    assert by_hand.winner.choices == {"tile": (1, 4)}
    assert by_hand.winner.seconds < by_hand.winner.default_seconds
    assert sorted(trial.status for trial in by_hand.trials) == ["failed", "ok", "ok", "wrong"]
