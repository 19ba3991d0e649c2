"""A small grounding model, trained on synthetic scenes to predict both tokens and blocks.

    python -m benchmarks.scene_model [STEPS]

A scene's prompt lists its objects, and stands in for a vision tower. The answer groups them by
label. Its coordinates are off by some noise, and neighbours come in either order, which is what
makes a block mix two objects.
"""

import random
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from constrained import BlockShape, FunctionModel, Vocabulary

LABELS = "bicycle", "cat", "dog"
NOISES = {"sharp": 0, "noisy": 5}  # the standard deviation of a coordinate
COUNTS = {"sparse": (0, 4), "dense": (12, 20)}
STEPS, WIDTH, SIZE = 1500, 6, 96

_TAGS = ["<ref>", "</ref>", "<box>", "</box>", "<null>", "<switch>", "<text_mask>", "<answer>"]
_TAGS += [f"<{i}>" for i in range(1001)]
_TEXTS = [bytes([i]) for i in range(256)] + [b"None"]
SPECIAL = {tag: len(_TEXTS) + i for i, tag in enumerate(_TAGS)}
EOS = len(_TEXTS) + len(_TAGS)
VOCABULARY = Vocabulary(_TEXTS + [None] * (len(_TAGS) + 1), eos=EOS, special=SPECIAL)
NULL, MASK, ANSWER, ZERO = (SPECIAL[tag] for tag in ("<null>", "<text_mask>", "<answer>", "<0>"))
CLOSE, STOPS = SPECIAL["</box>"], {SPECIAL["</box>"], SPECIAL["</ref>"], ANSWER, EOS}


class Scene(NamedTuple):
    objects: list  # of a label and a box, sorted
    noise: int

    @classmethod
    def draw(cls, rng, count, noise):
        objects = []
        for _ in range(count):
            width, height = (rng.randint(40, 400 if count < 8 else 120) for _ in "wh")
            x, y = rng.randint(0, 1000 - width), rng.randint(0, 1000 - height)
            objects.append((rng.choice(LABELS), (x, y, x + width, y + height)))
        return cls(sorted(objects), noise)

    @property
    def prompt(self):
        listed = ([ord(label[0]), *(ZERO + v for v in box)] for label, box in self.objects)
        return [token for part in listed for token in part] + [self.noise, ANSWER]

    def answer(self, rng):
        order = sorted(self.objects, key=lambda found: (found[0], rng.gauss(found[1][0], 60)))
        text, last = "", None
        for label, box in order:
            values = (min(max(round(rng.gauss(v, self.noise)), 0), 1000) for v in box)
            text += f"<ref>{label}</ref>" * (label != last) + "<box><{}><{}><{}><{}></box>".format(
                *values
            )
            last = label
        return [*VOCABULARY.encode(text or "<box>None</box>"), EOS]


def describe(ids, block_starts):
    """Each input's token, object number, place in its element, and noise; and what it may see."""
    start = ids.index(ANSWER)
    rows = [(token, i // 5, 16 + i % 5) for i, token in enumerate(ids[:start])]
    number = place = 0
    for token in ids[start:]:
        number, place = number + (token == CLOSE), 0 if token in STOPS else place + 1
        rows.append((token, min(number, 31), min(place, 15)))
    sees = [(i + 1, 0, 0) for i in range(len(ids))]
    for last in block_starts:  # a copy of the last token, then placeholders, as LocateAnything does
        token, number, place = rows[last]
        sees += [(last, len(rows), len(rows) + WIDTH)] * WIDTH
        rows += [(MASK if i else token, number, 24 + min(place, 6) + i) for i in range(WIDTH)]
    return torch.tensor(
        [(*row, ids[start - 1], *seen) for row, seen in zip(rows, sees, strict=True)]
    )


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, SIZE) for n in (EOS + 1, 32, 36, 8))
        layer = nn.TransformerEncoderLayer(SIZE, 2, 2 * SIZE, 0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(
            layer, 3, nn.LayerNorm(SIZE), enable_nested_tensor=False
        )
        self.into, self.out = nn.Linear(32, SIZE), nn.Linear(SIZE, 32)
        self.kinds = nn.Linear(SIZE, ZERO + 2)
        # Coordinates go in and out as waves, so that near values are alike from the start.
        angles = torch.arange(1001)[:, None] * torch.logspace(-2.6, 0.2, 16)
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, described):
        """Hidden states for a list of `describe`'s tables."""
        table = nn.utils.rnn.pad_sequence(described, batch_first=True)
        tokens, (before, low, high) = table[..., 0], table[..., 4:, None].unbind(2)
        is_number = (tokens >= ZERO) & (tokens < EOS)
        columns = torch.where(is_number, ZERO, tokens), *table[..., 1:4].unbind(2)
        inputs = sum(embed(column) for embed, column in zip(self.embeddings, columns, strict=True))
        inputs = (
            inputs / 2
            + self.into(self.waves[(tokens - ZERO).clamp(0, 1000)]) * is_number[..., None]
        )
        at = torch.arange(table.shape[1])
        sees = (at < before.clamp(min=1)) | ((at >= low) & (at < high))
        return self.layers(inputs, ~sees.repeat_interleave(2, 0))

    def logits(self, hidden):
        kinds, numbers = self.kinds(hidden), (self.out(hidden) @ self.waves.T).log_softmax(-1)
        return torch.cat([kinds[..., :ZERO], kinds[..., ZERO, None] + numbers, kinds[..., -1:]], -1)


def example(scene, rng):
    """A table, and each row's target: the next token, or a slot of the next block."""
    prompt, answer = scene.prompt, scene.answer(rng)
    targets, starts, ids, at = [-100] * (len(prompt) - 1) + answer, [], prompt + answer[:-1], 0
    while at < len(answer):
        length = min(1 + next(i for i, t in enumerate(answer[at:]) if t in STOPS), WIDTH)
        targets += answer[at : at + length] + [NULL] * (WIDTH - length)
        starts.append(len(prompt) - 1 + at)
        at += length
    return describe(ids, starts), torch.tensor(targets)


def train(steps):
    torch.manual_seed(0)
    network, rng = Network(), random.Random(0)
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 6e-3, steps, pct_start=0.15, cycle_momentum=False
    )
    for _ in range(steps):
        count = rng.choice([1, 2, 3, 4, 6, 8, 10, 12, 15, 18, 20])
        counts = [max(count - rng.choice([0, 0, 1, 2]), 0) for _ in range(96 // (count + 2))]
        scenes = [Scene.draw(rng, n, rng.choice(list(NOISES.values()))) for n in counts]
        tables, targets = zip(*(example(scene, rng) for scene in scenes), strict=True)
        targets = nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=-100)
        hidden = network(tables)[targets >= 0]
        nn.functional.cross_entropy(network.logits(hidden), targets[targets >= 0]).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return network


def trained_model(steps=STEPS):
    """The model, which is trained on first use and then kept in out/."""
    path = Path(__file__).parent.with_name("out") / f"scenes-{steps}.safetensors"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        save_file(train(steps).state_dict(), path)
    (network := Network()).load_state_dict(load_file(path))

    @torch.no_grad()
    def next_logits(prefixes):
        """A prefix that the next one extends is read in that one's row."""
        whole, places = [], []
        for prefix in reversed(prefixes):
            if not whole or whole[-1][: len(prefix)] != prefix:
                whole.append(prefix)
            places.append((len(whole) - 1, len(prefix) - 1))
        hidden = network([describe(ids, []) for ids in whole])
        return network.logits(torch.stack([hidden[place] for place in reversed(places)]))

    @torch.no_grad()
    def next_block(prefixes):
        hidden = network([describe(ids, [len(ids) - 1]) for ids in prefixes])
        rows = zip(hidden, map(len, prefixes), strict=True)
        return network.logits(torch.stack([row[n : n + WIDTH] for row, n in rows]))

    return FunctionModel(next_logits, VOCABULARY, next_block=next_block, blocks=BlockShape(NULL))


if __name__ == "__main__":
    trained_model(*map(int, sys.argv[1:]))
