"""Texts drawn afresh from a seed."""

import json

_WORDS = """
person bicycle car bus train truck boat bench bird cat dog horse sheep cow bear zebra umbrella
handbag tie suitcase kite bottle cup fork knife spoon bowl banana apple orange chair couch bed table
laptop mouse remote keyboard phone oven sink book clock vase red small wooden striped parked distant
café 自行车 naïve
"""
WORDS = _WORDS.split()


def phrase(rng, most=3):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def box_answer(rng, boxes, labels=None):
    parts = []
    for i in range(boxes):
        if i == 0 or rng.random() < 0.25:
            parts.append(f"<ref>{rng.choice(labels) if labels else phrase(rng)}</ref>")
        (x1, x2), (y1, y2) = (sorted(rng.sample(range(1001), 2)) for _ in "xy")
        parts.append(f"<box><{x1}><{y1}><{x2}><{y2}></box>")
    return "".join(parts)


def _value(rng, depth):
    kind = rng.random() * (1 if depth else 0.55)
    if kind < 0.55:
        return rng.choice(
            [
                phrase(rng, 6),
                phrase(rng) + '\n"',
                rng.randint(-999, 99999),
                rng.random(),
                True,
                None,
            ]
        )
    values = [_value(rng, depth - 1) for _ in range(rng.randint(0, 5))]
    return values if kind < 0.75 else {phrase(rng, 2): value for value in values}


def json_text(rng, size):
    values = []
    while len(json.dumps(values)) < size:
        values += [_value(rng, 6) for _ in range(1 + len(values) // 8)]
    return json.dumps(values, ensure_ascii=False, indent=rng.choice([None, 2]))
