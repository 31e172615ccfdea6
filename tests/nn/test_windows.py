"""Convolutions, pooling, resampling and SSIM, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tedsl as te
from tedsl import nn, ops
from tests.ops.harness import Case, compare, fractions, run, uniform

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

LINE, IMAGE, VOLUME = uniform(2, 4, 11), uniform(2, 4, 7, 9), uniform(1, 2, 5, 6, 7)
TIES = np.round(IMAGE)


def case(name, inputs, *args, pick=None, **options):
    def call(module):
        def apply(*tensors):
            result = getattr(module, name)(*tensors, *args, **options)
            return result if pick is None else result[pick]

        return apply

    return Case(f"{name} {args} {options}", call(nn), call(F), inputs if type(inputs) is tuple else (inputs,))


def plain_ssim(x, y):
    """The definition of Wang and others, with the whole window at once."""
    line = torch.exp(-((torch.arange(5.0, dtype=x.dtype) - 2) ** 2) / (2 * 1.5**2))
    window = torch.outer(line, line) / line.sum() ** 2
    a, b = (each.unfold(2, 5, 1).unfold(3, 5, 1) for each in (x, y))

    def mean(patches):
        return (patches * window).sum((-1, -2), keepdim=True)

    spread, c1, c2 = mean((a - mean(a)) ** 2) + mean((b - mean(b)) ** 2), 0.02**2, 0.06**2
    luminance = (2 * mean(a) * mean(b) + c1) / (mean(a) ** 2 + mean(b) ** 2 + c1)
    return (luminance * (2 * mean((a - mean(a)) * (b - mean(b))) + c2) / (spread + c2)).mean()


def curved(loss):
    return lambda x, w: (loss(x, w) ** 2).sum()


COMPILED = [
    case(
        "conv2d",
        (IMAGE, uniform(6, 2, 3, 2), uniform(6)),
        stride=(2, 1),
        padding=1,
        dilation=(1, 2),
        groups=2,
    ),
    case("avg_pool2d", IMAGE, 3, 2, 1, True, False),
    case("max_pool2d", TIES, 3, 2, 1),
    case("interpolate", IMAGE, (10, 4), mode="bilinear"),
    Case(
        "ssim", lambda x, y: nn.ssim(x, y, 2.0, 5), plain_ssim, (fractions(2, 3, 7, 9), fractions(2, 3, 7, 9))
    ),
]
OTHERS = [
    case("conv1d", (LINE, uniform(3, 4, 4)), padding="same", dilation=3),
    case("conv1d", (LINE[0], uniform(4, 1, 3)), stride=3, groups=4),
    case("conv1d", (LINE[:0], uniform(3, 4, 11)), padding="valid"),
    case("conv3d", (VOLUME, uniform(3, 2, 1, 3, 2), uniform(3)), padding=(0, 2, 1)),
    case("avg_pool1d", LINE, 4, 3, 2, True),
    case("avg_pool2d", IMAGE[0], (2, 3), divisor_override=5),
    case("avg_pool3d", VOLUME, 2, ceil_mode=True),
    case("max_pool1d", LINE, 2, 2, 1, ceil_mode=True),
    case("max_pool2d", TIES, (2, 3), 1, dilation=2, return_indices=True, pick=1),
    case("max_pool3d", VOLUME, 3, 2, 1, ceil_mode=True),
    case("adaptive_avg_pool1d", LINE, 17),
    case("adaptive_avg_pool2d", IMAGE, (None, 3)),
    case("adaptive_avg_pool3d", VOLUME, 4),
    case("adaptive_max_pool1d", LINE, 1),
    case("adaptive_max_pool2d", TIES, (3, 4), True, pick=1),
    case("adaptive_max_pool3d", VOLUME, 2),
    case("interpolate", IMAGE, scale_factor=2),
    case("interpolate", LINE, 4),
    case("interpolate", VOLUME, scale_factor=1.7, mode="nearest-exact"),
    case("interpolate", IMAGE, (3, 4), mode="area"),
    case("interpolate", LINE, scale_factor=0.6, mode="linear"),
    case("interpolate", LINE, scale_factor=0.6, mode="linear", recompute_scale_factor=True),
    case("interpolate", LINE, 1, mode="linear", align_corners=True),
    case("interpolate", LINE[..., :1], 3, mode="linear"),
    case("interpolate", VOLUME, (3, 9, 7), mode="trilinear", align_corners=True),
    *(
        case("interpolate", IMAGE, (3, 13), mode=mode, align_corners=corners, antialias=antialias)
        for mode, corners, antialias in itertools.product(
            ("bilinear", "bicubic"), (False, True), (False, True)
        )
    ),
    case("interpolate", IMAGE, scale_factor=(0.45, 1.4), mode="bicubic", antialias=True),
    case("interpolate", IMAGE, scale_factor=(0.45, 1.05), mode="bilinear"),
    case("interpolate", IMAGE, scale_factor=(0.45, 1.05), mode="bicubic"),
    case("interpolate", IMAGE, scale_factor=(0.45, 1.05)),
    Case(
        "second derivative",
        te.grad(curved(lambda x, w: nn.max_pool1d(nn.conv1d(x, w, stride=2), 2))),
        torch.func.grad(curved(lambda x, w: F.max_pool1d(F.conv1d(x, w, stride=2), 2))),
        (LINE, uniform(3, 4, 3)),
    ),
]


@pytest.mark.parametrize("case", COMPILED + OTHERS, ids=lambda case: case.name)
def test_a_window_matches_pytorch_with_known_and_symbolic_shapes(case):
    compare([case], "float64")
    compare([case], "float64", symbolic=True)


def test_kernels_match_pytorch(target):
    compare(COMPILED[2:3], "float64", target)


@pytest.mark.slow
@pytest.mark.parametrize("case", COMPILED + OTHERS, ids=lambda case: case.name)
def test_each_kernel_matches_pytorch_with_known_and_symbolic_shapes(case, target):
    compare([case], "float64", target)
    compare([case], "float64", target, symbolic=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_element_is_pytorchs_where_rounding_decides(mode):
    for length, count in itertools.product((2, 6, 14, 26, 60), (3, 22, 41, 46, 82)):
        x = np.arange(length, dtype="float32")[None, None]
        expected = F.interpolate(torch.tensor(x), count, mode=mode)
        np.testing.assert_array_equal(run(lambda x, n=count: nn.interpolate(x, n, mode=mode), x), expected)


def test_max_pooling_picks_what_pytorch_does_among_nan_and_infinities():
    x = np.array([[np.nan, 1, np.nan, -np.inf, -np.inf, -np.inf, np.inf, 2, np.inf]])
    ours = run(lambda x: nn.max_pool1d(x, 3), x, grad=True)
    leaf = torch.tensor(x, requires_grad=True)
    (theirs := F.max_pool1d(leaf, 3)).sum().backward()
    np.testing.assert_array_equal(ours[0], theirs.detach())
    np.testing.assert_array_equal(ours[1], leaf.grad)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda x: nn.conv3d(x[0], x), r"conv3d takes \(N, C, D, H, W\)"),
        (lambda x: nn.conv2d(x, x[:, :2]), "with groups=1, conv2d needs 2 input channels"),
        (lambda x: nn.conv2d(x, x, dilation=2), "'x' has shape .* too small for the window of conv2d"),
        (lambda x: nn.conv2d(x, x, stride=2, padding="same"), "with a stride of 1"),
        (lambda x: nn.conv2d(x, x, ops.zeros(3)), "one bias for each of 2 filters"),
        (lambda x: nn.max_pool2d(x, 0), "kernel_size of max_pool2d must be a Python integer of at least 1"),
        (lambda x: nn.avg_pool2d(x, 2, padding=2), "at most half"),
        (lambda x: nn.interpolate(x), "either size or scale_factor"),
        (lambda x: nn.interpolate(x, 3, mode="linear"), "1 spatial axes"),
        (lambda x: nn.interpolate(x, scale_factor=0.01), "no empty spatial axis"),
        (lambda x: nn.ssim(x, x), "too small for the window of ssim"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(te.ShapeError, match=message):
        mistake(te.placeholder((2, 3, 5, 5), name="x"))
