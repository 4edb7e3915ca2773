"""Linear layers with weights in each quantized form. Each function returns a layer and its dequantized weight."""

from functools import partial

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

BLOCK_SIZE = 32


def create_fp8_layer(operations, weight):
    layer = operations.Linear(*weight.shape[::-1], bias=False)
    layer.weight = torch.nn.Parameter(weight.to(torch.float8_e4m3fn), requires_grad=False)
    return layer, layer.weight.float()


def create_mixed_precision_layer(quant_format, weight):
    layer = comfy.ops.mixed_precision_ops(compute_dtype=weight.dtype).Linear(*weight.shape[::-1], bias=False)
    layer.quant_format, layer.layout_type = quant_format, QUANT_ALGOS[quant_format]["comfy_tensor_layout"]
    layer.weight = torch.nn.Parameter(QuantizedTensor.from_float(weight, layer.layout_type), requires_grad=False)
    return layer, layer.weight.dequantize()


class PackedTensor(torch.Tensor):
    """As in ComfyUI-GGUF, a weight is a subclass whose `clone` and `detach` return the tensor itself."""

    def clone(self):
        return self

    def detach(self):
        return self


class PackedLinear(comfy.ops.manual_cast.Linear):
    """Imitates ComfyUI-GGUF's layer, which dequantizes in every call without ComfyUI's `cast_bias_weight`."""

    def dequantize_weight(self):
        return torch.Tensor(self.weight.view(-1, BLOCK_SIZE) * self.block_scales).view(self.out_features, -1)

    def forward_comfy_cast_weights(self, x):
        return F.linear(x, self.dequantize_weight(), self.bias)


def create_gguf_layer(weight):
    layer, blocks = PackedLinear(*weight.shape[::-1], bias=False), weight.view(-1, BLOCK_SIZE)
    layer.block_scales = blocks.abs().amax(1, keepdim=True) / 127
    codes = (blocks / layer.block_scales).round().to(torch.int8).view(weight.shape)
    layer.weight = torch.nn.Parameter(codes.as_subclass(PackedTensor), requires_grad=False)
    return layer, layer.dequantize_weight()


_FORMATS_BY_LAYOUT = {algorithm["comfy_tensor_layout"]: name for name, algorithm in reversed(QUANT_ALGOS.items())}
QUANTIZATIONS = {
    "fp8": partial(create_fp8_layer, comfy.ops.manual_cast),
    "fp8 product": partial(create_fp8_layer, comfy.ops.fp8_ops),
    "GGUF": create_gguf_layer,
    **{name: partial(create_mixed_precision_layer, name) for name in _FORMATS_BY_LAYOUT.values()},
}
