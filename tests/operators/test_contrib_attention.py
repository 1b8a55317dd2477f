"""The attention and rotary operators of com.microsoft."""

import numpy as np
import pytest
from command_line import waits_in
from contrib_models import Contrib, assert_random_nodes_agree, fused, plain, refusal_of, sigmoid
from harness import assert_close, assert_l2, oracle
from many_shapes import assert_right_in_a_row, feeds_at, varying
from onnx import helper

GQA, MHA = "GroupQueryAttention", "MultiHeadAttention"
WIDTH, POSITIONS = 16, 40  # ONNX Runtime rotates only heads of a multiple of 16


def tables(m: Contrib, pairs: int = WIDTH // 2) -> list[np.ndarray]:
    angles = 3 * m.noise(POSITIONS, pairs)
    return [np.cos(angles), np.sin(angles)]


# ---- GroupQueryAttention ----


def gqa_inputs(m: Contrib, batch: int, tokens: int, heads: int, key_heads: int, width: int):
    """The first seven. The past is a capacity, or else just long enough."""
    held = m.pick(0, 1, 3, 6)
    batch = 1 if held and tokens > 1 else batch  # ONNX Runtime takes no more
    total = held + tokens
    room = held + m.pick(0, 0, 1, 5)
    past = [m.noise(batch, key_heads, room, width) if room or m.pick(0, 1) else None] * 2
    past[1] = None if past[0] is None else m.noise(*past[0].shape)
    last = m.integers(tokens - 1 if held else 0, total - 1, batch)
    qkv = [m.noise(batch, tokens, count * width) for count in (heads, key_heads, key_heads)]
    packed = [np.concatenate(qkv, 2), None, None]
    return [*m.pick(qkv, packed), *past, m.pick(last, last[:, None]), np.int32(total)]


def group_query(m: Contrib):
    key_heads, width = m.pick(1, 2), m.pick(WIDTH, 2 * WIDTH)
    heads = key_heads * m.pick(1, 3)
    inputs = gqa_inputs(m, m.pick(1, 3), m.pick(1, 1, 2, 5), heads, key_heads, width)
    (batch, tokens, _), rotates = inputs[0].shape, m.pick(0, 1, 1)
    positions = m.integers(0, POSITIONS - tokens, batch, tokens, dtype=np.int64)
    inputs += [*tables(m), m.maybe(positions)] if rotates else [None] * 3
    inputs.append(m.maybe(m.noise(m.pick(1, batch), m.pick(1, heads), tokens, int(inputs[6]))))
    inputs.append(m.pick(None, None, m.noise(heads)))
    inputs[6] = m.constant(inputs[6])
    window = m.pick({}, {"causal": 0}, *({"local_window_size": size} for size in (-1, 1, 2, 4)))
    # What padding sees through a window differs among ONNX Runtime's kernels. A cap picks one.
    has_padding = window.get("local_window_size", 0) > 0 and (inputs[5] < tokens - 1).any()
    m.case(
        GQA,
        *inputs,
        outputs=3,
        num_heads=heads,
        kv_num_heads=key_heads,
        do_rotary=rotates,
        rotary_interleaved=m.pick(0, 1),
        scale=m.pick(None, 0.0, 0.4),
        softcap=1.5 if has_padding else m.pick(None, 0.0, 1.5),
        smooth_softmax=m.pick(None, -1, 0, 1),
        **window,
    )


def borrowed_cache(m: Contrib):
    tokens, total = m.pick(1, 2, 4), m.pick(4, 6)
    none, past = m.noise(1, 0, WIDTH), [m.noise(1, 1, total, WIDTH) for _ in "kv"]
    lengths = [np.int32([total - 1]), m.constant(np.int32(total))]
    inputs = [m.noise(1, tokens, 2 * WIDTH), none, none, *past, *lengths, *tables(m)]
    m.case(GQA, *inputs, outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1)


def normalized_heads(m: Contrib):
    """The CPU provider has no norms in this operator, so it is given their results."""
    q, k, v = (m.noise(2, 3, count * WIDTH) for count in (4, 2, 2))
    scales, epsilon = [m.noise(WIDTH), m.noise(WIDTH)], m.pick(None, 0.5)
    rest = [v, None, None, np.int32([2, 1]), np.int32(3), *tables(m)]
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    normal = [
        plain("RMSNormalization", x.reshape(-1, WIDTH), s, epsilon=epsilon or 1e-6).reshape(x.shape)
        for x, s in zip((q, k), scales, strict=True)
    ]
    expect = fused(GQA, *normal, *rest, outputs=3, **options)
    m.case(
        GQA, q, k, *rest, *[None] * 5, *scales, expect=expect, qk_norm_epsilon=epsilon, **options
    )


def ragged_chunks(m: Contrib):
    """Several tokens after a past. ONNX Runtime takes those only one row at a time."""
    tokens, last = 3, m.integers(2, 6, 3)
    rows = [m.noise(3, tokens, 4 * WIDTH), m.noise(3, 1, 4, WIDTH), m.noise(3, 1, 4, WIDTH), last]
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    options["local_window_size"], rotation = m.pick(-1, 2), tables(m)

    def inputs(qkv, *rest):
        return [qkv, None, None, *rest, np.int32(7), *rotation]

    each = [fused(GQA, *inputs(*(x[[i]] for x in rows)), outputs=3, **options) for i in range(3)]
    m.case(
        GQA, *inputs(*rows), expect=list(map(np.concatenate, zip(*each, strict=True))), **options
    )


def sliding_cache(m: Contrib):
    """It holds the end of what the whole cache would, and gives the same result."""
    room, tokens, held = m.pick(3, 5), m.pick(1, 2, 7), m.pick(0, 2, 5, 9)
    qkv, past = m.noise(1, tokens, 4 * WIDTH), [m.noise(1, 1, held, WIDTH) for _ in "kv"]
    rest = [np.int32([held + tokens - 1]), np.int32(held + tokens), *tables(m)]
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "local_window_size": 3}

    def latest(x):
        return np.pad(x[:, :, -room:], [(0, 0), (0, 0), (0, max(room - x.shape[2], 0)), (0, 0)])

    y, *present = fused(GQA, qkv, None, None, *past, *rest, outputs=3, **options)
    inputs, expect = [qkv, None, None, *map(latest, past), *rest], [y, *map(latest, present)]
    m.case(GQA, *inputs, expect=expect, sliding_window_cache=1, **options)


# ---- MultiHeadAttention and Attention ----


def masks(m: Contrib, batch: int, heads: int, queries: int, keys: int, has_starts: bool):
    """A padding mask and a bias, either of which may be None. Every query sees the first key."""
    lengths = m.integers(1, keys, batch)
    marks = [m.integers(0, 1, batch, keys), m.integers(0, 1, batch, queries, keys)]
    for mark in marks:
        mark[..., 0] = 1
    more = m.integers(0, 0, 2 * batch + 2)
    longer = np.concatenate([lengths, more])
    padding = m.pick(None, lengths, longer[: 2 * batch] if has_starts else longer, *marks)
    return padding, m.maybe(m.noise(m.pick(1, batch), m.pick(1, heads), queries, keys))


def multi_head_options(m: Contrib, heads: int, may_be_causal: bool) -> dict:
    return {
        "num_heads": heads,
        "scale": m.pick(None, 0.0, 0.3),
        "mask_filter_value": m.pick(None, -2.0, float(np.finfo(np.float32).min)),
        "unidirectional": m.pick(0, int(may_be_causal)),
    }


def multi_head(m: Contrib):
    batch, heads, queries, held = m.pick(1, 2), m.pick(1, 3), m.pick(1, 4), m.pick(0, 0, 3)
    keys, value_width = m.pick(queries, queries if held else 5), m.pick(8, 8 if held else 4)
    qkv = [m.noise(batch, queries, heads * 8), m.noise(batch, keys, heads * 8)]
    qkv.append(m.noise(batch, keys, heads * value_width))
    is_ready = not held and value_width == 8 and m.pick(False, True)
    if is_ready:
        qkv[1:] = [m.noise(batch, heads, keys, 8) for _ in "kv"]
    past = [m.noise(batch, heads, held, 8) if held else None for _ in "kv"]
    bias = m.maybe(m.noise(heads * (16 + value_width)))
    inputs = [*qkv, bias, *masks(m, batch, heads, queries, held + keys, False), *past]
    options = multi_head_options(m, heads, queries in (1, keys) and not is_ready)
    m.case(MHA, *inputs, outputs=3 if value_width == 8 else 1, **options)


def packed_multi_head(m: Contrib):
    """The CPU provider takes the same operands only apart."""
    first, keys = m.pick((0, 3), (1, 3), (1, 5))
    qkv = [m.noise(2, length, 3, 8) for length in (3, keys, keys)]
    apart, bias = [x.reshape(2, -1, 24) for x in qkv], m.maybe(m.noise(72))
    packed = [*apart[:first], np.stack(qkv[first:], 3), *[None] * (2 - first)]
    m.case(MHA, *packed, bias, expect=fused(MHA, *apart, bias, num_heads=3), num_heads=3)


def projected(m: Contrib):
    batch, heads, tokens, held = m.pick(1, 2), m.pick(1, 3), m.pick(1, 4), m.pick(0, 0, 3)
    sizes = [heads * 8, heads * 8, heads * m.pick(8, 8 if held else 4)]
    padding, bias = masks(m, batch, heads, tokens, held + tokens, True)
    if padding is not None and padding.shape == (2 * batch,):
        padding[batch:] = m.random.integers(padding[:batch])
    is_even = sizes[0] == sizes[2]
    has_starts = padding is not None and padding.shape == (2 * batch,)
    m.case(
        "Attention",
        *(m.noise(batch, tokens, 6), m.noise(6, sum(sizes)) / 2, m.noise(sum(sizes)), padding),
        *(m.noise(2, batch, heads, held, 8) if held else None, None if held else bias),
        outputs=1 + is_even,
        qkv_hidden_sizes=m.maybe(sizes) if is_even else sizes,
        **multi_head_options(m, heads, not has_starts),
    )


def shared_buffer(m: Contrib):
    """The part that is in use is a past like any other, and the rest stays as it was."""
    held, tokens, stack = m.pick(0, 2), m.pick(1, 3), m.noise(2, 2, 2, 6, 8)
    length, used = m.constant(np.int32([held])), stack[:, :, :, :held]
    options = {"num_heads": 2, "unidirectional": 1}
    after = stack.copy()
    if m.pick(0, 1):
        inputs = [*(m.noise(2, tokens, 16) for _ in "qkv"), None, None, None]
        y, *present = fused(MHA, *inputs, *used, outputs=3, **options)
        after[:, :, :, : held + tokens] = present
        m.case(MHA, *inputs, *stack, length, expect=[y, *after], **options)
    else:
        inputs = [m.noise(2, tokens, 5), m.noise(5, 48) / 2, m.noise(48), None]
        y, after[:, :, :, : held + tokens] = fused("Attention", *inputs, used, outputs=2, **options)
        options["past_present_share_buffer"] = 1
        m.case("Attention", *inputs, stack, None, length, expect=[y, after], **options)


def position_bias(m: Contrib):
    """As the T5 paper has it."""
    length, both_ways, farthest = m.pick(1, 7, 70), m.pick(0, 1), m.pick(50, 128)
    table, offset = m.noise(3, 32), np.arange(length) - np.arange(length)[:, None]
    buckets = 32 >> both_ways
    distance, exact = abs(offset) if both_ways else np.maximum(-offset, 0), buckets // 2
    share = np.log2(np.maximum(distance, 1) / exact) / np.log2(farthest / exact)
    far = np.minimum(exact + (share * exact).astype(int), buckets - 1)
    bucket = np.where(distance < exact, distance, far) + both_ways * buckets * (offset > 0)
    inputs = [table.reshape(32, 3), *[m.constant(np.int64(length))] * 2]
    options = {"max_distance": farthest, "is_bidirectional": both_ways}
    m.case("RelativePositionBias", *inputs, expect=[table[None, :, bucket]], **options)


# ---- Rotary embeddings, and the layers of hybrid models ----


def rotary_input(m: Contrib, batch: int, tokens: int) -> tuple[np.ndarray, list, dict]:
    x = m.pick(m.noise(batch, tokens, 3 * WIDTH), m.noise(batch, 3, tokens, WIDTH))
    part = m.pick(0, 0, WIDTH // 2, WIDTH)
    options = {"rotary_embedding_dim": part, "num_heads": 3 if part else m.pick(None, 0, 3)}
    return x, tables(m, (part or WIDTH) // 2), options | {"interleaved": m.pick(0, 1)}


def rotary(m: Contrib):
    batch, tokens = m.pick(1, 2), m.pick(1, 4)
    x, rotation, options = rotary_input(m, batch, tokens)
    positions = m.integers(0, POSITIONS - tokens, *m.pick([1], [batch, tokens]), dtype=np.int64)
    m.case("RotaryEmbedding", x, positions, *rotation, **options)


def multimodal_rotary(m: Contrib):
    x, rotation, options = rotary_input(m, 2, 3)
    pairs = rotation[0].shape[1]
    sections = m.pick([pairs, 0, 0], [pairs - 2, 1, 1], [pairs - 3, 1, 2])
    options |= {"mrope_section": sections, "mrope_layout": m.pick(0, 1), "num_heads": 3}
    positions = m.integers(0, POSITIONS - 1, 3, 2, 3, dtype=np.int64)
    m.case("MRotaryEmbedding", x, positions, *rotation, **options)


def linear_attention(m: Contrib):
    tokens, (heads, key_heads, value_heads) = m.pick(1, 5), m.pick((4, 2, 2), (2, 2, 4), (2, 4, 4))
    qkv = [m.noise(2, tokens, 4 * count) / 2 for count in (heads, key_heads, value_heads)]
    gates = [-abs(m.noise(2, tokens, value_heads)), sigmoid(m.noise(2, tokens, value_heads))]
    options = {"q_num_heads": heads, "kv_num_heads": value_heads, "scale": m.pick(0.0, 1.0)}
    state = m.maybe(m.noise(2, value_heads, 4, 4))
    m.case("LinearAttention", *qkv, state, *gates, outputs=2, state_window=0, **options)


def linear_attention_gate(m: Contrib):
    rate = m.maybe(m.noise(2, 3, 4))
    inputs = [m.noise(2, 3, 4), m.noise(4), m.noise(4), rate]
    m.case("LinearAttentionGate", *inputs, outputs=1 if rate is None else 2)


def causal_conv(m: Contrib):
    inputs = [m.noise(2, 3, m.pick(1, 6)), m.noise(3, 1, 4), m.maybe(m.noise(3))]
    options = {"activation": m.pick("none", "silu"), "ndim": 1, "state_window": 0}
    m.case("CausalConvWithState", *inputs, m.maybe(m.noise(2, 3, 3)), outputs=2, **options)


NODES = {group_query: 150, multi_head: 80, projected: 60, rotary: 30, sliding_cache: 20}
NODES |= dict.fromkeys([multimodal_rotary, shared_buffer, position_bias, packed_multi_head], 12)
NODES |= dict.fromkeys([borrowed_cache, linear_attention, linear_attention_gate, causal_conv], 8)
NODES |= dict.fromkeys([normalized_heads, ragged_chunks], 4)


@pytest.mark.parametrize("case", NODES)
def test_random_options(device, case):
    assert_random_nodes_agree(device, case, NODES[case])


# ---- A decoder's layer, as onnxruntime-genai's builder writes it ----


def decoder(dtype=np.float32, layers: int = 1) -> Contrib:
    m = Contrib()
    x = varying(m, "batch", "tokens", 2 * WIDTH, dtype=dtype)
    mask = varying(m, "batch", "total", dtype=np.int64)
    last = m.node("Sub", m.node("ReduceSum", mask, [1], keepdims=0), [1])
    total = m.node("Gather", m.node("Shape", mask), np.int64(1))
    lengths = [m.node("Cast", length, to=6) for length in (last, total)]
    rotation = [m.constant(table.astype(dtype)) for table in tables(m)]
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    for _ in range(layers):
        past = [varying(m, "batch", 1, "room", WIDTH, dtype=dtype) for _ in "kv"]
        weights = (m.noise(2 * WIDTH, 4 * WIDTH) / 6).astype(dtype)
        inputs = [m.node("MatMul", x, weights), None, None, *past, *lengths, *rotation]
        x, *present = m.fused(GQA, *inputs, outputs=3, **options)
        m.output(*present)
    m.output(x)
    return m


def steps(m: Contrib, *sizes: tuple[int, int, int, int]) -> list[dict]:
    """Each is a batch, its new tokens, the total and the room. The last of many rows is short."""
    names = "batch", "tokens", "total", "room"
    feeds = feeds_at(m, **dict(zip(names, map(list, zip(*sizes, strict=True)), strict=True)))
    for feed, (batch, *_) in zip(feeds, sizes, strict=True):
        feed["input1"][:] = 1
        feed["input1"][-1, -1] = batch == 1
    return feeds


def test_a_decoder_at_many_shapes(gpu):
    m = decoder()
    growing = [(2, 1, held + 1, held) for held in (5, 6, 7, 11)]
    feeds = steps(m, (2, 5, 5, 0), (2, 7, 7, 0), *growing, (2, 1, 6, 12), (2, 1, 7, 12))
    plans = assert_right_in_a_row(gpu, m, feeds)
    assert not plans.pins
    assert len(plans.domains) == 5  # the first shape, and then four pairs of buckets


def test_a_float16_step_ignores_the_unused_cache(gpu):
    m = decoder(np.float16)
    [feed] = steps(m, (2, 1, 6, 9))
    expected = oracle(m, feed)
    for name in "input2", "input3":
        feed[name][0, :, 5:] = feed[name][1, :, 4:] = np.nan
    assert_l2(gpu.run(m, inputs=feed), expected, 2e-3)


@pytest.mark.parametrize("sizes", [(2, 1, 21, 20), (2, 1, 21, 32), (2, 9, 9, 0)])
def test_a_decoder_is_fused_and_never_waits(cpu, sizes):
    """A layer is its projection, its queries, its keys and values, and attention."""
    models = [decoder(np.float16, layers) for layers in (2, 3)]
    fewer, more = (cpu.inspect(m, inputs=steps(m, sizes)[0]) for m in models)
    assert sum(launch["tactic"].startswith("attention") for launch in more) == 3
    assert len(more) - len(fewer) == 4
    assert waits_in(cpu, models[1], steps(models[1], sizes)[0]) == 0


def test_a_total_that_is_computed_is_one_wait(cpu):
    m = decoder(layers=2)
    [total] = [node for node in m.nodes if node.op_type == "Gather"]
    total.CopyFrom(helper.make_node("ReduceSum", ["input1"], total.output, keepdims=0))
    [feed] = steps(m, (1, 1, 4, 3))
    assert_close(cpu.run(m, inputs=feed), oracle(m, feed))
    assert waits_in(cpu, m, feed) == 1


# ---- An encoder's attention, as the transformer optimiser writes it ----


def encoder() -> Contrib:
    m = Contrib()
    x, mask = varying(m, "batch", "tokens", 32), varying(m, "batch", "tokens", dtype=np.int32)
    lengths = m.node("ReduceSum", mask, [1], keepdims=0)
    m.output(m.fused("Attention", x, m.noise(32, 96) / 6, m.noise(96), lengths, num_heads=2))
    return m


def test_an_encoder_at_many_shapes(gpu):
    m = encoder()
    feeds = feeds_at(m, batch=[2, 3, 4], tokens=[5, 8, 6])
    for feed in feeds:
        feed["input1"][:, 0] = 1
    plans = assert_right_in_a_row(gpu, m, feeds)
    assert not plans.pins and not plans.guards


def test_an_encoders_mask_fuses_with_its_sum(cpu):
    m = encoder()
    launches = cpu.inspect(m, "--fp16", inputs=feeds_at(m, batch=[2], tokens=[9])[0])
    tactics = [launch["tactic"].split(".")[0] for launch in launches]
    assert tactics.count("attention") == 1
    [sums] = [launch["nodes"] for launch in launches if launch["tactic"] == "reduce"]
    assert sums == ["ReduceSum0", "Attention1"]


def test_a_row_that_is_all_padding_sees_every_key(cpu):
    m = Contrib()
    lowest = float(np.finfo(np.float32).min)
    qkv = [m.noise(2, 3, 8) for _ in "qkv"]
    m.case(MHA, *qkv, None, np.int32([0, 2]), num_heads=1, mask_filter_value=lowest)
    assert_close(cpu.run(m), oracle(m))


# ---- Refusals ----


def ones(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)


X, PAST, TABLE = ones(1, 1, 8), ones(1, 1, 3, 8), ones(3, 4)
STEP = [X, X, X, PAST, PAST, np.int32([3]), np.int32(4)]
ONE_HEAD = {"num_heads": 1}


def step(changes: dict | None = None, **options) -> tuple:
    inputs = dict(enumerate(STEP)) | (changes or {})
    inputs = [inputs.get(i) for i in range(max(inputs) + 1)]
    return GQA, inputs, ONE_HEAD | {"kv_num_heads": 1} | options


REFUSALS = {
    "with attribute novelty": step(novelty=1),
    'with input 17, "input7"': step({16: X}),
    'with output 4, "GroupQueryAttention0.3"': step(outputs=4),
    "with k_quant_type=PER_TENSOR": step(k_quant_type="PER_TENSOR"),
    '"input7" is the scale of a quantized KV cache': step({12: ones(1)}),
    '"input3" needs input 5 too': step({4: None}),
    '"input4" comes to 1x1x2x8, not 1x1x3x8': step({4: ones(1, 1, 2, 8)}),
    '"input5" comes to 2, not 1': step({5: np.int32([3, 3])}),
    '"input5" is float32, not int32 or int64': step({5: ones(1)}),
    "is 0, which is less than the 1 new tokens": step({6: np.int32(0)}),
    "does not hold num_heads+2*kv_num_heads=3 heads": step({1: None, 2: None}),
    '"do_rotary" needs cosines and sines': step(do_rotary=1),
    "cannot rotate 10 of 8": step({7: ones(9, 5), 8: ones(9, 5)}, do_rotary=1),
    '"local_window_size" is 0': step(local_window_size=0),
    "a sliding cache of 3 does not hold": step(sliding_window_cache=1, local_window_size=4),
    "a mask of 1x2x1x4 does not fit": step({10: ones(1, 2, 1, 4)}),
    'with input 10, "input3"': (MHA, [X, X, X, *[None] * 6, np.int32([0])], ONE_HEAD),
    "input 3 is missing": (MHA, [X, X], ONE_HEAD),
    '"input1" is also packed in "input0"': (MHA, [ones(1, 1, 1, 3, 8), X], ONE_HEAD),
    '"input3" comes to 8, not 24': (MHA, [X, X, X, ones(8)], ONE_HEAD),
    '"input3" comes to 3, not 1': (MHA, [X, X, X, None, np.int32([1, 1, 1])], ONE_HEAD),
    "has 2 queries for 1 new keys": (MHA, [ones(1, 2, 8), X, X], ONE_HEAD | {"unidirectional": 1}),
    "leaves no room for 1 more": (MHA, [X, X, X, *[None] * 3, PAST, PAST, np.int32(3)], ONE_HEAD),
    "with do_rotary=1": ("Attention", [X, ones(8, 24)], ONE_HEAD | {"do_rotary": 1}),
    '"input1" comes to 8x25, not 8x24': ("Attention", [X, ones(8, 25)], ONE_HEAD),
    "not a stack of keys and values": ("Attention", [X, ones(8, 24), None, None, PAST], ONE_HEAD),
    '"scale" is 2, and not 1': ("RotaryEmbedding", [X, np.int64(0), TABLE, TABLE], {"scale": 2.0}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(cpu, message):
    assert message in refusal_of(cpu, *REFUSALS[message])


@pytest.mark.parametrize(
    "node",
    [
        step({5: np.int32([-1])}),
        step({5: np.int32([4])}),
        step({5: np.int32([4]), 6: np.int32(5)}),
        step({7: TABLE, 8: TABLE}, do_rotary=1),
    ],
    ids=["negative", "past the total", "past the cache", "past the tables"],
)
def test_a_length_out_of_range(cpu, node):
    message = refusal_of(cpu, *node)
    assert '"GroupQueryAttention0"' in message and "out of range" in message
