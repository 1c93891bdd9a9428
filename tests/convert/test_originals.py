"""Against the libraries' own layers. They need PyTorch, so only `make test-torch` runs these."""

import importlib

import numpy as np
import pytest

import jaxops
from jaxops import convert
from tests.convert.helpers import both_frameworks, loaded
from tests.helpers import assert_close, build_layer

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # on more, spconv's CPU code gets some rows wrong, and not repeatably
    with torch.no_grad():
        yield torch


def arrays(module):
    return {key: value.numpy() for key, value in module.state_dict().items()}


def last(tensor):
    return tensor.movedim(1, -1).numpy()


@both_frameworks
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "groups", "bias"),
    [((3, 3), 1, 1, 1, 1, True), ((3, 2), 2, (1, 0), (1, 2), 2, False), ((3, 3), 2, 1, 1, 4, True)],
)
def test_torchvision(torch, framework, size, stride, padding, dilation, groups, bias):
    from torchvision.ops import DeformConv2d

    theirs = DeformConv2d(4, 8, size, stride, padding, dilation, groups, bias)
    x, taps = torch.randn(2, 4, 10, 11), size[0] * size[1]
    sides = torch.nn.Conv2d(4, 1, size, stride, padding, dilation)(x).shape[2:]
    offsets, mask = 2 * torch.randn(2, 4 * taps, *sides), torch.rand(2, 2 * taps, *sides)
    options = {"kernel_dilation": dilation, "feature_group_count": groups, "use_bias": bias}
    options |= {"padding": padding, "offset_group_count": 2, "predict_offsets": False}
    layer = build_layer(framework, "DeformConv", 4, 8, size, stride, **options)
    ours = loaded(convert.from_torchvision, layer, arrays(theirs))
    assert_close(ours(last(x), last(offsets), last(mask)), last(theirs(x, offsets, mask)))


@both_frameworks
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"),
    [
        (3, 1, None, 1),
        ((3, 1, 5), 1, None, 1),
        (3, 1, None, 2),
        (1, 1, None, 1),
        (3, 1, 0, 1),
        (1, 2, 0, 1),
        (2, 2, 0, 1),
        (3, 2, 0, 1),
        (3, 2, 1, 1),
        (3, 3, 1, 2),
        ((3, 1, 1), (2, 1, 1), 0, 1),
    ],
)
def test_spconv(torch, framework, size, stride, padding, dilation):
    """A layer without a padding is submanifold."""
    import spconv.pytorch as spconv

    dense = torch.randn(2, 7, 8, 9, 4) * (torch.rand(2, 7, 8, 9, 1) < 0.4)
    kind = spconv.SubMConv3d if padding is None else spconv.SparseConv3d
    conv = kind(4, 6, size, stride, padding or 0, dilation, bias=False)
    norm = torch.nn.BatchNorm1d(6)
    for value in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        value.uniform_(0.5, 2)
    theirs = spconv.SparseSequential(conv, norm).eval()
    expected = last(theirs(spconv.SparseConvTensor.from_dense(dense)).dense())

    options = {"kernel_dilation": dilation}
    if padding is not None:
        options |= {"strides": stride, "sites": "window", "padding": padding, "capacity": 999}
    layers = [
        build_layer(framework, "SparseConv3d", 4, 6, size, use_bias=False, **options),
        build_layer(framework, "SparseBatchNorm", 6, use_running_average=True),
    ]
    x = jaxops.sparse_from_dense(dense.numpy(), capacity=999)
    for prefix, layer in zip("01", layers, strict=True):
        x = loaded(convert.from_spconv, layer, arrays(theirs), prefix=prefix)(x)
    assert_close(jaxops.sparse_to_dense(x, batch_size=2), expected)


@pytest.mark.parametrize(("size", "padding"), [(2, 0), (3, 1)])
def test_spconv_s_transposed_layer(torch, size, padding):
    import spconv.pytorch as spconv

    dense = torch.randn(2, 4, 5, 6, 4) * (torch.rand(2, 4, 5, 6, 1) < 0.4)
    theirs = spconv.SparseConvTranspose3d(4, 6, size, 2, padding, bias=False)
    expected = last(theirs(spconv.SparseConvTensor.from_dense(dense)).dense())
    options = {"strides": 2, "padding": padding, "output_shape": expected.shape[1:4]}
    layer = build_layer(
        "nnx", "SparseConvTranspose3d", 4, 6, size, use_bias=False, capacity=2000, **options
    )
    x = jaxops.sparse_from_dense(dense.numpy(), capacity=999)
    y = loaded(convert.from_spconv, layer, arrays(theirs))(x)
    assert_close(jaxops.sparse_to_dense(y, batch_size=2), expected)


@pytest.mark.parametrize("name", ["TrainableBilateralFilter", "TrainableJointBilateralFilter"])
def test_monai_s_keys(torch, name):
    """Its wheel has no kernels, so there is no result to compare."""
    from monai.networks import layers

    layer = build_layer("nnx", "BilateralFilter", None, (1.0, 1.0), 1.0, kernel_size=(9, 5))
    convert.from_monai(layer, arrays(getattr(layers, name)((1.5, 0.5), 0.25)))
    assert_close(np.exp(layer.log_spatial_sigma[...]), np.float32([1.5, 0.5]))
    assert_close(np.exp(layer.log_color_sigma[...]), np.float32(0.25))
