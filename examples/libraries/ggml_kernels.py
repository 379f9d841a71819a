"""ggml's two GELUs and its RMS norm: pip install ggml-python"""

import ggml
from ggml.utils import from_numpy

import opgauge


def _compute(build, inputs, out):
    """Run a graph on opgauge's own arrays, so that its guards see every access. Each node writes to `out`."""
    context = ggml.ggml_init(ggml.ggml_init_params(mem_size=1 << 20, no_alloc=True))
    tensors = [from_numpy(array, context) for array in inputs]
    for tensor, array in zip(tensors, inputs, strict=True):
        tensor.contents.data = array.ctypes.data
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, build(context, *tensors))
    for node in range(ggml.ggml_graph_n_nodes(graph)):
        ggml.ggml_graph_node(graph, node).contents.data = out.ctypes.data
    assert ggml.ggml_graph_compute_with_ctx(context, graph, 1) == 0
    ggml.ggml_free(context)


@opgauge.implements("gelu", where="approximate == 'none' and T != 'bfloat16'", layouts="contiguous")
def gelu_by_erf(x, *, approximate, out):
    _compute(ggml.ggml_gelu_erf, [x.reshape(-1)], out)


@opgauge.implements("gelu", where="approximate == 'tanh' and T != 'bfloat16'", layouts="contiguous", precision="fast")
def gelu_by_table(x, *, approximate, out):
    _compute(ggml.ggml_gelu, [x.reshape(-1)], out)


@opgauge.implements("rms_norm", where="T == 'float32'", layouts="contiguous")
def rms_norm(x, scale, *, epsilon, out):
    def build(context, rows, weights):
        return ggml.ggml_mul(context, ggml.ggml_rms_norm(context, rows, epsilon), weights)

    _compute(build, [x.reshape(-1, scale.size), scale], out)
