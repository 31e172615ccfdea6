"""Calls on side streams. An input is written behind a delay, so that a missing order gives a wrong result."""

import functools

import pytest
import torch

import tedsl as te
import tedsl.torch as T
from tests.gpu import batches
from tests.gpu.batches import batch

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 20_000_000


@pytest.fixture(autouse=True)
def no_deferred_error():
    yield
    te.synchronize()


def check(*arguments, **options):
    torch.cuda.synchronize()
    batches.check(*arguments, **options)


@functools.cache
def warm_step():
    """A first call loads code, which may wait for the GPU and so hide a missing order."""
    step = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy))
    logits, labels = batch()
    for x in logits, logits.T.contiguous().T:
        step(x, labels)
    return step


def write_late(stream, destination, values):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        destination.copy_(values)


class Interface:
    """A tensor that offers only ``__cuda_array_interface__``, and names a stream in it."""

    def __init__(self, tensor, stream=None):
        self.tensor = tensor
        handle = None if stream is None else stream.cuda_stream
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {"version": 3, "stream": handle}


def test_a_call_runs_on_the_current_stream():
    step, (logits, labels) = warm_step(), batch()
    for stream in torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream():
        for late in torch.zeros_like(logits), logits.new_zeros(1003, 37).T:
            write_late(stream, late, logits)
            with torch.cuda.stream(stream):
                results = [each.clone() for each in step(late, labels)]
                late.zero_()
            check(results, logits, labels)


def test_calls_on_several_streams_do_not_share_a_workspace():
    step, cases, streams = (
        warm_step(),
        [batch(seed) for seed in range(16)],
        [torch.cuda.Stream() for _ in range(4)],
    )
    torch.cuda.synchronize()
    results = []
    for number, case in enumerate(cases):
        with torch.cuda.stream(streams[number % 4]):
            if number < 4:
                torch.cuda._sleep(DELAY_CYCLES)
            results.append(step(*case))
    for case, each in zip(cases, results, strict=True):
        check(each, *case)


def test_backward_runs_on_the_stream_of_the_forward_pass():
    stream = torch.cuda.Stream()
    for seed in range(2):
        logits, labels = batch(seed)
        late, upstream, three = torch.zeros_like(logits), logits.new_ones(()), logits.new_full((), 3.0)
        write_late(stream, late, logits)
        with torch.cuda.stream(stream):
            loss = T.cross_entropy(late.requires_grad_(), labels)
        write_late(stream, upstream, three)
        with torch.cuda.stream(stream):
            (gradient,) = torch.autograd.grad(loss, late, upstream)
        check((loss, gradient), logits, labels, 3.0)


def test_use_stream_must_agree_with_pytorch():
    step, (logits, labels), stream = warm_step(), batch(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with te.use_stream(stream.cuda_stream):
        with pytest.raises(te.TargetError, match="make that stream current in PyTorch"):
            step(logits, labels)
        with torch.cuda.stream(stream):
            check(step(logits, labels), logits, labels)


def test_use_stream_places_arrays_that_name_none():
    step, (logits, labels), stream = warm_step(), batch(), torch.cuda.Stream()
    for _ in range(2):
        write_late(stream, late := torch.zeros_like(logits), logits)
        with te.use_stream(stream.cuda_stream):
            results = step(Interface(late), Interface(labels))
        check([torch.from_dlpack(each).clone() for each in results], logits, labels)


def test_a_call_follows_the_stream_of_each_array_and_is_followed_by_it():
    step, (logits, labels), first, second = warm_step(), batch(), torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):
        write_late(second, late := torch.zeros_like(labels), labels)
        results = step(Interface(logits, first), Interface(late, second))
        with torch.cuda.stream(second):
            late.zero_()
        check([torch.from_dlpack(each).clone() for each in results], logits, labels)


def test_a_dropped_result_is_not_reused_under_a_consumers_work():
    step, consumer, cases = warm_step(), torch.cuda.Stream(), [batch(seed) for seed in range(2)]
    for _ in range(2):
        torch.cuda.synchronize()
        with torch.cuda.stream(consumer):
            shared = [torch.from_dlpack(each) for each in step(*map(Interface, cases[0]))]
            torch.cuda._sleep(DELAY_CYCLES)
            copies = [each.clone() for each in shared]
        del shared
        for _ in range(8):
            step(*map(Interface, cases[1]))
        check(copies, *cases[0])
