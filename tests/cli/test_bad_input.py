"""Whatever is wrong with a command, it gets one line and a non-zero exit code."""

import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tedsl.cli.arguments import parse_arguments
from tedsl.cli.output import UsageError
from tests.cli.commands import tedsl

pytestmark = pytest.mark.usefixtures("folder")


def assert_refused(line, words):
    code, out, err = tedsl(line)
    assert (code, out) == (2, ""), err
    assert len(err.splitlines()) == 1 and err.startswith("tedsl: error: ") and words in err, err
    assert "--traceback" not in err


@pytest.mark.parametrize("command", ["show", "check", "bench"])
@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("", "KERNEL"),
        ("softmaxx f32:3", "did you mean softmax?"),
        ("missing.py:loss f32:3", "there is no file 'missing.py'"),
        ("kernels.py f32:3", "name a function of the file"),
        ("kernels.py:absent f32:3", "has no function 'absent'; it defines scaled"),
        ("kernels.py:failing f32:3", "ZeroDivisionError: division by zero (kernels.py:"),
        ("kernels.py:leaving f32:3", "SystemExit"),
        ("kernels.py:nothing f32:3", "returns no tensor"),
        ("exp missing.npy", "there is no file 'missing.npy'"),
        ("exp f33:3", "unknown type 'f33'"),
        ("exp f32:3,-1", "the extent '-1'"),
        ("exp f32:3,,4", "the extent ''"),
        ("exp f32:3x4", "the extent '3x4'"),
        ("exp f32", "cannot read the argument 'f32'"),
        ("exp f32:3@2..1", "LOW..HIGH"),
        ("exp", "missing a required argument"),
        ("exp f32:3 axis=1", "unexpected keyword argument 'axis'"),
        ("sum f32:3 axis=", "has no value"),
        ("sum f32:3 axis=0 axis=0", "given twice"),
        ("sum f32:3 axis=4", "axis"),
        ("exp f32:n n=-2", "the size n"),
        ("nll_loss f32:3,4 i64:5", "(5,)"),
        ("argmax f32:3 --grad", "has no gradient"),
        ("exp f32:3 --wrt y", "the floating arrays are"),
        ("exp f32:3 --target opencl", "opencl"),
        ("exp f32:3 --frobnicate", "unrecognized arguments"),
    ],
)
def test_every_command_names_the_cause_in_one_line(command, rest, words):
    assert_refused(f"{command} {rest}", words)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "COMMAND"),
        ("shwo", "invalid choice"),
        ("show exp f32:3 --after vectorise", "use one of build_loops"),
        ("show exp f32:3 --target llvm --ptx", "has no 'ptx' source"),
        ("show exp f32:3 --html nowhere/page.html", "its folder does not exist"),
        ("show exp --html kernels.py f32:3", "ends in .html"),
        ("bench exp f32:3 --seconds nan", "--seconds"),
        ("bench exp f32:3 --threads 0", "threads"),
        ("bench exp f32:1000000,1000000", "use smaller shapes"),
    ],
)
def test_a_bad_option_is_named_in_one_line(line, words):
    assert_refused(line, words)


def saved(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


GOOD = saved(np.ones((4, 5), np.float32))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"not an array",
        GOOD[:40],
        GOOD[:-1],
        GOOD.replace(b"(4, 5), }      ", b"(4, 999999999)}"),
        GOOD.replace(b"'descr'", b"'desc(("),
        saved(np.array([{}]), allow_pickle=True),
        saved(np.ones(3, np.complex64)),
    ],
    ids=["empty", "text", "cut header", "cut data", "false shape", "bad header", "pickle", "complex"],
)
def test_a_damaged_array_file_is_named_and_left_untouched(folder, content):
    (folder / "x.npy").write_bytes(content)
    for command in "show", "check", "bench":
        assert_refused(f"{command} exp x.npy", "'x.npy'")
    assert (folder / "x.npy").read_bytes() == content


def test_a_file_that_does_not_compile_is_named_with_its_line(folder):
    (folder / "broken.py").write_text("x = 1\ndef loss(:\n")
    assert_refused("show broken.py:loss", "line 2")


def test_with_json_the_error_is_also_an_object_and_control_characters_stay_text():
    result = tedsl(["show", "a\x1b[2J\nb.py", "--json"])
    assert result.code == 2 and "\x1b" not in result.err and len(result.err.splitlines()) == 1
    assert result.json["error"] in result.err


def test_help_and_version_succeed():
    for line in "--help", "--version", "show --help", "check -h", "bench -h", "doctor -h":
        code, out, _ = tedsl(line)
        assert code == 0 and "tedsl" in out


PIECES = [
    *("f32", "i64", "u8", "bool", "bf16", "x", "n", "axis", "0", "1", "17", "1e999", "->", "..", ".npy", "é"),
    *":,=@+-.()[]' \n\0",
    "9" * 30,
]
WORDS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(max_examples=250)
@given(
    st.lists(
        WORDS | st.text("".join(map(chr, range(256))) + "\u0663\u202e\U0001f600", max_size=12), max_size=3
    )
)
def test_the_parser_accepts_any_text_or_refuses_it_on_purpose(words):
    with contextlib.suppress(UsageError):
        positional, named = parse_arguments(words)
        assert len(positional) + len(named) == len(words)


@given(
    st.sampled_from(["sum", "take", "where", "nll_loss", "reshape", "concatenate", "einsum", "full"]),
    st.lists(
        st.sampled_from(["f32:3,4", "i64:3", "bool:", "f16:0", "u8:n,n", "axis=1", "2,6", "--grad"]) | WORDS,
        max_size=4,
    ),
)
def test_a_whole_command_succeeds_or_gives_one_deliberate_line(kernel, words):
    code, out, err = tedsl(["show", kernel, "--graph", *words])
    assert (code == 0 and out) or (code == 2 and len(err.splitlines()) == 1 and "--traceback" not in err), err
