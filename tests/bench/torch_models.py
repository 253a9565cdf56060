"""PyTorch models to train beside pipefit, and the means to export and train them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.gains = nn.ParameterList(torch.ones(width) for _ in range(2))
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def split_heads(self, states: Tensor, heads: int) -> Tensor:
        return states.unflatten(-1, (heads, -1)).transpose(1, 2).repeat_interleave(self.heads // heads, dim=1)

    def forward(self, states: Tensor, angles: Tensor) -> Tensor:
        def normalize(x: Tensor, gain: Tensor) -> Tensor:
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()

        normal = normalize(states, self.gains[0])
        query = rotate(self.split_heads(self.query(normal), self.heads))
        key = rotate(self.split_heads(self.key(normal), self.heads // 2))
        value = self.split_heads(self.value(normal), self.heads // 2)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.out(attended.transpose(1, 2).flatten(2))
        normal = normalize(states, self.gains[1])
        return states + self.down(functional.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    """RMS norms, rotary positions, grouped queries, gated feed-forward networks and a tied embedding."""

    def __init__(self, width: int, depth: int, vocabulary: int, heads: int = 4) -> None:
        super().__init__()
        self.head_width = width // heads
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.layers = nn.ModuleList(LlamaBlock(width, heads) for _ in range(depth))

    def forward(self, tokens: Tensor) -> Tensor:
        rates = torch.exp(-0.2 * (torch.arange(self.head_width) // 2).float())
        angles = torch.ones_like(tokens[0]).float().cumsum(0)[:, None] * rates
        states = self.embedding(tokens)
        for layer in self.layers:
            states = layer(states, angles)
        return functional.linear(states, self.embedding.weight)


class VisionTransformer(nn.Module):
    def __init__(self, width: int, depth: int, image: int, patch: int = 4) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (image // patch) ** 2 + 1, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
                for _ in range(depth)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patches(pixels).flatten(2).transpose(1, 2)
        states = torch.cat((self.token.expand(pixels.shape[0], -1, -1), patches), dim=1) + self.positions
        return self.head(self.layers(states)[:, 0])


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(*convolution(width, width), nn.ReLU(), *convolution(width, width))

    def forward(self, states: Tensor) -> Tensor:
        return functional.relu(states + super().forward(states))


def convolution(channels: int, width: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]


def residual_network(width: int, depth: int) -> nn.Module:
    stem = nn.Sequential(*convolution(3, width), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return nn.Sequential(stem, nn.Sequential(*(ResidualBlock(width) for _ in range(depth))), head)


def perceptron(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


@dataclass
class Task:
    """A model with one batch for it. An integer target means cross-entropy, and any other the mean squared error."""

    model: nn.Module
    inputs: Tensor
    target: Tensor

    def __post_init__(self) -> None:
        with torch.no_grad():  # Exporters store equal tensors once, which would tie them.
            for tensor in [*self.model.parameters(), *self.model.buffers()]:
                if tensor.dim() == 1 and tensor.is_floating_point():
                    tensor.add_(0.02 * torch.randn_like(tensor))

    def export(self, folder: Path, dynamo: bool = False) -> list[object]:
        """Writes the model and the batch. Returns the arguments with which pipefit trains on them."""
        path = folder / "model.onnx"
        names = {"input_names": ["x"], "output_names": ["y"]}
        if dynamo:
            # It cannot export batch statistics, and its optimiser would fold the stored ones into the convolutions.
            self.model.eval()
            shapes = ({0: "batch"},)
            torch.onnx.export(
                self.model,
                (self.inputs,),
                path,
                dynamo=True,
                dynamic_shapes=shapes,
                optimize=False,
                verbose=False,
                **names,
            )
        else:
            training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
            torch.onnx.export(
                self.model,
                (self.inputs,),
                path,
                dynamo=False,
                opset_version=17,
                dynamic_axes={"x": {0: "batch"}},
                **training,
                **names,
            )
        np.save(folder / "x.npy", self.inputs.numpy())
        np.save(folder / "target.npy", self.target.numpy())
        loss = "mse" if self.target.is_floating_point() else "cross-entropy"
        return [path, "--input", f"x={folder / 'x.npy'}", "--target", folder / "target.npy", "--loss", loss]

    def loss(self, inputs: Tensor, target: Tensor) -> Tensor:
        output = self.model(inputs)
        if target.is_floating_point():
            return functional.mse_loss(output, target)
        return functional.cross_entropy(output.flatten(0, -2), target.flatten())

    def train(
        self, optimizer: torch.optim.Optimizer, steps: int, micro_batches: int = 1
    ) -> tuple[Sequence[float], Sequence[float]]:
        """The loss and the seconds of each eager step."""
        losses, seconds = [], []
        for _ in range(steps):
            start, total = time.perf_counter(), 0.0
            optimizer.zero_grad()
            for inputs, target in zip(self.inputs.chunk(micro_batches), self.target.chunk(micro_batches), strict=True):
                loss = self.loss(inputs, target) / micro_batches
                loss.backward()
                total += loss.item()
            optimizer.step()
            losses.append(total)
            seconds.append(time.perf_counter() - start)
        return losses, seconds


def make_task(name: str, width: int, depth: int, batch: int, size: int) -> Task:
    """`size` is the side of an image or the length of a sequence."""
    torch.manual_seed(0)
    if name == "mlp":
        return Task(perceptron(width, depth), torch.randn(batch, width), torch.rand(batch, width))
    if name == "llama":
        vocabulary = 8 * width
        return Task(Llama(width, depth, vocabulary), *torch.randint(vocabulary, (2, batch, size)))
    model = VisionTransformer(width, depth, size) if name == "vit" else residual_network(width, depth)
    return Task(model, torch.randn(batch, 3, size, size), torch.randint(10, (batch,)))
