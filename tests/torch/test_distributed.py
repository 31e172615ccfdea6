"""Two processes, joined by gloo over loopback, each with an uneven shard of the classes."""

import datetime
import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as distributed
import torch.nn.functional as F


def compare(rank, logits, labels, boundary, **options):
    import tedsl.torch as T

    columns = slice(boundary, None) if rank else slice(boundary)
    shard, whole = logits[..., columns].clone().requires_grad_(), logits.clone().requires_grad_()
    loss = T.vocab_parallel_cross_entropy(shard, labels, **options)
    expected = F.cross_entropy(whole.movedim(-1, 1), labels, **options)
    loss.square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(shard.grad, whole.grad[..., columns])


def compare_dtensors():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    import tedsl.torch as T
    from tedsl import ops

    mesh = init_device_mesh("cpu", (2,))
    hidden, matrix = (torch.randn(shape, dtype=torch.float64) for shape in ((3, 2, 4), (7, 4)))
    labels, weight = torch.tensor([[0, 6], [-100, 3], [4, 1]]), torch.rand(7, dtype=torch.float64)

    def compare(ours, theirs, tensors, placements):
        whole = [each.clone().requires_grad_(each.is_floating_point()) for each in tensors]
        parts = [distribute_tensor(x, mesh, [p]) for x, p in zip(whole, placements, strict=True)]
        loss, expected = ours(*parts).full_tensor(), theirs(*whole)
        loss.square().sum().backward()
        expected.square().sum().backward()
        torch.testing.assert_close(loss, expected)
        for part, each in zip(parts, whole, strict=True):
            if each.requires_grad:
                torch.testing.assert_close(part.grad.full_tensor(), each.grad)

    rows, classes, same = Shard(0), Shard(1), Replicate()
    logits = (hidden @ matrix.T).flatten(0, 1)[:5]
    for options in {"weight": weight}, {"reduction": "none"}:
        pair = [functools.partial(each.cross_entropy, **options) for each in (T, F)]
        for placements in (rows, rows), (classes, same):
            compare(*pair, [logits, labels.flatten()[:5]], placements)
    for placements in (rows, rows, rows), (same, rows, same):
        compare(
            T.linear_cross_entropy,
            lambda x, w, y: F.cross_entropy((x @ w.T).movedim(-1, 1), y),
            [hidden, matrix, labels],
            placements,
        )
    compare(T.op(lambda x: ops.softmax(x, 0)), lambda x: x.softmax(0), [matrix], [rows])


def worker(rank, store):
    import tedsl.torch as T

    patience = datetime.timedelta(seconds=200)
    distributed.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
    torch.manual_seed(0)
    logits, labels = (
        5 * torch.randn(2, 3, 37, dtype=torch.float64),
        torch.tensor([[0, 10, 11], [36, -100, 20]]),
    )
    weight = torch.rand(37, dtype=torch.float64)
    compare(rank, logits, labels, 11, weight=weight, label_smoothing=0.2)
    compare(rank, logits, labels, 11, reduction="none")
    compare(rank, logits, labels, 0, reduction="none")
    logits[1, :, :11] = -torch.inf
    compare(rank, logits, labels, 11, reduction="none")
    tiny = T.vocab_parallel_cross_entropy(torch.tensor([[0.0, 1.0] if rank else [30.0]]), torch.tensor([0]))
    assert tiny.item() == pytest.approx(3.4794279e-13, rel=1e-4, abs=0)

    with pytest.raises(IndexError, match="is 74, but the shards hold 74"):
        T.vocab_parallel_cross_entropy(logits, labels + 74)
    with pytest.raises(ValueError, match="need labels" if rank else "rank 1 has bad arguments"):
        T.vocab_parallel_cross_entropy(logits, labels[0] if rank else labels)
    compare_dtensors()
    distributed.destroy_process_group()


def test_uneven_shards_give_the_single_process_loss_and_gradient(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, __file__, rank, str(tmp_path / "store")] for rank in "01"]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [each.wait(300) for each in workers] == [0, 0]
    finally:
        for each in workers:
            each.kill()


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
