"""Pages of our own, drawn from a seed, with the true place of each element."""

import random
from collections import defaultdict
from functools import partial
from statistics import mean
from textwrap import wrap
from time import perf_counter

from PIL import Image, ImageDraw, ImageFont

from benchmarks.harness import duration, heading, row
from constrained import box_grammar, generate, load_model, parse_boxes
from constrained.boxes.geometry import overlap

DOCLING, PROMPT = "ibm-granite/granite-docling-258M", "Convert this page to docling."
TIMED = 2  # pages that are always decoded both ways
WIDTH, HEIGHT, MARGIN = 850, 1100, 90
TITLES = "Harbour Survey", "Orchard Report", "Bridge Inspection", "River Notes", "Library Review"
HEADINGS = "Method", "Results", "Costs", "Weather", "Next steps", "Background", "Open questions"
SUBJECTS = "The team", "Each visitor", "The second site", "Our last count", "The night shift"
VERBS = "recorded", "expected", "reported", "measured", "found"
OBJECTS = "fewer delays", "higher water", "a steady rise", "two small faults", "no change"
TIMES = "in spring", "after the storm", "during the first week", "than last year", "by noon"


class Page:
    """`elements` holds each one's DocTags label, its box in pixels and its text."""

    def __init__(self, seed):
        self.image = Image.new("RGB", (WIDTH, HEIGHT), "white")
        self.elements = []
        self._rng, self._pen, self._y = random.Random(seed), ImageDraw.Draw(self.image), MARGIN
        self._write("section_header_level_1", self._rng.choice(TITLES), 34, is_bold=True)
        self._paragraph()
        for number, part in enumerate(self._rng.sample([self._list, self._table, self._chart], 2)):
            heading = f"{number + 1}. {self._rng.choice(HEADINGS)}"
            self._write("section_header_level_1", heading, 23, is_bold=True)
            part()
        self._paragraph()

    def _sentence(self):
        return " ".join(map(self._rng.choice, (SUBJECTS, VERBS, OBJECTS, TIMES))) + "."

    def _write(self, label, text, size=17, is_bold=False, indent=0, gap=26):
        lines = "\n".join(wrap(text, 78 * 17 // size))
        place = MARGIN + indent, self._y
        style = {"font": ImageFont.load_default(size), "spacing": 7, "stroke_width": 0.6 * is_bold}
        self._pen.multiline_text(place, lines, "black", **style)
        self._add(label, self._pen.multiline_textbbox(place, lines, **style), text, gap)

    def _add(self, label, box, text="", gap=26):
        self.elements.append((label, tuple(box), text))
        self._y = box[3] + gap

    def _paragraph(self):
        self._write("text", " ".join(self._sentence() for _ in range(self._rng.randint(2, 3))))

    def _list(self):
        for number in range(3):
            self._write(
                "list_item", f"- {self._sentence()}", indent=20, gap=26 if number == 2 else 9
            )

    def _table(self):
        rows = [["Site", "Spring", "Autumn"]]
        rows += ([name, *self._rng.sample(range(10, 99), 2)] for name in ("North", "South"))
        top, font = self._y, ImageFont.load_default(17)
        for i, cells in enumerate(rows):
            for j, cell in enumerate(cells):
                x, y = MARGIN + 190 * j, top + 36 * i
                self._pen.rectangle((x, y, x + 190, y + 36), None if i else "gainsboro", "black")
                self._pen.text((x + 10, y + 8), str(cell), "black", font)
        self._add("otsl", (MARGIN, top, MARGIN + 570, top + 108))

    def _chart(self):
        left, top = MARGIN + 110, self._y
        self._pen.line([(left, top), (left, top + 200), (left + 440, top + 200)], "black", 2)
        for i, height in enumerate([200, *self._rng.sample(range(40, 190), 5)]):
            bar = left + 20 + 70 * i, top + 200 - height, left + 70 + 70 * i, top + 200
            self._pen.rectangle(bar, "steelblue")
        self._add("picture", (left, top, left + 440, top + 200), gap=12)
        self._write("caption", f"Figure 1: {self._sentence()}", 15, indent=110)


def matched(found, page):
    """How many of a page's elements have a box of their own, at an IoU of 0.5."""
    left = [box for _, box, _ in page.elements]
    for box in found.xyxy.tolist():
        best = max(left, key=partial(overlap, box), default=None)
        if best and overlap(box, best) >= 0.5:
            left.remove(best)
    return len(page.elements) - len(left)


def pages(options):
    """granite-docling-258M on 20 pages, greedy"""
    heading("Decoding", "Invalid answers", "Runaways", "F1 at IoU 0.5", "Time a page")
    model, grammar = load_model(DOCLING), box_grammar("doctags", kinds=["box"])
    pages, answers, times = [Page(seed) for seed in range(20)], defaultdict(list), defaultdict(list)
    for page in pages:
        for rules in grammar, None:
            # Where the grammar overruled nothing, the free answer is the same.
            if rules or len(times[None]) < TIMED or answers[grammar][-1].overruled:
                start = perf_counter()
                [result] = generate(model, [PROMPT], rules, images=[page.image], max_tokens=700)
                times[rules].append(perf_counter() - start)
            answers[rules].append(result)
    for name, rules in ("Free", None), ("Under the grammar", grammar):
        found = [parse_boxes(result, "doctags", size=(WIDTH, HEIGHT)) for result in answers[rules]]
        hits, total = sum(map(matched, found, pages)), sum(map(len, found))
        row(
            name,
            sum(not grammar.accepts(result.text) for result in answers[rules]),
            sum(result.finish_reason != "stop" for result in answers[rules]),
            f"{2 * hits / (total + sum(len(page.elements) for page in pages)):.3f}",
            duration(mean(times[rules][:TIMED])),
        )
    print(f"\nIt overruled the model on {sum(bool(r.overruled) for r in answers[grammar])} pages.")


MEASURES = (pages,)
