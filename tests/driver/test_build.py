import numpy as np
import pytest

import tedsl as te
from tedsl.driver import packaging
from tests.runtime.processes import output_of, run_python, start_python


def shifted(amount, name="x"):
    x = te.placeholder((te.var("n"),), name=name)
    y = te.compute(x.shape, lambda i: x[i] + amount, name="y")
    return te.create_schedule(y.op), [x, y]


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    made, package = [], packaging.package
    monkeypatch.setenv("TEDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(packaging, "package", lambda *args: made.append(args) or package(*args))
    return made


def test_the_cache_tells_programs_schedules_names_and_targets_apart(compilations):
    x = np.zeros(5, np.float32)
    for _ in range(2):
        assert te.build(*shifted(1.0))(x)[4] == 1 and te.build(*shifted(2.0))(x)[4] == 2
        assert te.build(*shifted(1.0, "other")).signature.parameters[0].name == "other"
        assert te.build(*shifted(1.0), name="shift").name == "shift"
        assert "aarch64" in te.build(*shifted(1.0), target="llvm -mtriple=aarch64-linux-gnu").target.triple
        schedule, args = shifted(1.0)
        schedule[args[1]].split(args[1].op.axis[0], factor=2)
        assert te.build(schedule, args)(x)[4] == 1
        assert len(compilations) == 6


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_lower_needs_no_target_for_an_automatic_schedule(target):
    x = te.placeholder((64, 100), name="x")
    y = te.ops.softmax(x)
    schedule = te.auto_schedule([y], target=target)
    text = str(te.lower(schedule, [x, y]))
    assert text == str(te.lower(schedule, [x, y], target=target)) and ("threadIdx" in text) == (
        target == "cuda"
    )


def test_a_truncated_entry_is_compiled_again_and_replaced(compilations, tmp_path):
    te.build(*shifted(1.0))
    for path in tmp_path.glob("*/*"):
        path.write_bytes(path.read_bytes()[:100])
    assert [te.build(*shifted(1.0))(np.zeros(1, np.float32))[0] for _ in range(2)] == [1, 1]
    assert len(compilations) == 2


def test_a_changed_template_of_the_users_is_not_hidden_by_the_cache(compilations, monkeypatch):
    from tedsl.schedules.templates.registry import TEMPLATES

    for factor in 2, 4:

        def template(s, tensor, target, factor=factor):
            s[tensor].unroll(s[tensor].split(tensor.op.axis[0], factor=factor)[1])

        monkeypatch.setitem(TEMPLATES, ("mine", "llvm"), template)
        f = te.jit(lambda x: te.compute(x.shape, lambda i: x[i] + 1, tag="mine"))
        assert f(np.arange(8)).tolist() == list(range(1, 9))
    assert len(compilations) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, args: (args[1], args), "expected a schedule"),
        (lambda s, args: (s, args[1]), "list of the inputs and outputs"),
        (lambda s, args: (s, [np.zeros(3), args[1]]), r"args\[0\] must be a tensor"),
        (lambda s, args: (s, args[1:]), "'x'"),
        (lambda s, args: (s, args[:1]), "would have no result; add"),
    ],
)
def test_wrong_arguments_are_refused(change, message):
    with pytest.raises(te.TedslError, match=message):
        te.build(*change(*shifted(1.0)))


def test_processes_share_one_cache_and_a_warm_start_imports_no_compiler(tmp_path):
    code = """
    import sys
    import numpy as np
    import tedsl as te
    step = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy))
    loss, _ = step(np.zeros((4, 8), np.float32), np.arange(4))
    heavy = ["sympy", "networkx", "ml_dtypes", "tedsl.schedules", "tedsl.codegen.pipeline"]
    print(f"{loss:.4f}", *[name for name in heavy if name in sys.modules])
    """
    writers = [start_python(code, TEDSL_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [output_of(writer).split()[0] for writer in writers] == ["2.0794"] * 2  # log(8)
    assert run_python(code, TEDSL_CACHE_DIR=str(tmp_path)) == "2.0794"


def test_the_cache_tells_apart_gradients_that_differ_only_in_their_conditions_on_sizes():
    def slope(offset):
        x, y = (te.placeholder((te.var(name),), name=name) for name in "xy")
        loss = te.ops.sum(te.compute(x.shape, lambda i: x[i] + y[i + offset]))
        (gradient,) = te.gradient(loss, [x])
        return te.build(te.create_schedule(gradient), [x, y, gradient])

    far, near = map(slope, (5, 1))
    arrays = np.zeros(3, "float32"), np.zeros(4, "float32")
    with pytest.raises(te.ShapeError, match="runs from 5"):
        far(*arrays)
    assert near(*arrays).tolist() == [1, 1, 1]
