"""Builds an 8-bit ONNX graph of a Llama-shaped model from its safetensors file.

ONNX Runtime hands the attention cache back to the caller, which is what lets the embedded model
reuse prompt prefixes and force tokens. Building the graph here needs no PyTorch and no compiler.
"""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that the weights are stored in)
import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from safetensors import safe_open
from scipy.linalg import hadamard

# A few activations are far larger than the rest and would swamp an 8-bit scale. Turning both
# activations and weights by one orthogonal matrix spreads them out and leaves the product as is.
ROTATION = (hadamard(64) / 8).astype(np.float32)
WEIGHT_PEAK = 64  # the most that AVX2's paired byte products can hold without overflowing
CONTRIB = "com.microsoft"


class _Graph:
    def __init__(self, weights: Any, config: dict[str, Any]) -> None:
        self.weights, self.config = weights, config
        self.nodes: list[Any] = []
        self.constants: list[TensorProto] = []
        self.rotation = self.constant(ROTATION)
        self.step = self.constant(np.array(1 / 127, np.float32))
        self.zero = self.constant(np.array(128, np.uint8))

    def weight(self, name: str) -> np.ndarray:
        return self.weights.get_tensor(f"model.{name}.weight").astype(np.float32)

    def constant(self, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, operator: str, inputs: list[str], *extra_outputs: str, **attributes: Any) -> str:
        output = f"n{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, inputs, [output, *extra_outputs], **attributes)
        )
        return output

    def quantize(self, value: str, width: int) -> tuple[str, str]:
        """Return each token's rotated activations as bytes, and the peak that scales them."""
        blocks = self.add("Reshape", [value, self.constant(np.array([-1, len(ROTATION)]))])
        rotated = self.add("MatMul", [blocks, self.rotation])
        rotated = self.add("Reshape", [rotated, self.constant(np.array([1, -1, width]))])
        peak = self.add("ReduceMax", [self.add("Abs", [rotated])], axes=[-1])
        scaled = self.add("Div", [rotated, peak])
        return self.add("QuantizeLinear", [scaled, self.step, self.zero]), peak

    def linear(self, value: tuple[str, str], matrix: np.ndarray) -> str:
        activations, peak = value
        rotated = (matrix.reshape(-1, len(ROTATION)) @ ROTATION).reshape(matrix.shape)
        scales = np.abs(rotated).max(axis=1) / WEIGHT_PEAK
        quantized = self.constant(np.rint(rotated / scales[:, None]).astype(np.int8).T)
        inputs = [activations, quantized, self.step, self.constant(scales), self.zero]
        return self.add("Mul", [self.add("MatMulIntegerToFloat", inputs, domain=CONTRIB), peak])

    def normalize(self, hidden: str) -> tuple[str, str]:
        """RMS normalization. Its learned weights are folded into the matrices that follow."""
        width = self.config["hidden_size"]
        inputs = [hidden, self.constant(np.ones(width, np.float32))]
        normed = self.add(
            "SimplifiedLayerNormalization", inputs, axis=-1, epsilon=self.config["rms_norm_eps"]
        )
        return self.quantize(normed, width)

    def layer(self, hidden: str, index: int, rotary: list[str]) -> str:
        name = f"layers.{index}"
        projections = np.concatenate([self.weight(f"{name}.self_attn.{p}_proj") for p in "qkv"])
        packed = self.linear(
            self.normalize(hidden), projections * self.weight(f"{name}.input_layernorm")
        )
        attended = self.add(
            "GroupQueryAttention",
            [packed, "", "", f"past{2 * index}", f"past{2 * index + 1}", "last", "total", *rotary],
            f"present{2 * index}",
            f"present{2 * index + 1}",
            domain=CONTRIB,
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=self.config["num_key_value_heads"],
            do_rotary=1,
        )
        hidden = self.add_projected(hidden, attended, f"{name}.self_attn.o_proj")
        normed, scale = self.normalize(hidden), self.weight(f"{name}.post_attention_layernorm")
        gate = self.linear(normed, self.weight(f"{name}.mlp.gate_proj") * scale)
        gate = self.add("QuickGelu", [gate], domain=CONTRIB, alpha=1.0)  # SiLU
        up = self.linear(normed, self.weight(f"{name}.mlp.up_proj") * scale)
        return self.add_projected(hidden, self.add("Mul", [gate, up]), f"{name}.mlp.down_proj")

    def add_projected(self, hidden: str, value: str, name: str) -> str:
        matrix = self.weight(name)
        return self.add("Add", [hidden, self.linear(self.quantize(value, matrix.shape[1]), matrix)])


def build_graph(weights_file: Path, config: dict[str, Any]) -> ModelProto:
    """A model from `ids`, `last`, `total` and `past*` to next-token logits and `present*`."""
    head_size = config["hidden_size"] // config["num_attention_heads"]
    frequencies = config["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    angles = np.outer(np.arange(config["max_position_embeddings"]), frequencies)
    with safe_open(weights_file, framework="numpy") as weights:
        graph = _Graph(weights, config)
        rotary = [graph.constant(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]
        table = graph.constant(graph.weight("embed_tokens").astype(np.float16))
        hidden = graph.add("Cast", [graph.add("Gather", [table, "ids"])], to=TensorProto.FLOAT)
        for index in range(config["num_hidden_layers"]):
            hidden = graph.layer(hidden, index, rotary)
        final = graph.add("Gather", [hidden, graph.constant(np.array([-1]))], axis=1)
        logits = graph.linear(
            graph.normalize(final), graph.weight("embed_tokens") * graph.weight("norm")
        )

    describe = helper.make_tensor_value_info
    caches = range(2 * config["num_hidden_layers"])
    shape = [1, config["num_key_value_heads"], None, head_size]
    inputs = [
        describe("ids", TensorProto.INT64, [1, None]),
        describe("last", TensorProto.INT32, [1]),
        describe("total", TensorProto.INT32, []),
        *(describe(f"past{index}", TensorProto.FLOAT, shape) for index in caches),
    ]
    outputs = [
        describe(logits, TensorProto.FLOAT, [1, 1, config["vocab_size"]]),
        *(describe(f"present{index}", TensorProto.FLOAT, shape) for index in caches),
    ]
    return helper.make_model(
        helper.make_graph(graph.nodes, "llama", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)],
        ir_version=9,
    )
