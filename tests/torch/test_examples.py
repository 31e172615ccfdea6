import pathlib
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, expected",
    [(["gpt2_loss.py"], "1,024 tokens, 257 classes"), (["finetune.py", "--tokens", "64"], "step 20")],
)
def test_a_language_model_example_passes_its_own_comparison(command, expected):
    pytest.importorskip("transformers")
    script, *options = command
    done = subprocess.run(
        [sys.executable, EXAMPLES / script, "--small", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
