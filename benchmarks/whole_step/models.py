"""The models, each with real data that needs no download. Every contender gets the same batches."""

import re
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy

VOCABULARY, WIDTH, LAYERS, HEADS, FEED_FORWARD, LENGTH = 4096, 256, 6, 4, 1024, 64


class Transformer(nn.Module):
    """A causal language model of 6.8 M weights."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, FEED_FORWARD, **options) for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, words):
        values = self.words(words) + self.positions
        for layer in self.layers:
            values = layer(values, self.mask, is_causal=True)
        return self.head(self.norm(values))


def python_reference():
    """Runs of words from the language reference that comes with Python, and the words after."""
    words = re.findall(r"\w+|[^\w\s]", " ".join(topics.values()).lower())
    common = Counter(words).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    runs = torch.tensor([numbers.get(word, 0) for word in words]).unfold(0, LENGTH + 1, LENGTH)
    return runs[:, :-1], runs[:, 1:]


def _convolution(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)


class _Residual(nn.Sequential):
    def forward(self, values):
        return values + super().forward(values)


def cnn():
    """A residual network of 0.9 M weights in 173 tensors.

    Its activation is smooth: ReLU would turn rounding into differences that hide a wrong step.
    """
    layers, channels = [], 1
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        layers += [*_convolution(channels, width, stride), nn.SiLU()]
        layers += [
            _Residual(*_convolution(width, width), nn.SiLU(), *_convolution(width, width))
            for _ in range(9)
        ]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def digits():
    """Handwritten digits, enlarged to 32 × 32."""
    from sklearn.datasets import load_digits  # slow to import

    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    return nn.functional.interpolate(images, 32, mode="bilinear"), labels


class Task:
    """Makes a model, and draws one trainer's batches."""

    BATCH, HELD_OUT = 16, 64

    def __init__(self, name, rank):
        self._make, load = {"transformer": (Transformer, python_reference), "cnn": (cnn, digits)}[
            name
        ]
        self._inputs, self._targets = load()
        order = torch.randperm(len(self._inputs), generator=torch.Generator().manual_seed(0))
        self._held_out, self._seen = order[: self.HELD_OUT], order[self.HELD_OUT :]
        self._generator = torch.Generator().manual_seed(1 + rank)

    def new_model(self):
        torch.manual_seed(0)
        return self._make()

    def next_loss(self, model):
        chosen = torch.randint(len(self._seen), (self.BATCH,), generator=self._generator)
        return self._loss(model, self._seen[chosen])

    @torch.no_grad()
    def held_out_loss(self, model):
        """With the batch's own statistics, since running ones lag after so few steps."""
        return self._loss(model, self._held_out).item()

    def _loss(self, model, rows):
        return cross_entropy(
            model(self._inputs[rows]).flatten(0, -2), self._targets[rows].flatten()
        )
