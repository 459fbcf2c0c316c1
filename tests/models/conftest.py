"""The models that the tests convert."""

import io
import warnings

import crypten
import pytest
import torch
from torch import nn
from torch.nn import functional as F


class Apply(nn.Module):
    """A model given as a function of its layers and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def _after_linear(layer):
    return nn.Sequential(nn.Linear(6, 8), layer)


def _residual_block():
    body = nn.Sequential(
        *(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU()),
        *(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)),
    )
    return Apply(lambda m, x: F.relu(x + m.body(x)), body=body)


def _lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 2, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 4, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4)),
    )


def _tied():
    embed, head = nn.Embedding(20, 6), nn.Linear(6, 20, bias=False)
    head.weight = embed.weight
    return Apply(lambda m, ids: m.head(m.embed(ids)), embed=embed, head=head)


def _floats(*shape, scale=1):
    return lambda batch: (scale * torch.randn(batch, *shape),)


def _ids(vocabulary, length):
    return lambda batch: (torch.randint(vocabulary, (batch, length)),)


def _with_padding(batch):
    return torch.randn(batch, 4, 8), torch.arange(4) >= torch.randint(1, 4, (batch, 1))


def _of(function, *shape):
    return lambda: Apply(lambda _, x: function(x)), _floats(*shape)


VECTOR, IMAGE, SEQUENCE = _floats(6), _floats(3, 6, 6), _floats(4, 8)

# name: (makes the model, makes its inputs for a batch size)
EVERYDAY = {
    "mlp": (lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), VECTOR),
    "lenet": (_lenet, _floats(1, 16, 16)),
    "view": (lambda: Apply(lambda m, x: m.fc(x.view(x.size(0), -1)), fc=nn.Linear(108, 3)), IMAGE),
    "dropout": (lambda: _after_linear(nn.Dropout(0.5)), VECTOR),
    "sigmoid": (lambda: _after_linear(nn.Sigmoid()), VECTOR),
    "silu": (lambda: _after_linear(nn.SiLU()), VECTOR),
    "relu6": (lambda: _after_linear(nn.ReLU6()), _floats(6, scale=8)),
    "softmax": (lambda: _after_linear(nn.Softmax(dim=1)), VECTOR),
    "avgpool": (lambda: nn.AvgPool2d(2), IMAGE),
    "conv1d": (lambda: nn.Conv1d(4, 3, 3), SEQUENCE),
    "depthwise": (lambda: nn.Conv2d(3, 3, 3, groups=3), IMAGE),
    "gelu": (lambda: _after_linear(nn.GELU()), _floats(6, scale=8)),
    "residual": (_residual_block, IMAGE),
    "batchnorm1d": (lambda: _after_linear(nn.BatchNorm1d(8)), VECTOR),
    "tanh": (lambda: _after_linear(nn.Tanh()), VECTOR),
    "leakyrelu": (lambda: _after_linear(nn.LeakyReLU(0.1)), VECTOR),
    "hardswish": (lambda: _after_linear(nn.Hardswish()), _floats(6, scale=4)),
    "layernorm": (lambda: _after_linear(nn.LayerNorm(8)), VECTOR),
    "groupnorm": (lambda: nn.GroupNorm(2, 4), SEQUENCE),
    "embedding": (lambda: nn.Embedding(50, 4), _ids(50, 5)),
    "convtranspose": (lambda: nn.ConvTranspose2d(3, 2, 3, stride=2), IMAGE),
    "upsample": (lambda: nn.Upsample(scale_factor=2), IMAGE),
    "slices": _of(lambda x: torch.cat([x[:, :2], x[:, 4:]], 1), 6),
    "attention": (
        lambda: Apply(
            lambda m, x: m.mha(x, x, x)[0], mha=nn.MultiheadAttention(8, 2, batch_first=True)
        ),
        SEQUENCE,
    ),
    "encoder_layer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), SEQUENCE),
    "lstm": (lambda: nn.LSTM(8, 5, batch_first=True), SEQUENCE),
    "two_outputs": (
        lambda: Apply(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(6, 2), b=nn.Linear(6, 3)),
        VECTOR,
    ),
}

KIN = {
    "conv_attributes": (
        lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(2, 1), dilation=(1, 2), groups=2),
        _floats(4, 7, 6),
    ),
    "conv_reflect": (lambda: nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect"), IMAGE),
    "conv_circular": (lambda: nn.Conv2d(3, 2, 3, padding=1, padding_mode="circular"), IMAGE),
    "conv_same": (lambda: nn.Conv1d(4, 2, 3, padding="same", dilation=2), SEQUENCE),
    "conv3d": (lambda: nn.Conv3d(2, 4, 2, padding=1, groups=2), _floats(2, 3, 3, 3)),
    "convtranspose_attributes": (
        lambda: nn.ConvTranspose1d(4, 6, 3, 3, padding=2, output_padding=1, groups=2, dilation=2),
        SEQUENCE,
    ),
    "maxpool_ceil": (lambda: nn.MaxPool2d(3, 2, padding=1, ceil_mode=True), IMAGE),
    "maxpool_dilated": (lambda: nn.MaxPool1d(2, 1, dilation=3), SEQUENCE),
    "avgpool_ceil": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGE),
    "avgpool_padded": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    "adaptive_avg": (lambda: nn.AdaptiveAvgPool2d((4, 7)), IMAGE),
    "adaptive_max": (lambda: nn.AdaptiveMaxPool2d((4, 2)), IMAGE),
    "global_pools": _of(
        lambda x: F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(x, 1), 3, 4, 4
    ),
    "bilinear": (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), IMAGE),
    "corners": (lambda: nn.Upsample(size=(9, 4), mode="bilinear", align_corners=True), IMAGE),
    "bicubic": (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), IMAGE),
    "pixel_shuffle": (lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.PixelShuffle(2)), IMAGE),
    "instancenorm": (lambda: nn.InstanceNorm2d(3, affine=True), IMAGE),
    "batch_statistics": (lambda: nn.BatchNorm2d(3, track_running_stats=False), IMAGE),
    "rmsnorm": (lambda: nn.RMSNorm(8, eps=1e-6), SEQUENCE),
    "activations": (
        lambda: nn.Sequential(
            nn.PReLU(), nn.ELU(), nn.Mish(), nn.SELU(), nn.GELU("tanh"), nn.GLU()
        ),
        VECTOR,
    ),
    "soft": _of(lambda x: F.softplus(x) + F.softsign(x) + F.logsigmoid(x) + F.hardsigmoid(x), 6),
    "log_softmax": _of(lambda x: F.log_softmax(x, -2), 4, 3),
    "steps": _of(lambda x: x[:, ::2, -3:].flip(-1) + x[:, 1::2, :3].roll(1, 1), 4, 8),
    "chunks": _of(
        lambda x: x.chunk(3, -1)[1] * x.split([3, 5], -1)[0] + x.unbind(1)[2][:, None, :3], 4, 8
    ),
    "repeats": _of(lambda x: x[:, [0, 0, 2]].repeat(1, 2) + x[:, :1].expand(-1, 6), 6),
    "squeeze": _of(lambda x: x.mean(-1, keepdim=True).squeeze(-1).squeeze(-1), 4, 8),
    "statistics": _of(
        lambda x: x.std(-1) + x.amax(-1) + x.norm(dim=-1) + F.normalize(x).sum(-1), 4, 8
    ),
    "einsum": _of(lambda x: torch.einsum("bid,bjd->bij", x, x), 4, 8),
    "where": _of(lambda x: torch.where(x > 0.5, x.clamp(max=1), -x.abs()), 6),
    "gru": (lambda: nn.GRU(8, 3, num_layers=2, bidirectional=True, batch_first=True), SEQUENCE),
    "rnn": (lambda: nn.RNN(8, 3, nonlinearity="relu", batch_first=True), SEQUENCE),
    "time_first": (lambda: nn.LSTM(3, 2, bidirectional=True), lambda n: (torch.randn(3, n, 3),)),
    "bag": (lambda: nn.EmbeddingBag(4, 3, padding_idx=0), _ids(4, 3)),
    "bag_max": (lambda: nn.EmbeddingBag(9, 3, mode="max"), _ids(9, 3)),
    "softplus_threshold": (lambda: nn.Softplus(2, threshold=3), _floats(6, scale=2)),
    "divisor": (lambda: nn.AvgPool2d((2, 3), padding=1, divisor_override=4), IMAGE),
    "boolean_sum": _of(lambda x: x * ((x > 0) + (x > -1)).add_(x > 1), 6),
    "tied": (_tied, _ids(20, 3)),
    "two_inputs": (
        lambda: Apply(lambda m, a, b: m.fc(a) * b, fc=nn.Linear(6, 2)),
        lambda batch: (torch.randn(batch, 6), torch.randn(batch, 1)),
    ),
    "causal": _of(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), 2, 4, 3),
    "padding_mask": (
        lambda: Apply(
            lambda m, x, padding: m.encoder(x, src_key_padding_mask=padding),
            encoder=nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True),
        ),
        _with_padding,
    ),
}


def flat(result):
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in flat(item)]
    return [result]


class Case:
    def __init__(self, name):
        torch.manual_seed(0)
        make_model, self.inputs = (EVERYDAY | KIN)[name]
        self.name = name
        self.model = make_model()

    def expected(self, inputs):
        with torch.no_grad():
            return flat(self.model.eval()(*inputs))


@pytest.fixture(params=EVERYDAY)
def everyday(request):
    return Case(request.param)


@pytest.fixture(params=[*EVERYDAY, *KIN])
def case(request):
    return Case(request.param)


@pytest.fixture(params=KIN)
def kin(request):
    return Case(request.param)


@pytest.fixture
def case_named():
    return Case


@pytest.fixture
def model_of():
    """Makes a torch model from `function(model, *inputs)` and named layers."""
    return Apply


@pytest.fixture
def flatten():
    return flat


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _run_encrypted(model, inputs):
    model.encrypt()
    outputs = model(*(crypten.cryptensor(x.double(), src=1) for x in inputs))
    return [output.get_plain_text() for output in flat(outputs)]


@pytest.fixture
def encrypted(warm):
    """Runs a CrypTen model on secret inputs between real parties, and opens its outputs."""

    def run(model, *inputs, world_size=2):
        return warm(world_size, seed=0, transport="shm").run(_run_encrypted, model, inputs)[0]

    return run


@pytest.fixture
def parties2(warm):
    return warm(2, seed=0, transport="shm")


@pytest.fixture
def export():
    """A torch model as its users would export it, to bytes or to a path."""

    def to_onnx(model, inputs, path=None, **options):
        options = {"dynamo": False, "verbose": False} | options
        file = path or io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, inputs, file, **options)
        return path or file.getvalue()

    return to_onnx


@pytest.fixture
def without_torchscript(monkeypatch):
    export = torch.onnx.export

    def export_with_dynamo_only(*args, dynamo=True, **options):
        if not dynamo:
            raise TypeError("the TorchScript exporter has been removed")
        return export(*args, **options)

    monkeypatch.setattr(torch.onnx, "export", export_with_dynamo_only)


@pytest.fixture(params=["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
def either_exporter(request):
    if request.param == "dynamo":
        request.getfixturevalue("without_torchscript")
