"""The norms, activations, convolutions and products of com.microsoft."""

import numpy as np
import pytest
from contrib_models import Contrib, assert_random_nodes_agree, plain, refusal_of, sigmoid, softmax
from harness import assert_close, oracle
from many_shapes import assert_right_in_a_row, feeds_at, varying
from onnx import helper

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)  # where a transposition puts the channels

# ---- Norms ----


def skip_norm(m: Contrib):
    centres, shape = m.pick(0, 1), m.pick((2, 3, 8), (1, 1, 5), (4, 8))
    size = m.pick(1, 1e-5)  # small enough for the default epsilon to matter
    skip = m.pick(shape, shape[-2:], (1, *shape[-2:])) if len(shape) == 3 else shape
    vectors = [m.noise(shape[-1]), *[m.maybe(m.noise(shape[-1]))] * centres]
    inputs = [size * m.noise(*shape), size * m.noise(*skip), *vectors]
    operator = "SkipLayerNormalization" if centres else "SkipSimplifiedLayerNormalization"
    bias = m.maybe(size * m.noise(shape[-1]))
    m.case(operator, *inputs, bias, outputs=m.pick(1, 4), epsilon=m.pick(None, 0.1))


def gated_norm(m: Contrib):
    inputs = [m.noise(2, 3, 8), m.noise(m.pick(4, 8)), m.noise(2, 3, 8)]
    m.case("GatedRMSNorm", *inputs, epsilon=m.pick(None, 0.1))


def embeddings(m: Contrib):
    batch, tokens = m.pick(1, 3), m.pick(1, 5)
    kinds, kind_table = m.pick((None, None), (m.integers(0, 1, batch, tokens), m.noise(2, 8)))
    mask = np.int32(np.arange(tokens) < m.integers(0, tokens, batch, 1))
    m.case(
        "EmbedLayerNormalization",
        *(m.integers(0, 9, batch, tokens), kinds, m.noise(10, 8), m.noise(6, 8), kind_table),
        *(m.noise(8), m.noise(8), m.maybe(mask)),
        m.maybe(m.integers(0, 5, m.pick(1, batch), tokens)),
        outputs=m.pick(2, 3),
        epsilon=m.pick(None, 0.1),
    )


def group_norm(m: Contrib):
    x, vectors, skips = m.noise(2, 6, 3, 4), [m.noise(6), m.noise(6)], m.pick(0, 1)
    skip, bias = m.noise(*m.pick(x.shape, (2, 6, 1, 1))), m.maybe(m.noise(6))
    total = x + skip + (0 if bias is None else bias[:, None, None]) if skips else x
    groups, epsilon, activates = m.pick(1, 3, 6), m.pick(None, 0.1), m.pick(0, 1)
    y = plain("GroupNormalization", total, *vectors, num_groups=groups, epsilon=epsilon)
    expect = [y * sigmoid(y) if activates else y, total][: 1 + skips]
    is_last = m.pick(None, 1, 0)
    if is_last != 0:
        x, skip, *expect = (image.transpose(LAST) for image in (x, skip, *expect))
    if skip.size == 12:
        skip = m.pick(skip, skip.reshape(2, 6))
    options = {"groups": groups, "epsilon": epsilon, "activation": activates}
    inputs = [x, *vectors, skip, bias][: 3 + 2 * skips]
    m.case("Skip" * skips + "GroupNorm", *inputs, expect=expect, channels_last=is_last, **options)


# ---- Activations ----


def activations(m: Contrib):
    x = 3 * m.noise(*m.pick((6,), (2, 3, 6)))
    m.case("Gelu", x)
    m.case("BiasGelu", x, m.noise(6))
    m.case("FastGelu", x, m.maybe(m.noise(6)))
    m.case("QuickGelu", x, alpha=m.pick(None, 1.0, -0.5))
    m.case("GatedAdd", x, m.noise(*x.shape), m.noise(*x.shape[:-1], 1))


def biased(m: Contrib):
    x, bias, skip = m.noise(2, 3, 6), m.noise(6), m.noise(2, 3, 6)
    value, gate = np.split(x + bias, 2, -1)
    m.case("BiasSplitGelu", x, bias, expect=[value * plain("Gelu", gate)])
    m.case("BiasAdd", x, bias, skip, expect=[x + bias + skip])
    weights, bias = m.noise(6, 4), m.maybe(m.noise(4))
    y = plain("Gelu", x @ weights + (0 if bias is None else bias), approximate="tanh")
    m.case("GemmFastGelu", x, weights, bias, expect=[y])


def biased_softmax(m: Contrib):
    x, is_inner, axis = m.noise(2, 3, 4, 5), m.pick(0, 1), m.pick(2, 3, -1)
    bias = m.noise(2, 1, 4 if axis == 2 else 1, 5) if is_inner else m.noise(1, 3, 4, 5)
    y = softmax((x + bias).reshape(*x.shape[:axis], -1)).reshape(x.shape)
    m.case("BiasSoftmax", x, bias, expect=[y], axis=axis, is_inner_broadcast=is_inner)


# ---- Convolutions and products ----


def convolution(m: Contrib) -> tuple[list, dict]:
    group = m.pick(1, 2)
    options = m.pick({}, {"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}, {"dilations": [2, 1]})
    inputs = [m.noise(2, 4, 6, 5), m.noise(6, 4 // group, 3, 2) / 3, m.maybe(m.noise(6))]
    return inputs, options | {"group": group, "strides": m.maybe([2, 1])}


def fused_conv(m: Contrib):
    inputs, options = convolution(m)
    name, parameters = m.pick(
        *((name, None) for name in (None, "Relu", "Tanh", "Sigmoid", "HardSwish")),
        *(("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.4]), ("Clip", [-0.5, 1.0])),
    )
    residual = m.maybe(m.noise(*plain("Conv", *inputs, **options).shape))
    m.case("FusedConv", *inputs, residual, activation=name, activation_params=parameters, **options)


def nhwc_conv(m: Contrib):
    (x, weights, bias), options = convolution(m)
    y = plain("Conv", x, weights, bias, **options).transpose(LAST)
    m.case("NhwcConv", x.transpose(LAST), weights.transpose(LAST), bias, expect=[y], **options)


GEMM_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}


def fused_gemm(m: Contrib):
    for name, parameters in GEMM_ACTIVATIONS.items():
        options = {f"activation_{each}": m.pick(0.3, 0.7, 1.2) for each in parameters}
        options |= {"transA": m.pick(0, 1), "transB": m.pick(0, 1), "activation": name}
        inputs = [m.noise(4, 4), m.noise(4, 4), m.maybe(m.noise(4))]
        m.case("FusedGemm", *inputs, alpha=m.maybe(0.5), beta=m.maybe(2.0), **options)


def fused_matmul(m: Contrib):
    operands, options = [m.noise(2, 3, 4, 5), m.noise(2, 3, 5, 6)], {"alpha": m.maybe(0.3)}
    moves_batch = m.pick(0, 1)
    if not moves_batch:
        operands[1] = m.pick(operands[1], m.noise(5, 6), m.noise(3, 5, 6))
    for i, side in enumerate("AB"):
        if m.pick(0, 1):
            operands[i], options[f"trans{side}"] = operands[i].swapaxes(-1, -2), 1
        if moves_batch and m.pick(0, 1):
            operands[i], options[f"transBatch{side}"] = np.moveaxis(operands[i], 2, 0), 1
    operator = "FusedMatMul" if moves_batch else m.pick("FusedMatMul", "TransposeMatMul")
    m.case(operator, *operands, **options)
    m.case("FusedMatMul", m.noise(5), m.noise(2, 5, 3), transA=m.pick(0, 1))


NODES = dict.fromkeys([skip_norm, embeddings, group_norm, fused_conv, fused_matmul], 32)
NODES |= dict.fromkeys([activations, biased, biased_softmax, nhwc_conv, gated_norm], 8)
NODES[fused_gemm] = 4


@pytest.mark.parametrize("case", NODES)
def test_random_options(device, case):
    assert_random_nodes_agree(device, case, NODES[case])


# ---- Whole layers ----


def feed_forward() -> Contrib:
    m = Contrib()
    ids, vectors = varying(m, "batch", "tokens", dtype=np.int32), [m.noise(8), m.noise(8)]
    tables = [m.noise(2, 8), m.noise(20, 8), None]
    x, _ = m.fused("EmbedLayerNormalization", ids, None, *tables, *vectors, outputs=2)
    y = m.fused("BiasGelu", m.fused("FusedMatMul", x, m.noise(8, 8), transB=1), m.noise(8))
    m.output(m.fused("SkipLayerNormalization", y, x, *vectors, m.noise(8)))
    return m


def test_a_feed_forward_layer_at_many_shapes(gpu):
    m = feed_forward()
    plans = assert_right_in_a_row(gpu, m, feeds_at(m, batch=[2, 3, 4], tokens=[5, 8, 6]))
    assert not plans.pins and not plans.guards


def residual_block(is_optimized: bool) -> Contrib:
    """Of a UNet, as it is exported or as the diffusion optimiser leaves it."""
    m = Contrib()
    x, time = varying(m, "batch", 16, "height", "width"), varying(m, "batch", 16, 1, 1)
    filters, vectors = m.noise(2, 16, 16, 3, 3) / 12, [m.noise(16), m.noise(16)]
    pads = [1] * 4
    if is_optimized:
        x, time = (m.node("Transpose", image, perm=LAST) for image in (x, time))
        y = m.fused("NhwcConv", x, filters[0].transpose(LAST), pads=pads)
        y = m.fused("SkipGroupNorm", y, *vectors, time, vectors[0], groups=2, activation=1)
        y = m.fused("NhwcConv", y, filters[1].transpose(LAST), pads=pads)
        m.output(m.node("Transpose", y, perm=FIRST, name="y"))
    else:
        y = m.node("Add", m.node("Conv", x, filters[0], vectors[0], pads=pads), time)
        y = m.node("GroupNormalization", y, *vectors, num_groups=2)
        y = m.node("Mul", y, m.node("Sigmoid", y))
        m.output(m.node("Conv", y, filters[1], pads=pads, name="y"))
    return m


def test_a_residual_block_at_many_shapes(gpu):
    m = residual_block(True)
    feeds = feeds_at(m, batch=[2, 3], height=[5, 6], width=[7, 5])
    assert not assert_right_in_a_row(gpu, m, feeds).pins


@pytest.mark.parametrize("side", [8, 64])
def test_an_optimized_block_has_the_plain_ones_launches(cpu, side):
    models = [residual_block(is_optimized) for is_optimized in (False, True)]
    [feed] = feeds_at(models[0], batch=[2], height=[side], width=[side])
    tactics = [[x["tactic"] for x in cpu.inspect(m, "--fp16", inputs=feed)] for m in models]
    assert tactics[0] == tactics[1]


def test_a_saved_session_imports_domains_that_it_does_not_use(cpu):
    m = Contrib(opset=11)
    for domain in "ai.onnx.ml", "com.microsoft.nchwc", "org.pytorch.aten":
        m.domains.append(helper.make_opsetid(domain, 1))
    y = m.node("LayerNormalization", m.input(m.noise(2, 8)), m.noise(8), m.noise(8))
    m.case("Gelu", m.node("SimplifiedLayerNormalization", y, m.noise(8)))
    assert_close(cpu.run(m), oracle(m))


def test_empty_inputs_past_the_last_that_is_known(cpu):
    m = Contrib()
    m.case("FastGelu", np.float32([0, 20]), None, None, None, expect=[[0, 20]])
    assert_close(cpu.run(m), m.expected)


# ---- Refusals ----

X, IMAGE, IDS = (
    np.ones((1, 2, 3), np.float32),
    np.ones((1, 3, 3, 3), np.float32),
    np.int32([[0, 3]]),
)
ROW, SHORT, TABLE = X[0, 0], X[0, 0, :2], IMAGE[0, 0]
GROUPS = {"groups": 1, "activation": 0}
REFUSALS = {
    "FastGelu with attribute flavour": ("FastGelu", [X], {"flavour": 1}),
    'Gelu with input 2, "input1"': ("Gelu", [X, ROW], {}),
    "com.microsoft.MoE": ("MoE", [X], {}),
    '"input1" comes to 2, not 3': ("BiasGelu", [X, SHORT], {}),
    "not rows of even length": ("BiasSplitGelu", [X, ROW], {}),
    '"input2" comes to 3, not 1x2x3': ("BiasAdd", [X, ROW, ROW], {}),
    "a bias of 2 does not fit": ("BiasSoftmax", [X, SHORT], {"is_inner_broadcast": 0}),
    '"input2" comes to 2, not 3': ("SkipLayerNormalization", [X, X, SHORT], {}),
    "larger than the 3 that it is added to": ("SkipLayerNormalization", [ROW, X, ROW], {}),
    "a scale of 2 does not divide rows of 3": ("GatedRMSNorm", [X, SHORT, X], {}),
    "out of range": ("EmbedLayerNormalization", [IDS, None, TABLE, TABLE, None, ROW, ROW], {}),
    "too few for 2": ("EmbedLayerNormalization", [IDS, None, TABLE, X[0, :1], None, ROW, ROW], {}),
    "go together": ("EmbedLayerNormalization", [IDS, IDS, TABLE, TABLE, None, ROW, ROW], {}),
    "not images of floats": ("GroupNorm", [X, ROW, ROW], GROUPS),
    "3 channels do not make 2 groups": ("GroupNorm", [IMAGE, ROW, ROW], GROUPS | {"groups": 2}),
    '"input3" comes to 3, not 1x3': ("SkipGroupNorm", [IMAGE, ROW, ROW, ROW], GROUPS),
    "with activation=Mish": ("FusedConv", [IMAGE, IMAGE], {"activation": "Mish"}),
    'Clip needs 2 "activation_params"': ("FusedConv", [IMAGE, IMAGE], {"activation": "Clip"}),
    "does not fit images of 1x3x3x3": ("NhwcConv", [IMAGE, X], {}),
    "no batch to transpose": ("FusedMatMul", [TABLE, TABLE], {"transBatchA": 1}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(cpu, message):
    assert message in refusal_of(cpu, *REFUSALS[message])
