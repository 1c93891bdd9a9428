"""Against the libraries' own layers. They need PyTorch, so only `make test-torch` runs these."""

import importlib

import numpy as np
import pytest
from flax import nnx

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


def trained(torch, module):
    """With norms that do something."""
    for name, value in module.state_dict().items():
        if value.ndim == 1 and value.is_floating_point():
            value.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else value.normal_(0, 0.2)
    return module.eval()


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_flax_s_layers(torch, axes, transpose_kernel):
    def layer(name, *arguments, **options):
        return getattr(torch.nn, f"{name}{axes}d")(*arguments, **options)

    size, rngs = (3, 2, 4)[:axes], nnx.Rngs(0)
    theirs = torch.nn.Sequential(
        layer("Conv", 4, 6, size, 2, 1, groups=2),
        layer("BatchNorm", 6),
        torch.nn.ReLU(),
        layer("ConvTranspose", 6, 4, size, 2, 1, output_padding=1),
        torch.nn.GroupNorm(2, 4),
        layer("ConvTranspose", 4, 3, 4, 2, 1),
        layer("Conv", 3, 3, size, padding="same", dilation=1),
    )
    up = {"transpose_kernel": transpose_kernel, "rngs": rngs}
    ours = nnx.Sequential(
        nnx.Conv(4, 6, size, 2, padding=1, feature_group_count=2, rngs=rngs),
        nnx.BatchNorm(6, use_running_average=True, rngs=rngs),
        nnx.relu,
        nnx.ConvTranspose(6, 4, size, 2, padding=[(k - 2, k - 1) for k in size], **up),
        nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=rngs),
        nnx.ConvTranspose(4, 3, (4,) * axes, 2, **up),
        nnx.Conv(3, 3, size, rngs=rngs),
    )
    convert.from_torchvision(ours, arrays(trained(torch, theirs)))
    x = torch.randn(2, 4, *(6, 5, 7)[:axes])
    assert_close(ours(last(x)), last(theirs(x)))


def test_flax_s_layers_for_tokens(torch):
    nn, rngs = torch.nn, nnx.Rngs(0)
    theirs = nn.Sequential(
        nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 5), nn.RMSNorm(5, 1e-6)
    )
    ours = nnx.Sequential(
        nnx.Embed(9, 4, rngs=rngs),
        nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs),
        nnx.Linear(4, 5, rngs=rngs),
        nnx.RMSNorm(5, rngs=rngs),
    )
    convert.from_torchvision(ours, arrays(trained(torch, theirs)))
    assert_close(ours(np.arange(9)), theirs(torch.arange(9)).numpy())


# A backbone like OpenPCDet's for SECOND. Each unit has its inputs, outputs and kernel size, and
# unless it is submanifold, its stride and padding.
STAGES = {
    "conv_input": [(4, 8, 3)],
    "conv1": [(8, 8, 3)],
    "conv2": [(8, 16, 3, 2, 1), (16, 16, 3), (16, 16, 3)],
    "conv3": [(16, 24, 3, 2, 1), (24, 24, 3), (24, 24, 3)],
    "conv4": [(24, 24, 3, 2, (0, 1, 1)), (24, 24, 3), (24, 24, 3)],
    "conv_out": [(24, 32, (3, 1, 1), (2, 1, 1), 0)],
}


def test_a_whole_spconv_backbone(torch):
    import spconv.pytorch as spconv

    def their_unit(*shape):
        kind = spconv.SubMConv3d if len(shape) == 3 else spconv.SparseConv3d
        conv = kind(*shape, bias=False)
        return spconv.SparseSequential(conv, torch.nn.BatchNorm1d(shape[1], 1e-3), torch.nn.ReLU())

    def our_unit(inputs, outputs, size, strides=None, padding=None):
        options = {"strides": strides, "padding": padding, "sites": "window", "capacity": 2000}
        return nnx.Sequential(
            build_layer(
                "nnx",
                "SparseConv3d",
                inputs,
                outputs,
                size,
                use_bias=False,
                **options if strides else {},
            ),
            build_layer("nnx", "SparseBatchNorm", outputs, epsilon=1e-3, use_running_average=True),
            lambda x: x.replace(features=nnx.relu(x.features)),
        )

    theirs = spconv.SparseSequential(
        **{
            name: spconv.SparseSequential(*(their_unit(*u) for u in own))
            for name, own in STAGES.items()
        }
    )
    ours = nnx.Dict(
        {name: nnx.Sequential(*(our_unit(*u) for u in own)) for name, own in STAGES.items()}
    )
    convert.from_spconv(ours, arrays(trained(torch, theirs)))

    dense = torch.randn(2, 41, 16, 12, 4) * (torch.rand(2, 41, 16, 12, 1) < 0.1)
    x = jaxops.sparse_from_dense(dense.numpy(), capacity=2000)
    for name in STAGES:
        x = ours[name](x)
    expected = last(theirs(spconv.SparseConvTensor.from_dense(dense)).dense())
    assert expected.any()
    assert_close(jaxops.sparse_to_dense(x, batch_size=2), expected)


def test_torchsparse_s_whole_unet(torch, monkeypatch):
    """2.0 is the last release that runs on a CPU. It puts the batch index last, and counts the
    coordinates of every level in the finest voxels."""
    torchsparse = pytest.importorskip(
        "torchsparse", reason="docs/development.md says how to add it"
    )
    backbones = importlib.import_module("torchsparse.backbones")
    # Its CPU build lacks this function, whose two masks only its CUDA kernels read.
    monkeypatch.setattr(
        torchsparse.backend, "build_mask_from_kmap", lambda *_: (None, None), raising=False
    )
    theirs = trained(torch, backbones.SparseResUNet42(width_multiplier=0.25))
    ours = build_layer("nnx", "MinkUNet", 4, width_multiplier=0.25, capacities=(6000,) * 4)
    convert.from_torchsparse(ours, arrays(theirs))

    dense = torch.randn(2, 40, 35, 20, 4) * (torch.rand(2, 40, 35, 20, 1) < 0.1)
    coords = dense[..., 0].nonzero()
    x = torchsparse.SparseTensor(dense[tuple(coords.T)], coords.roll(-1, 1).int())
    levels = ours(jaxops.sparse_from_dense(dense.numpy(), capacity=6000), True)
    for got, level in zip(levels, theirs(x), strict=True):
        cells = (level.coords.roll(1, 1) // torch.tensor([1, *level.stride])).numpy()
        assert got.count == len(cells)
        assert_close(jaxops.sparse_to_dense(got, batch_size=2)[tuple(cells.T)], level.feats.numpy())


def test_a_checkpoint_file_of_pytorch_s(torch, tmp_path):
    from examples.readers.weights import read_state_dict

    module = torch.nn.Linear(2, 3).to(torch.bfloat16)
    torch.save(module.state_dict(), tmp_path / "model.pth")
    assert_close(read_state_dict(tmp_path / "model.pth"), arrays(module.float()), 0)
