"""One file a family of operations: the kernels, and the function that plans a call of each."""

from collections.abc import Callable

from opgauge_iree.kernels import (
    activations,
    attention,
    blocks,
    convolution,
    distances,
    encoders,
    integer_convolution,
    lookup,
    matmul,
    norms,
    packed_matmul,
    quantize,
    rope,
    softmax,
    sums,
)

# Each takes a plan, the slots of the inputs and outputs, and the attributes.
PLANNERS: dict[str, Callable[..., None]] = {
    planner.__name__: planner
    for planner in (
        quantize.pack_uint32,
        quantize.dequantize,
        blocks.dequantize_blocks,
        encoders.quantize_blocks,
        distances.pairwise_distance,
        distances.knn,
        norms.l2_normalize,
        norms.layer_norm,
        norms.rms_norm,
        norms.add_rms_norm,
        rope.rope,
        matmul.matmul,
        packed_matmul.quantized_matmul,
        packed_matmul.scaled_matmul,
        attention.attention,
        attention.paged_attention,
        convolution.conv2d,
        integer_convolution.conv2d_qs8,
        softmax.softmax,
        softmax.log_softmax,
        activations.exp,
        activations.tanh,
        activations.sigmoid,
        activations.silu,
        activations.gelu,
        activations.swiglu,
        lookup.sigmoid_qu8,
        lookup.leaky_relu_qu8,
        sums.two_sum,
        sums.compensated_sum,
    )
}
