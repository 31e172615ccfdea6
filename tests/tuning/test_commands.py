"""``tedsl tune`` and ``tedsl records``, and tuners that are killed or run side by side."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from tedsl.cli import main
from tests.runtime.processes import ROOT, output_of, start_python
from tests.tuning import subjects
from tests.tuning.subjects import has_ended, stored, stored_trials, wait_until, workers_of

MANY_LAPS = ["tune", f"{subjects.__file__}:many_laps", "f32:61"]
SAMPLES = ROOT / "tests/compatibility/samples"


def start(*words):
    # A shell leaves SIGINT ignored in what it runs in the background.
    code = "import signal, sys; signal.signal(2, signal.default_int_handler); import tedsl.cli as cli; "
    return subprocess.Popen(
        [sys.executable, "-c", code + "sys.exit(cli.main())", *words],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_tuner_that_is_killed_or_interrupted_loses_no_trial_and_resumes(capsys):
    finished = []
    for number in signal.SIGKILL, signal.SIGINT:
        tuner = start(*MANY_LAPS, "--trials", "400")
        try:
            seen = wait_until(lambda: len(now := stored_trials()) >= len(finished) + 3 and now)  # noqa: B023
            (worker,) = workers_of(tuner.pid)
            tuner.send_signal(number)
            _, errors = tuner.communicate(timeout=60)
        finally:
            tuner.kill()
        wait_until(lambda worker=worker: has_ended(worker))
        assert seen[: len(finished)] == finished
        finished = stored_trials()
        assert finished[: len(seen)] == seen
    assert tuner.returncode == 130
    assert errors.count("\n") == 1
    assert stored()[0].winner is None

    assert main([*MANY_LAPS, "--trials", str(len(finished) + 2), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["resumed"] == len(finished)
    assert report["trials"][:-2] == [trial._asdict() for trial in finished]
    assert len({trial["choices"]["laps"] for trial in report["trials"]}) == len(finished) + 2
    assert stored()[0].winner.seconds == report["seconds"]


def test_a_hanging_candidate_does_not_outlive_a_killed_tuner():
    tuner = start_python("""
        import tedsl as te
        from tests.tuning.subjects import FOR_EVER, X, peaks
        te.tune(te.template(lambda knobs, x: peaks(x, knobs.pick("laps", (1, FOR_EVER)))[0]), X, timeout=500)
    """)
    try:
        wait_until(stored_trials)
        (worker,) = workers_of(tuner.pid)
        busy = worker.cpu_times().user + 0.4
        wait_until(lambda: worker.cpu_times().user > busy)
    finally:
        tuner.kill()
        tuner.communicate()
    try:
        wait_until(lambda: has_ended(worker), 30)
    finally:
        if not has_ended(worker):
            worker.kill()


@pytest.mark.slow
def test_two_tuners_share_one_file_and_one_search():
    tuners = [start(*MANY_LAPS, "--trials", "16", "--json") for _ in range(2)]
    reports = [json.loads(output_of(tuner)) for tuner in tuners]
    on_record = {trial.schedule for trial in stored_trials()}
    assert on_record == {trial["schedule"] for report in reports for trial in report["trials"]}
    assert 16 <= len(on_record) <= 17
    assert sum(report["resumed"] for report in reports) >= 12


def test_made_up_labels_are_valid_and_the_report_has_a_table_a_schedule_and_plots(tmp_path, capsys):
    plot = tmp_path / "trials.png"
    words = ["nll_loss", "f32:200,3", "i64:200", "--grad", "--trials", "2", "--plot", str(plot)]
    assert main(["tune", *words]) == 0
    output = capsys.readouterr().out
    assert all(
        part in output for part in ("knobs changed", "s = te.create_schedule(outputs)", "trials 1 to 2")
    )
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert [trial.status for trial in stored_trials()] == ["ok", "ok"]


@pytest.mark.parametrize("sample", ["records-v1.json", "records-v1.sqlite"])
def test_records_are_imported_listed_exported_and_forgotten(sample, tmp_path, capsys):
    def run(*words):
        assert main(["records", *map(str, words)]) == 0
        return capsys.readouterr().out

    assert run().startswith("no records in")
    for _ in range(2):
        assert run("import", SAMPLES / sample) == "imported 2 records, with 7 trials\n"
    assert [line.split()[0] for line in run().splitlines()] == ["kernel", "softmax", "tiled"]
    assert [each["trials"] for each in json.loads(run("--json"))["records"]] == [3, 4]
    run("export", tmp_path / "all.json")
    assert (tmp_path / "all.json").read_text() == run("export") == (SAMPLES / "records-v1.json").read_text()
    assert run("forget", "--name", "tiled") == "forgot 1 record, with 4 trials\n"
    assert [record.name for record in stored()] == ["softmax"]


def test_without_dask_a_cluster_gets_the_line_that_installs_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "tedsl[tune]" in refusal(capsys, "tune", "softmax", "f32:4", "--dask", "nonsense://")


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 2
    output, errors = capsys.readouterr()
    assert not output
    assert errors.count("\n") == 1
    assert "--traceback" not in errors
    return errors


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("tune nonesuch f32:4", "unknown kernel"),
        ("tune softmax f32:4,x4!", "x4!"),
        ("tune softmax missing.npy", "missing.npy"),
        ("tune softmax damaged.npy", "damaged.npy"),
        ("tune softmax f32:4 --trials 0", "trials must be"),
        ("tune softmax f32:4 --seconds nan", "seconds must be"),
        ("tune softmax f32:4 --plot plot.txt", "must end in .png"),
        ("tune softmax f32:4 --plot nowhere/plot.png", "a folder that exists"),
        ("tune softmax f32:4 --dask nonsense:// --threads 2", "TEDSL_NUM_THREADS"),
        ("tune softmax f32:4 --dask nonsense://", "tcp://HOST:PORT"),
        ("records import", "name the file"),
        ("records import missing.json", "missing.json"),
        ("records import damaged.npy", "not JSON"),
        ("records import .", "directory"),
        ("records export records.sqlite", "the records file itself"),
        ("records export nowhere/out.json", "out.json"),
        ("records forget", "name the kernel"),
        ("records --name nonesuch", "no record is named"),
        ("records shuffle", "invalid choice"),
    ],
)
def test_bad_input_gets_one_line(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "damaged.npy").write_bytes(b"\x93NUMPY\x01\x00oops")
    assert cause in refusal(capsys, *words.split())


@pytest.mark.parametrize(
    "words",
    [
        "tune softmax f32:4",
        "tune softmax f32:4 --fresh",
        "show softmax f32:4",
        "check softmax f32:4",
        "bench softmax f32:4",
        "records",
        "records export out.json",
        "records import in.json",
        "records forget --name softmax",
    ],
)
@pytest.mark.parametrize("kept", [0, 9000])
def test_a_damaged_records_file_gets_one_line_and_is_left_untouched(
    words, kept, records, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "records-v1.json", "in.json")
    damaged = (SAMPLES / "records-v1.sqlite").read_bytes()[:kept] + b"not a database" * 100
    records.write_bytes(damaged)
    assert f"{str(records)!r} is damaged" in refusal(capsys, *words.split())
    assert records.read_bytes() == damaged
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.json", "records.sqlite"]


def test_an_export_keeps_all_that_the_file_held(tmp_path):
    kept, whole = tmp_path / "tuned.json", json.loads((SAMPLES / "records-v1.json").read_text())
    shutil.copyfile(SAMPLES / "records-v1.json", kept)
    assert main(["records", "export", str(kept)]) == 0  # From an empty store.
    assert kept.read_bytes() == (SAMPLES / "records-v1.json").read_bytes()

    first, second = whole["records"]
    elsewhere = first | {"processor": "another", "note": "the laptop"}
    unfinished = second | {"winner": None, "trials": second["trials"][:1], "note": "to finish"}
    kept.write_text(json.dumps(whole | {"note": "mine", "records": [elsewhere, unfinished]}))
    assert main(["records", "import", str(SAMPLES / "records-v1.json")]) == 0
    assert main(["records", "export", str(kept)]) == 0
    merged = [elsewhere, second | {"note": "to finish"}, first]
    assert json.loads(kept.read_text()) == whole | {"note": "mine", "records": merged}


@pytest.mark.parametrize("sample", ["trace-v1.json", "records-v1.sqlite"])
def test_an_export_does_not_replace_a_file_of_another_kind(sample, tmp_path, capsys):
    path = shutil.copyfile(SAMPLES / sample, tmp_path / sample)
    assert "left as it is" in refusal(capsys, "records", "export", path)
    assert path.read_bytes() == (SAMPLES / sample).read_bytes()
