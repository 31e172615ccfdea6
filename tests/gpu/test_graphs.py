"""Calls that are captured into CUDA graphs, and replayed on new inputs."""

import functools
import gc

import pytest
import torch

import tedsl as te
import tedsl.torch as T
from tests.gpu.batches import batch, check

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_garbage_or_deferred_error():
    gc.collect()  # An earlier test's DeviceArray must not be dropped during a capture.
    yield
    te.synchronize()


def refill(logits, labels, seed):
    for tensor, values in zip((logits, labels), batch(seed), strict=True):
        tensor.detach().copy_(values)


def new_step():
    return te.jit(te.value_and_grad(te.nn.softmax_cross_entropy))


shared_step = functools.cache(new_step)


@pytest.mark.parametrize("warm", [True, False], ids=["after a call", "as the first call"])
@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous", "transposed"])
def test_a_graph_computes_from_new_inputs_and_outlives_the_function(warm, transposed):
    step, (logits, labels), graph = new_step(), batch(), torch.cuda.CUDAGraph()
    logits = logits.T.contiguous().T if transposed else logits
    if warm:
        step(logits, labels)
    with torch.cuda.graph(graph):
        results = step(logits, labels)
    del step
    gc.collect()
    te.synchronize()
    for seed in 1, 2:
        refill(logits, labels, seed)
        graph.replay()
        check(results, logits, labels)


def test_later_calls_do_not_change_a_graphs_arguments():
    (logits, labels), other, graph = batch(), batch(1), torch.cuda.CUDAGraph()
    shared_step()(logits, labels)
    with torch.cuda.graph(graph):
        results = shared_step()(logits, labels)
    eager = shared_step()(*other)
    graph.replay()
    check(results, logits, labels)
    check(eager, *other)


def test_a_graph_of_both_passes_reads_the_upstream_value_at_each_replay():
    def both_passes():
        loss = T.cross_entropy(x := logits.detach().requires_grad_(), labels)
        return loss.detach(), torch.autograd.grad(loss, x, upstream)[0]

    (logits, labels), graph = batch(), torch.cuda.CUDAGraph()
    upstream = logits.new_ones(())
    both_passes()
    with torch.cuda.graph(graph):
        results = both_passes()
    for seed, value in enumerate((1.0, 3.0, 1.0)):
        refill(logits, labels, seed)
        upstream.fill_(value)
        graph.replay()
        check(results, logits, labels, value)


def test_a_bad_label_in_a_replay_is_raised():
    (logits, labels), graph = batch(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, _ = shared_step()(logits, labels)
    labels[3] = 5000
    graph.replay()
    with pytest.raises(te.BoundsError, match="index 5000"):
        te.synchronize()
    assert loss.isnan()


def test_a_host_array_is_refused_and_the_capture_goes_on():
    (logits, labels), graph = batch(), torch.cuda.CUDAGraph()
    on_host = labels.cpu().numpy()
    shared_step()(logits, on_host)
    with torch.cuda.graph(graph):
        with pytest.raises(te.TargetError, match="captured into a graph"):
            shared_step()(logits, on_host)
        results = shared_step()(logits, labels)
    graph.replay()
    check(results, logits, labels)


def test_cupy_captures_a_call():
    cupy = pytest.importorskip("cupy")
    (logits, labels), stream = batch(), cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    with stream:
        arrays = cupy.asarray(logits), cupy.asarray(labels)
        shared_step()(*arrays)  # This fills CuPy's pool, which cannot grow during a capture.
        stream.begin_capture()
        results = shared_step()(*arrays)
        graph = stream.end_capture()
        stream.synchronize()
        refill(logits, labels, 1)
        torch.cuda.synchronize()
        graph.launch()
        stream.synchronize()
        check([torch.from_numpy(each.get()).cuda() for each in results], logits, labels)
