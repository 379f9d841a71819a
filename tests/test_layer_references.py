"""The references of attention, RoPE, the block formats and convolution, against independent sources."""

import functools
import importlib
import importlib.util

import numpy as np
import pytest

import opgauge
from support import operations, require


def need(library):
    require(importlib.util.find_spec(library), f"the package {library}")
    return importlib.import_module(library)


def reference(name, *inputs, **attributes):
    """The outputs before they are rounded, so floats are float64."""
    op = operations()[name]
    values = [each.value for each in opgauge.evaluate_reference(op, inputs, op.complete(attributes, inputs))]
    return values[0] if len(values) == 1 else values


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


@functools.cache
def node_tests(kind):
    """ONNX's tests of an operator, by name: the model, its attributes, its inputs by role, and its first output."""
    onnx = need("onnx")
    # Importing an operator's module makes its tests. `collect_testcases` would import every operator's.
    importlib.import_module(f"onnx.backend.test.case.node.{kind.lower()}")
    roles = [each.name for each in onnx.defs.get_schema(kind).inputs]
    tests = {}
    for test in onnx.backend.test.case.node._NodeTestCases:
        if [node.op_type for node in test.model.graph.node] == [kind]:
            [node] = test.model.graph.node
            [(inputs, outputs)] = test.data_sets
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            given = [role for role, name in zip(roles, node.input, strict=False) if name]
            tests[test.name] = test.model, attributes, dict(zip(given, inputs, strict=True)), outputs[0]
    return tests


def assert_agree(name, ours, theirs):
    """ONNX computes its outputs in their own type, from values of about 1."""
    tolerance = {"float32": 1e-6, "float16": 2e-3, "bfloat16": 1.6e-2}[theirs.dtype.name]
    np.testing.assert_allclose(ours, theirs.astype(np.float64), tolerance, tolerance, equal_nan=False, err_msg=name)


def with_heads(x, heads):
    """ONNX's [batch, tokens, heads × size] as its [batch, heads, tokens, size]."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def additive(mask, q, n):
    """A boolean mask keeps the keys where it is true, and a short one hides the keys past its end."""
    if mask.dtype == bool:
        mask = np.where(mask, 0, -np.inf).astype(q.dtype)
    whole = np.full((*q.shape[:3], n), -np.inf, q.dtype)
    whole[..., : mask.shape[-1]] = mask
    return whole


def onnx_attention(inputs, attributes):
    """One sequence at a time, since each may have a length of its own."""
    q = with_heads(inputs["Q"], attributes.get("q_num_heads"))
    k, v = (with_heads(inputs[name], attributes.get("kv_num_heads")) for name in "KV")
    ours = {name: attributes[name] for name in ("scale", "softcap") if name in attributes}
    lengths = inputs.get("nonpad_kv_seqlen")
    if "past_key" in inputs:
        k = np.concatenate([inputs["past_key"], k], axis=2)
        v = np.concatenate([inputs["past_value"], v], axis=2)
        if attributes.get("is_causal"):  # The queries follow the past keys, so any keys after theirs are hidden.
            lengths = [inputs["past_key"].shape[2] + q.shape[2]] * len(q)
    if attributes.get("is_causal"):
        ours["causal"] = "top_left" if lengths is None else "bottom_right"
        ours["window"] = attributes.get("left_window_size", -1) + 1
    mask = additive(inputs["attn_mask"], q, k.shape[2]) if "attn_mask" in inputs else None
    sequences = []
    for i, n in enumerate([k.shape[2]] * len(q) if lengths is None else lengths):
        if n > k.shape[2]:
            return None  # The causal rule starts from neither corner.
        own_mask = None if mask is None else mask[[i], ..., :n]
        sequences.append(reference("attention", q[[i]], k[[i], :, :n], v[[i], :, :n], own_mask, **ours))
    return np.concatenate(sequences)


def test_attention_agrees_with_onnxs_node_tests():
    compared = 0
    for name, (_, attributes, inputs, y) in node_tests("Attention").items():
        has_window = max(attributes.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
        if has_window and not attributes.get("is_causal"):
            continue  # Our window needs the causal rule.
        if (ours := onnx_attention(inputs, attributes)) is not None:
            assert_agree(name, ours, with_heads(y, attributes.get("q_num_heads")))
            compared += 1
    assert compared >= 91


def test_rope_agrees_with_onnxs_node_tests_on_real_tables():
    """Their tables are random numbers, and not sines. So ONNX's own evaluator runs each model again, with real ones."""
    tests = node_tests("RotaryEmbedding")
    evaluator = importlib.import_module("onnx.reference").ReferenceEvaluator
    rng = np.random.default_rng(0)
    for name, (model, attributes, inputs, y) in tests.items():
        names = [each.name for each in model.graph.input]
        assert_agree(name, evaluator(model).run(None, dict(zip(names, inputs.values(), strict=True)))[0], y)

        *rows, pairs = inputs["cos_cache"].shape
        # Without `position_ids`, a table has a row for each token.
        of_rows = np.arange(rows[0]) if "position_ids" in inputs else rng.integers(0, 5000, rows)
        angles = of_rows[..., None] / 500.0 ** (np.arange(pairs) / pairs)
        real = inputs | {"cos_cache": np.float32(np.cos(angles)), "sin_cache": np.float32(np.sin(angles))}
        [y] = evaluator(model).run(None, dict(zip(names, real.values(), strict=True)))

        x, y = (np.concatenate(with_heads(a, attributes.get("num_heads")).swapaxes(1, 2)) for a in (inputs["X"], y))
        positions = inputs.get("position_ids", of_rows).reshape(-1).astype(np.int32)
        rotary = attributes.get("rotary_embedding_dim", x.shape[-1])
        ours = reference("rope", x, positions, base=500, rotary=rotary, interleaved="interleaved" in attributes)
        assert_agree(name, ours, y)
    assert len(tests) >= 8


def test_conv2d_agrees_with_onnxs_node_tests():
    tests = node_tests("Conv")
    for name, (_, attributes, inputs, y) in tests.items():
        stride = attributes.get("strides", [1, 1])
        padding = attributes.get("pads")
        if "auto_pad" in attributes:
            assert attributes["auto_pad"] == b"SAME_LOWER"
            total = (np.array(y.shape[2:]) - 1) * stride + inputs["W"].shape[2:] - inputs["X"].shape[2:]
            padding = np.concatenate([total - total // 2, total // 2]).tolist()
        assert_agree(name, reference("conv2d", inputs["X"], inputs["W"], None, stride=stride, padding=padding), y)
    assert len(tests) >= 6


def test_conv2d_agrees_with_onnxs_evaluator_where_the_node_tests_end():
    """They have one channel, and no bias, dilation, groups or uneven padding."""
    onnx = need("onnx")
    rng = np.random.default_rng(0)
    inputs = {"x": normal(rng, 2, 6, 9, 11), "w": normal(rng, 4, 3, 2, 3) / 4, "bias": normal(rng, 4)}
    node = onnx.helper.make_node("Conv", [*inputs], ["y"], strides=[2, 1], pads=[1, 0, 2, 3], dilations=[3, 2], group=2)
    [y] = importlib.import_module("onnx.reference").ReferenceEvaluator(node).run(None, inputs)
    ours = reference("conv2d", *inputs.values(), stride=(2, 1), padding=(1, 0, 2, 3), dilation=(3, 2), groups=2)
    assert_agree("conv2d", ours, y)


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_k", "q6_k", "mxfp4", "nvfp4"])
def test_blocks_decode_and_multiply_as_gguf_decodes_them(format):
    gguf = need("gguf")
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (400, 2 * opgauge.BLOCK_FORMATS[format].record.itemsize), np.uint8)
    records = blocks.view(opgauge.BLOCK_FORMATS[format].record)
    if name := {"mxfp4": "scale", "nvfp4": "unsigned_scales"}.get(format):
        records[name].view(np.uint8)[...] %= 255  # The byte 255 is NaN in both types of scale, but a number to gguf.
    with np.errstate(all="ignore"):
        w = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
    is_finite = np.isfinite(w).all(axis=1)
    assert is_finite.sum() > 300
    blocks, w = blocks[is_finite], w[is_finite]
    np.testing.assert_array_equal(np.float32(reference("dequantize_blocks", blocks, format=format)), w)

    x = normal(rng, 3, w.shape[1]).astype(np.float64)
    errors = reference("quantized_matmul", np.float32(x), blocks, format=format) - x @ w.T
    assert (np.abs(errors) <= 2.0**-24 * (np.abs(x) @ np.abs(w).T)).all()  # gguf rounds each weight to float32.


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "mxfp4"])
def test_the_plain_encoders_distort_as_ggufs_do(format):
    gguf = need("gguf")
    kind = gguf.GGMLQuantizationType[format.upper()]
    x = normal(np.random.default_rng(0), 64, 1024)
    ours = gguf.dequantize(np.uint8(reference("quantize_blocks", x, format=format)), kind)
    theirs = gguf.dequantize(gguf.quantize(x, kind), kind)
    assert (ours == theirs).mean() > 0.99  # Ours chooses its codes after it has rounded the scale.
    assert np.linalg.norm(ours - x) == pytest.approx(np.linalg.norm(theirs - x), rel=0.002)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("largest", [2, 127])
def test_conv2d_qs8_is_literts_reference_kernel(largest, groups):
    """Small codes take short shifts and left ones, where halves are common."""
    need("ai_edge_litert")
    from ai_edge_litert.interpreter import OpResolverType

    from opgauge_peers.litert_model import convolution

    rng = np.random.default_rng(0)
    x = rng.integers(-largest, largest + 1, (2, 19, 23, 4), np.int8)
    w = rng.integers(-largest, largest + 1, (32, 2, 3, 4 // groups), np.int8)
    bias = rng.integers(-(largest**2), largest**2, 32, np.int32)
    scales = np.float32(2 ** rng.uniform(0, 6, 32) / largest**2)
    fractions, shift = np.frexp(scales.astype(np.float64))
    geometry = {"stride": (2, 1), "padding": (1, 0, 2, 3), "dilation": (3, 2), "groups": groups}
    operands = x, w, bias, np.int32(fractions * 2**31), shift
    settings = geometry | {"input_zero_point": 1, "output_zero_point": -7}
    ours = {each: reference("conv2d_qs8", *operands, rounding=each, **settings) for each in ("single", "double")}

    model = convolution(x, w, bias, np.int8(ours["double"]), settings, scales.tolist())
    interpreter = model.interpreter(experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    theirs = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_array_equal(ours["double"], theirs)
    assert np.abs(ours["single"] - theirs).max() == 1  # so these inputs tell the two roundings apart


def wide(*arrays):
    torch = need("torch")
    return [torch.from_numpy(array.astype(np.float64)) for array in arrays]


def test_paged_attention_is_pytorchs_attention_over_the_keys_that_were_stored():
    functional = need("torch").nn.functional
    rng = np.random.default_rng(0)
    lengths = np.array([9, 1, 12], np.int32)
    pages = np.array([[7, 0, 3], [5, -1, -1], [2, 8, 1]], np.int32)
    q = normal(rng, 3, 6, 8)
    caches = np.full((2, 9, 4, 2, 8), np.nan, np.float32)
    expected = []
    for query, own_pages, length in zip(q, pages, lengths, strict=True):
        stored = normal(rng, 2, 2, length, 8)  # the keys and the values, by head
        for j in range(length):
            caches[:, own_pages[j // 4], j % 4] = stored[:, :, j]
        y = functional.scaled_dot_product_attention(*wide(query[:, None], *stored), scale=0.25, enable_gqa=True)
        expected.append(y[:, 0].numpy())
    np.testing.assert_allclose(reference("paged_attention", q, *caches, pages, lengths, scale=0.25), expected, 1e-10)


def test_swiglu_and_add_rms_norm_are_pytorchs():
    functional = need("torch").nn.functional
    rng = np.random.default_rng(0)
    arrays = 4 * normal(rng, 5, 37), normal(rng, 5, 37), normal(rng, 37)
    x, other, scale = wide(*arrays)
    np.testing.assert_allclose(reference("swiglu", *arrays[:2]), (functional.silu(x) * other).numpy(), 1e-12)
    y, total = reference("add_rms_norm", *arrays, epsilon=0.5)
    np.testing.assert_allclose(y, functional.rms_norm(x + other, [37], scale, 0.5).numpy(), 1e-12)
    np.testing.assert_array_equal(total, (x + other).numpy())


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize(
    ("scaling", "of_a", "of_b"), [("tensor", (1, 1), (1, 1)), ("row", (5, 1), (1, 131)), ("block", (5, 3), (3, 2))]
)
def test_scaled_matmul_is_pytorchs(dtype, scaling, of_a, of_b):
    """On a CPU, `_scaled_mm` has no scales for blocks, so there it multiplies one block at a time."""
    torch = need("torch")
    rng = np.random.default_rng(0)
    operands = [normal(rng, *shape).astype(opgauge.DTYPES[dtype]) for shape in ((5, 300), (300, 131))]
    scales = [np.float32(rng.uniform(0.5, 2, shape)) for shape in (of_a, of_b)]
    a, b = (torch.from_numpy(x.view(np.uint8)).view(getattr(torch, dtype)) for x in operands)
    scale_a, scale_b = map(torch.from_numpy, scales)
    product = functools.partial(torch._scaled_mm, out_dtype=torch.float32)
    if scaling == "block":
        expected = 0
        for left, rows, left_scales, row_scales in zip(a.split(128, 1), b.split(128), scale_a.T, scale_b, strict=True):
            blocks = zip(rows.split(128, 1), row_scales, strict=True)
            by_row = left_scales[:, None].contiguous()
            expected += torch.hstack([product(left, x, by_row, scale.repeat(1, x.shape[1])) for x, scale in blocks])
    else:
        expected = product(a, b, scale_a, scale_b)
    np.testing.assert_allclose(reference("scaled_matmul", *operands, *scales, scaling=scaling), expected, 0, 1e-4)
