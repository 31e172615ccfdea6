"""Races between the blocks of a cluster, which show only in millions of clusters on hardware."""

import pytest
import torch
import torch.nn.functional as F

import tedsl as te
from tedsl.codegen.cuda.program import steps_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("classes", [32000, 50257, 128256])
def test_no_block_ends_while_another_reads_its_shared_memory(classes):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need sm_90")
    torch.manual_seed(classes)
    logits = torch.randn(2**27 // classes, classes, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(classes, (len(logits),), device="cuda")
    step = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy))
    assert max(each.cluster[0] for each in steps_of(step.program(logits, labels).build().program.steps)) > 1
    loss, gradient = step(logits, labels)
    assert loss.item() == pytest.approx(F.cross_entropy(logits.float(), labels).item(), 2**-7)
    differences = sum((step(logits, labels)[1] != gradient).any() for _ in range(1000))
    assert differences.item() == 0
