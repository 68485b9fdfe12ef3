"""The peer's int8 convolutions on the CPU: PyTorch's quantised engines, and ONNX Runtime.

Each route is a channels-last layer from bytes to bytes, with packed weights, a scale for each filter, a bias and ReLU.
Activations are unsigned, which is the form that all of them are fastest with on x86.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

Route = Callable[[], object]

X_SCALE, W_SCALE, Y_SCALE = 0.02, 0.01, 0.2


class Layer(NamedTuple):
    x: Tensor
    w: Tensor
    stride: list[int]
    pad: list[int]
    dilation: list[int]
    groups: int


def on_engine(engine: str, layer: Layer) -> Route:
    torch.backends.quantized.engine = engine
    filters = len(layer.w)
    with warnings.catch_warnings(action="ignore"):  # Quantised tensors are deprecated.
        x = torch.quantize_per_tensor(layer.x * X_SCALE, X_SCALE, 0, torch.quint8)
        scales, zeros = torch.full([filters], W_SCALE), torch.zeros(filters, dtype=torch.long)
        w = torch.quantize_per_channel(layer.w * W_SCALE, scales, zeros, 0, torch.qint8)
    packed = torch.ops.quantized.conv2d_prepack(w, torch.randn(filters), *layer[2:])
    return partial(torch.ops.quantized.conv2d_relu.new, x, packed, Y_SCALE, 0)


def on_onnx_runtime(layer: Layer) -> Route:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    filters = len(layer.w)
    # With a zero point of 0, saturation is the ReLU.
    constants = {
        "x_scale": torch.tensor(X_SCALE),
        "x_zero": torch.tensor(0, dtype=torch.uint8),
        "w": layer.w.contiguous(),
        "w_scale": torch.full([filters], W_SCALE),
        "w_zero": torch.zeros(filters, dtype=torch.int8),
        "y_scale": torch.tensor(Y_SCALE),
        "y_zero": torch.tensor(0, dtype=torch.uint8),
        "bias": torch.randint(-999, 999, [filters], dtype=torch.int32),
    }
    geometry = {"strides": layer.stride, "pads": layer.pad * 2, "dilations": layer.dilation, "group": layer.groups}
    # The optimiser makes the layer channels-last, and then removes both transposes.
    nodes = [
        helper.make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("QLinearConv", ["planes", *constants], ["results"], **geometry),
        helper.make_node("Transpose", ["results"], ["y"], perm=[0, 2, 3, 1]),
    ]
    x = layer.x.permute(0, 2, 3, 1).contiguous().numpy()
    graph = helper.make_graph(
        nodes,
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.UINT8, None)],
        [numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(session.run(None, {"x": x})[0]))
    return partial(session.run_with_iobinding, binding)


def routes(layer: Layer) -> Iterator[Route]:
    """Each must be timed and dropped before the next is made: the engine is global, and a session's threads spin."""
    for engine in torch.backends.quantized.supported_engines:
        if engine in ("fbgemm", "onednn") or not torch.backends.mkldnn.is_available():
            yield on_engine(engine, layer)
    yield on_onnx_runtime(layer)
