"""Models that try to say a given text, and pictures to show them."""

from functools import cache

import numpy as np
from conftest import SINGLE, box
from PIL import Image

from constrained import BlockShape, FunctionModel

EOS, NULL = SINGLE.eos[0], SINGLE.special["<null>"]
STOPS = {SINGLE.special["</ref>"], SINGLE.special["</box>"], EOS}
START = SINGLE.special["<null>"]  # stands between the prompt and the answer
_encode = cache(SINGLE.encode)


class Scripted(FunctionModel):
    """Wants `script(shade, prompt)`, where `shade` is the picture's first red value.

    Off the script, it goes on from the same position. Its drafts can have a script of their own.
    """

    def __init__(self, script, drafts=None, blocks=False):
        options = {"next_block": self._blocks, "blocks": BlockShape(NULL)} if blocks else {}
        super().__init__(self._rows, SINGLE, see=lambda p: [p.getpixel((0, 0))[0]], **options)
        self.scripts, self.prompts = (script, drafts or script), []

    def encode(self, prompt, images=()):
        if not isinstance(prompt, str):
            return super().encode(prompt, images)
        self.prompts.append(prompt)
        return super().encode([*SINGLE.encode(prompt), START], images)

    def _ahead(self, prefix, script):
        at = prefix.index(START)
        text = script if isinstance(script, str) else script(prefix[0], SINGLE.decode(prefix[1:at]))
        return [*_encode(text)[len(prefix) - at - 1 :], EOS]

    def _rows(self, prefixes):
        return peaks([self._ahead(prefix, self.scripts[0])[0] for prefix in prefixes])

    def _blocks(self, prefixes):
        blocks = []
        for prefix in prefixes:
            ahead = self._ahead(prefix, self.scripts[1])
            length = 1 + next(i for i, token in enumerate(ahead) if token in STOPS)
            blocks.append(peaks((ahead[:length] + [NULL] * 6)[:6]))
        return np.array(blocks)


class Yielding(Scripted):
    """Where its script is forbidden, it would rather end."""

    def _rows(self, prefixes):
        return super()._rows(prefixes) + peaks([EOS]) / 12


def peaks(tokens):
    rows = np.zeros((len(tokens), len(SINGLE)), np.float32)
    rows[range(len(tokens)), tokens] = 12
    return rows


def by_shade(shade, prompt):
    label = "dog" if prompt.endswith(" dog.") else "cat"
    return f"<ref>{label}</ref>{box(shade, 100, shade + 500, 600)}"


def picture(shade=0, size=(200, 100)):
    return Image.new("RGB", size, (shade, shade, shade))
