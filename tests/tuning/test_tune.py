"""Tuning from Python, with real worker processes."""

import threading

import ml_dtypes
import numpy as np
import pytest

import tedsl as te
from tedsl import ops
from tedsl.report.history import tuning_history
from tests.tuning.subjects import FOR_EVER, X, laps, peaks, stored, stored_trials, wait_until, workers_of


def test_a_template_is_searched_to_its_end_and_then_uses_the_winner(tmp_path, capsys):
    before = laps(te.placeholder(X.shape))[0]
    result = te.tune(laps, X, trials=50, progress=True)

    assert "4 trials, best" in capsys.readouterr().err
    assert result.trials[0].choices == {"laps": 200}
    assert sorted(trial.choices["laps"] for trial in result.trials) == [1, 50, 100, 200]
    assert result.choices == {"laps": 1}
    assert result.speedup > 1
    after = laps(te.placeholder(X.shape))[0]
    assert [int(s["y"].op.reduce_axis[0].extent) for s in (before, after)] == [200 * 61, 61]
    for call in laps, result.kernel:
        np.testing.assert_array_equal(call(X), np.full(61, X.max()))
    assert not workers_of()

    assert [line.split()[-1] for line in result.table().splitlines() if "winner" in line] == ["laps=1"]
    assert all(part in str(result) for part in (result.table(), result.source, "trials 1 to 4"))
    (points, *_) = result.plot(tmp_path / "plot.svg").axes[0].lines
    assert list(points.get_ydata()) == [trial.seconds for trial in result.trials]
    assert (tmp_path / "plot.svg").read_text().startswith("<?xml")

    again = te.tune(laps, X, trials=4)
    assert (again.resumed, again.seconds, again.trials) == (4, result.seconds, result.trials)
    assert te.tune(laps, X, trials=1, fresh=True).speedup == 1
    assert len(stored_trials()) == 1


def test_any_function_is_tuned_with_no_template_and_its_schedule_can_be_pasted():
    unpicklable = threading.Lock()

    def loss(logits, labels, scale=1.0):
        with unpicklable:
            return te.nn.softmax_cross_entropy(logits * scale, labels)

    loss.__name__ = "<script>$\\oops$"
    logits = np.random.default_rng(1).standard_normal((64, 300)).astype("float32")
    original, labels = logits.copy(), np.arange(64)
    step = te.jit(te.value_and_grad(loss), donate_argnums=0)
    result = te.tune(step, logits, labels, kwargs={"scale": 0.5}, trials=4, seed=0)

    np.testing.assert_array_equal(logits, original)
    assert [trial.status for trial in result.trials] == ["ok"] * 4
    assert len({trial.schedule for trial in result.trials}) == 4
    program = step.program(logits, labels, scale=0.5)
    assert tuning_history(program) == result.trials
    pasted = {"te": te, "outputs": list(program.outputs)}
    exec(result.source, pasted)
    assert pasted["s"].trace == program.schedule().trace
    value, _ = step(logits, labels, scale=0.5)
    halved = original.astype("float64") / 2
    np.testing.assert_allclose(value, np.mean(np.log(np.exp(halved).sum(1)) - halved.diagonal()), rtol=1e-5)
    assert "<script>" not in result._repr_html_()


def test_each_way_of_failing_costs_one_trial_and_none_wins():
    @te.template
    def faulty(knobs, x):
        fault = knobs.pick("fault", ("none", "hang", "wrong", "unverified", "raises", "ruled out", "fast"))
        knobs.require(fault != "ruled out")
        count = {"none": 100, "hang": FOR_EVER}.get(fault, 1) // (fault != "raises")
        s, y = peaks(x, count, offset=0.01 * (fault == "wrong"))
        if fault == "unverified":
            s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
        return s

    result = te.tune(faulty, X, trials=50, timeout=2)

    assert {trial.choices["fault"]: trial.status for trial in result.trials} == {
        "none": "ok",
        "hang": "timeout",
        "wrong": "wrong",
        "unverified": "refused",
        "raises": "failed",
        "fast": "ok",
    }
    assert result.choices == {"fault": "fast"}
    assert "ZeroDivisionError" in result.table()
    assert f"the default schedule gives {X.max()!s}" in result.table()
    assert not workers_of()


def test_a_worker_that_is_killed_costs_one_trial_and_never_the_default():
    first_killer = threading.Thread(target=lambda: wait_until(workers_of)[0].kill())
    first_killer.start()
    killer = threading.Timer(0.5, lambda: [worker.kill() for worker in workers_of()])

    @te.template
    def doomed(knobs, x):
        count = knobs.pick("laps", (100, FOR_EVER, 1))
        if count == FOR_EVER and killer.ident is None:
            killer.start()
        return peaks(x, count)[0]

    result = te.tune(doomed, X, trials=3, timeout=100)

    statuses = {trial.choices["laps"]: trial.status for trial in result.trials}
    assert statuses == {100: "ok", FOR_EVER: "crashed", 1: "ok"}
    assert "signal 9" in result.table()
    assert result.choices == {"laps": 1}


@pytest.mark.slow
def test_trials_of_a_template_that_has_been_edited_are_measured_again():
    def edition(factor):
        @te.template
        def edited(knobs, x):
            s, y = peaks(x, 1)
            if knobs.flag("split"):
                s[y].split(y.op.axis[0], factor)
            return s

        return edited

    te.tune(edition(4), X, trials=2)
    result = te.tune(edition(8), X, trials=2)
    assert (len(result.trials), result.resumed) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "array"),
    [
        (lambda x: ops.sum(x, 0), np.zeros((0, 3), "float32")),
        (lambda x: x * 2, np.array(3.0)),
        (lambda x: (x > 0, ops.argmax(x, 0)), np.broadcast_to(X, (40, 61)).T[::-2]),
        (ops.softmax, np.resize(X, (40, 300)).astype(ml_dtypes.bfloat16)),
        (ops.log, np.resize(X, (40, 300)).astype("float16")),
        (lambda x: ops.cumsum(x, 1), np.arange(1200).reshape(40, 30)),
    ],
)
def test_arrays_of_any_size_layout_and_dtype_can_be_tuned_on(function, array):
    assert {trial.status for trial in te.tune(function, array, trials=4).trials} == {"ok"}


def test_bad_example_arrays_raise_the_kernels_own_error_and_leave_no_record():
    with pytest.raises(te.BoundsError, match="77"):
        te.tune(te.nn.softmax_cross_entropy, np.zeros((2, 3), "float32"), np.array([0, 77]), trials=2)
    assert stored() == []
    assert not workers_of()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"trials": 0}, te.ShapeError, "trials must be a positive whole"),
        ({"trials": 2.5}, te.DTypeError, "trials must be"),
        ({"trials": True}, te.DTypeError, "trials must be"),
        ({"seconds": float("nan")}, te.ShapeError, "seconds must be"),
        ({"seconds": float("inf")}, te.ShapeError, "seconds must be"),
        ({"timeout": "5"}, te.DTypeError, "timeout must be"),
        ({"seed": -1}, te.ShapeError, "seed must be"),
        ({"kwargs": [1]}, te.DTypeError, "kwargs takes a dict"),
        ({"executor": 4}, te.DTypeError, "Dask client"),
        ({"target": "cuda -emulate"}, te.TargetError, "emulator say nothing"),
        ({"target": "llvm -mtriple=riscv"}, te.TargetError, "riscv"),
    ],
)
def test_a_bad_option_is_named(options, error, words):
    with pytest.raises(error, match=words):
        te.tune(ops.softmax, X, **options)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((3, X), "not int"),
        ((ops.softmax, te.placeholder((4,))), "real values"),
        ((lambda x: None, X), "nothing to tune"),
    ],
)
def test_what_cannot_be_tuned_is_refused(arguments, words):
    with pytest.raises(te.DTypeError, match=words):
        te.tune(*arguments)


def test_tune_is_still_the_function_once_the_tuner_is_imported():
    import tedsl.cli.tune
    import tedsl.tuning.tuner

    assert te.tune is tedsl.tuning.tuner.tune


def test_a_fresh_run_with_bad_arrays_forgets_nothing():
    logits = np.zeros((2, 3), np.float32)
    te.tune(te.nn.nll_loss, logits, np.array([0, 1]), trials=1)
    with pytest.raises(te.TedslError, match="index 7"):
        te.tune(te.nn.nll_loss, logits, np.array([0, 7]), trials=1, fresh=True)
    assert len(stored_trials()) == 1
