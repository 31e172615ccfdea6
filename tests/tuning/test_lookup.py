"""``jit`` and ``auto_schedule`` use records without being asked, and no record can break them."""

import numpy as np
import pytest

import tedsl as te
from tedsl.runtime.records import lookup, records_path
from tedsl.runtime.records.hardware import hardware_name, processor_name
from tedsl.runtime.records.store import Store
from tedsl.runtime.records.values import Key, Record, Winner
from tedsl.schedules.templates.choices import Choices
from tests.runtime.processes import run_python
from tests.tuning.subjects import X, peaks

ROWS = np.random.default_rng(0).standard_normal((64, 256)).astype("float32")


def squares(x):
    return te.compute(x.shape, lambda i, j: x[i, j] * x[i, j])


def write_winner(computation, target, choices, processor=None, time=1.0):
    key = Key(computation, hardware_name(target), processor or processor_name(target), 7)
    with Store(records_path()) as store:
        store.add([Record(key, "f", "", Winner(choices, 1.0, 2.0, "0" * 64, time), ())])


@pytest.fixture
def tuned():
    """Record choices for ``squares(ROWS)`` that differ from the default, and return the program and them."""
    program, asked = te.jit(squares).program(ROWS), Choices()
    default = program.schedule(asked).trace
    changes = ({name: option} for name, knob in asked.knobs.items() for option in knob.options)
    choices = next(each for each in changes if program.schedule(each).trace != default)
    write_winner(program.computation, program.target, choices)
    lookup.complain.cache_clear()
    return program, choices


@pytest.fixture
def choices_used(monkeypatch):
    from tedsl.driver.program import Program

    used, build = [], Program._build
    monkeypatch.setattr(Program, "_build", lambda self, chosen: used.append(chosen) or build(self, chosen))
    return used


def test_a_record_serves_the_same_computation_under_any_names(tuned, choices_used):
    program, choices = tuned
    np.testing.assert_array_equal(te.jit(lambda other: squares(other))(ROWS), ROWS * ROWS)
    assert choices_used == [choices]
    assert (
        te.auto_schedule(squares(te.placeholder(ROWS.shape, name="x"))).trace
        == program.schedule(choices).trace
    )


def test_a_record_serves_no_other_shape_dtype_formula_option_or_hardware(tuned):
    others = [
        te.jit(squares).program(ROWS[1:]),
        te.jit(squares).program(ROWS.astype("float64")),
        te.jit(lambda x: squares(x) + 1).program(ROWS),
        te.jit(squares, donate_argnums=0).program(ROWS),
        te.jit(squares, rewrites=False).program(ROWS),
        te.jit(squares, "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64").program(ROWS),
        te.jit(squares, "cuda -emulate").program(ROWS),
    ]
    assert [program.recorded_choices() for program in others] == [None] * len(others)


def test_a_tuned_batch_size_gets_its_own_kernel_though_another_came_first(tuned, choices_used):
    function = te.jit(squares)
    for rows in 10, 64, 20, 30, 64:
        np.testing.assert_array_equal(function(ROWS[:rows]), ROWS[:rows] ** 2)
    assert choices_used == [{}, tuned[1], {}]


def test_this_processors_record_comes_before_a_later_one_from_another(tuned):
    program, choices = tuned
    write_winner(program.computation, program.target, {"other": 1}, "Another CPU", time=2.0)
    assert program.recorded_choices() == choices


def test_knobs_and_values_that_a_template_no_longer_has_give_the_default(tuned):
    program, choices = tuned
    write_winner(program.computation, program.target, dict.fromkeys([*choices, "gone"], "__import__('os')"))
    assert program.schedule().trace == program.schedule({}).trace


def test_recorded_choices_that_now_fail_give_the_default(caplog):
    @te.template
    def stricter(knobs, x):
        knobs.require(knobs.pick("tile", [(1, 1), (2, 4)]) != (2, 4), "no longer allowed")
        return peaks(x, 1)[0]

    space = stricter._space(stricter._convention.sort([X], {}))
    write_winner(space.computation, space.target, {"tile": (2, 4)})
    np.testing.assert_array_equal(stricter(X), np.full(61, X.max()))
    assert "no longer allowed" in caplog.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kept", [1, 100, 4096, 9000])
def test_a_damaged_file_never_breaks_jit_and_is_left_untouched(kept, tuned, records, caplog):
    damaged = records.read_bytes()[:kept]
    records.write_bytes(damaged)
    for _ in range(2):
        np.testing.assert_array_equal(te.jit(squares)(ROWS), ROWS * ROWS)
    assert caplog.text.count("is damaged") == 1
    with pytest.raises(te.TedslError, match="is damaged"):
        te.tune(squares, ROWS)
    assert records.read_bytes() == damaged


def test_without_a_records_file_sqlite_is_not_imported_and_none_is_made(records):
    code = """
        import sys, numpy as np, tedsl as te
        te.jit(lambda x: x + 1)(np.zeros(3))
        print([name for name in sys.modules if name.startswith(("sqlite", "optuna", "tedsl.tuning"))])
    """
    assert run_python(code) == "[]"
    assert not records.exists()
