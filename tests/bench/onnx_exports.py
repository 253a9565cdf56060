"""Small models of many kinds, exported to ONNX as users export them: by both of PyTorch's exporters, then quantised
or fused by ONNX Runtime's tools."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

# The models are traced at one size and compared at another, so a size that the trace fixed cannot pass for a rule.
TRACED = {"batch": 2, "sequence": 6, "past": 4, "height": 32, "width": 48, "samples": 800}
COMPARED = {"batch": 3, "sequence": 300, "past": 5, "height": 40, "width": 56, "samples": 1111}


@dataclass(frozen=True)
class Subject:
    module: nn.Module
    inputs: dict[str, list[int | str]]  # Those named *_ids are integers.
    outputs: tuple[str, ...] = ("output",)


class Call(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(*sizes) for sizes in [(3, 4), (4, 8), (8, 8)])
        self.up = nn.ModuleList(self.block(*sizes) for sizes in [(16, 8), (16, 4), (8, 4)])
        self.grow = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.head = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(4, 8, 3), nn.PixelShuffle(2))

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.up[0](torch.cat([self.grow(x), skips[2]], 1))
        x = self.up[1](torch.cat([nn.functional.interpolate(x, scale_factor=2.0), skips[1]], 1))
        x = nn.functional.interpolate(x, size=skips[0].shape[2:], mode="bilinear")
        return self.head(self.up[2](torch.cat([x, skips[0]], 1)))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(12, 5, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.gru(self.lstm(self.embedding(ids))[0])[0][:, -1]


class Steps(nn.Module):
    """Scripted, its loop and its branch become subgraphs, and its list a sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        state, states = x[:, 0], []
        for step in range(x.size(1)):
            state = torch.tanh(self.cell(state) + x[:, step])
            states.append(state)
        joined = torch.stack(states, 1)
        return joined[:, :7] if x.size(1) > 7 else joined


def encoder() -> Subject:
    """The exporter fixes the sequence length of PyTorch's own attention."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return Subject(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), {"x": ["batch", 6, 32]})


def from_transformers(kind: str, inputs: dict[str, list[int | str]], **sizes: Any) -> Subject:
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    return Subject(Call(model, lambda model, *values: model(**dict(zip(inputs, values, strict=True)))[0]), inputs)


def decoder_with_cache() -> Subject:
    import transformers

    def step(model: nn.Module, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**TEXT, num_key_value_heads=2))
    parts = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    past: dict[str, list[int | str]] = {f"past_key_values.{part}": ["batch", 2, "past", 8] for part in parts}
    return Subject(Call(model, step), TOKENS | past, ("logits", *(f"present.{part}" for part in parts)))


STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = STACK | {"vocab_size": 50}
TOKENS: dict[str, list[int | str]] = {"input_ids": ["batch", "sequence"]}
IMAGES: dict[str, list[int | str]] = {"pixel_values": ["batch", 3, 32, 32]}
WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 50, "pad_token_id": 0}
WHISPER |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}
WAV2VEC = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8}

SUBJECTS: dict[str, Callable[[], Subject]] = {
    "unet": lambda: Subject(UNet(), {"x": ["batch", 3, "height", "width"]}),
    "lstm": lambda: Subject(Recurrent(), TOKENS),
    "loop": lambda: Subject(torch.jit.script(Steps()), {"x": ["batch", "sequence", 8]}),
    "encoder": encoder,
    "vit": lambda: from_transformers("vit", IMAGES, **STACK, image_size=32, patch_size=8),
    "swin": lambda: from_transformers(
        "swin", IMAGES, image_size=32, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4
    ),
    "whisper": lambda: from_transformers(
        "whisper", {"input_features": ["batch", 8, 20], "decoder_input_ids": ["batch", "sequence"]}, **WHISPER
    ),
    "wav2vec2": lambda: from_transformers("wav2vec2", {"input_values": ["batch", "samples"]}, **STACK, **WAV2VEC),
    "deberta": lambda: from_transformers(
        "deberta-v2", TOKENS, **TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=8
    ),
    "qwen2": decoder_with_cache,
}


def feeds(model: onnx.ModelProto, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    return {
        value.name: np.ones(
            [sizes.get(dim.dim_param, dim.dim_value) for dim in value.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
        )
        for value in model.graph.input
    }


def export(name: str, path: Path, dynamo: bool) -> None:
    torch.manual_seed(0)
    subject = SUBJECTS[name]()
    samples = tuple(
        torch.ones([TRACED.get(str(size), size) for size in shape], dtype=torch.long if "_ids" in key else torch.float)
        for key, shape in subject.inputs.items()
    )
    axes = {key: {i: size for i, size in enumerate(shape) if size in TRACED} for key, shape in subject.inputs.items()}
    shapes = tuple(axes.values())
    options: dict[str, Any] = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (shapes,) if isinstance(subject.module, Call) else shapes, "verbose": False}
    names = {"input_names": list(axes), "output_names": list(subject.outputs)}
    torch.onnx.export(subject.module.eval(), samples, path, dynamo=dynamo, external_data=False, **names, **options)


def quantize_statically(source: Path, path: Path, form: str) -> None:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        batches = iter([feeds(onnx.load(source), TRACED)])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.batches, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(source, path, Samples(), quantization.QuantFormat[form], activation_type=unsigned)


def quantize_dynamically(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)


def quantize_to_4_bits(source: Path, path: Path, form: str) -> None:
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        onnx.load(source), block_size=16, quant_format=QuantFormat[form]
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def fuse(source: Path, path: Path, level: str) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(path)
    options.log_severity_level = 3
    onnxruntime.InferenceSession(source, options)


REWRITES: dict[str, Callable[[Path, Path], None]] = {
    "qdq": lambda source, path: quantize_statically(source, path, "QDQ"),
    "qlinear": lambda source, path: quantize_statically(source, path, "QOperator"),
    "dynamic8": quantize_dynamically,
    "nbits": lambda source, path: quantize_to_4_bits(source, path, "QOperator"),
    "qdq4": lambda source, path: quantize_to_4_bits(source, path, "QDQ"),
    "fused": lambda source, path: fuse(source, path, "EXTENDED"),
}


def exported(recipe: str, folder: Path) -> Path:
    """The file for a recipe such as "vit-dynamo" or "unet-script-qdq-fused". It is made unless it is in the folder."""
    path = folder / f"{recipe}.onnx"
    source, _, last = recipe.rpartition("-")
    if not path.exists() and last in REWRITES:
        REWRITES[last](exported(source, folder), path)
    elif not path.exists():
        export(source, path, dynamo=last == "dynamo")
    return path
