"""The manual lists every operator, loss and ONNX converter."""

import re
from pathlib import Path

import pytest

from tedsl import nn, ops
from tedsl.onnx._graph import CONVERTERS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page, names", [("operators.md", ops.__all__), ("operators.md", nn.__all__), ("onnx.md", CONVERTERS)]
)
def test_every_name_is_in_the_manual(page, names):
    mentioned = set(re.findall(r"[`\n](\w+)[`(]", (DOCS / page).read_text()))
    assert set(names) - mentioned == set()
