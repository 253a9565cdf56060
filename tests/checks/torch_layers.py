"""The builder's layers written anew in PyTorch, with FP8 emulated on PyTorch's float8 types."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass(frozen=True)
class Recipe:
    format: str = "hybrid"
    margin: int = 0
    interval: int = 1
    history: int = 3
    amax: str = "max"


class DelayedScale:
    def __init__(self, recipe, dtype):
        self.recipe, self.dtype, self.largest = recipe, dtype, torch.finfo(dtype).max
        self.scale, self.amaxes = torch.tensor(1.0), []

    def quantize(self, x):
        result = (x / self.scale).clamp(-self.largest, self.largest).to(self.dtype).float() * self.scale
        self.amaxes.append(x.abs().max())
        if len(self.amaxes) % self.recipe.interval == 0 and self.amaxes[-1] > 0:
            remembered = self.amaxes[-self.recipe.history :] if self.recipe.amax == "max" else self.amaxes[-1:]
            self.scale = max(remembered) / self.largest * 2**self.recipe.margin
        return result


class Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, scales):
        context.scales = scales
        context.operands = scales["input"].quantize(x), scales["weight"].quantize(weight)
        return context.operands[0] @ context.operands[1]

    @staticmethod
    def backward(context, gradient):
        x, weight = context.operands
        gradient = context.scales["gradient"].quantize(gradient)
        return gradient @ weight.T, x.flatten(0, -2).T @ gradient.flatten(0, -2), None


class DecoderLayer:
    """Takes its weights by name. `masks` has the factors of dropout and drop-path for each of the three branches."""

    def __init__(self, weights, heads, recipe=None):
        self.weights, self.heads, self.recipe, self.scales = weights, heads, recipe, {}

    def dense(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if self.recipe is None:
            return x @ weight + bias
        backward = torch.float8_e5m2 if self.recipe.format == "hybrid" else torch.float8_e4m3fn
        types = {"input": torch.float8_e4m3fn, "weight": torch.float8_e4m3fn, "gradient": backward}
        scales = self.scales.setdefault(name, {key: DelayedScale(self.recipe, dtype) for key, dtype in types.items()})
        return Fp8Product.apply(x, weight, scales) + bias

    def norm(self, name, x):
        return functional.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def attend(self, *qkv, causal):
        by_head = [x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in qkv]
        return functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2).flatten(2)

    def __call__(self, x, memory, masks):
        qkv = self.dense("self_attention.qkv", self.norm("self_attention.norm", x)).chunk(3, -1)
        x = x + masks["self_attention"] * self.dense("self_attention.output", self.attend(*qkv, causal=True))
        query = self.dense("cross_attention.query", self.norm("cross_attention.norm", x))
        mixed = self.attend(query, *self.dense("cross_attention.key_value", memory).chunk(2, -1), causal=False)
        x = x + masks["cross_attention"] * self.dense("cross_attention.output", mixed)
        inner = functional.gelu(self.dense("mlp.up", self.norm("mlp.norm", x)))
        return x + masks["mlp"] * self.dense("mlp.down", inner)


def mixture_of_experts(weights, tokens):
    """One token at a time, with no dispatch tensor. Also returns the auxiliary loss and the choices dropped."""
    gates = torch.softmax(tokens @ weights["gate.weight"], 1)
    experts = gates.shape[1]
    choices = gates.topk(2).indices
    room = [math.ceil(2 * len(tokens) / experts)] * experts
    kept = [[] for _ in tokens]
    for column in choices.T.tolist():
        for token, expert in enumerate(column):
            room[expert] -= 1
            if room[expert] >= 0:
                kept[token].append(expert)

    def dense(name, expert, x):
        return x @ weights[f"experts.{name}.weight"][expert] + weights[f"experts.{name}.bias"][expert, 0]

    rows = []
    for x, gate, chosen in zip(tokens, gates, kept, strict=True):
        parts = [gate[e] / gate[chosen].sum() * dense("down", e, functional.gelu(dense("up", e, x))) for e in chosen]
        rows.append(sum(parts, torch.zeros_like(x)))
    loss = (gates.mean(0) * functional.one_hot(choices[:, 0], experts).float().mean(0)).mean()
    return torch.stack(rows), loss, choices.numel() - sum(map(len, kept))
