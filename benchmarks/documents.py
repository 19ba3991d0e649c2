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


def _name(rng):
    return "_".join(rng.choices(WORDS[:50], k=rng.randint(1, 2)))


def _expression(rng, depth, quote, atom):
    if depth and rng.random() < 0.55:
        left, right = (_expression(rng, depth - 1, quote, atom) for _ in "lr")
        return rng.choice(["{} + {}", "{} * {}", "({} - {})", "max({}, {})"]).format(left, right)
    return rng.choice([atom(rng), atom(rng), str(rng.randint(0, 999)), quote + phrase(rng) + quote])


def _select(rng, depth):
    def value():
        return _expression(rng, 2, "'", lambda rng: rng.choice(["", "t.", "u."]) + _name(rng))

    text = f"SELECT {', '.join(value() for _ in range(rng.randint(1, 4)))} FROM {_name(rng)} AS t"
    tests = [f"{value()} {rng.choice(['=', '<', '>=', 'LIKE'])} {value()}" for _ in range(3)]
    if depth and rng.random() < 0.4:
        tests[1] = f"{_name(rng)} IN ({_select(rng, depth - 1)})"
    clauses = [
        f" JOIN {_name(rng)} AS u ON {tests[0]}",
        f"\nWHERE {tests[1]} {rng.choice(['AND', 'OR'])} NOT {tests[2]}",
        f" GROUP BY {value()}",
        f" ORDER BY {value()} DESC",
        f" LIMIT {rng.randint(1, 99)}",
    ]
    return text + "".join(clause for clause in clauses if rng.random() < 0.6)


def _statement(rng, depth):
    def value():
        return _expression(rng, 3, '"', lambda rng: _name(rng) + rng.choice(["", "", "[i]", ".x"]))

    indent = "\n" + "    " * (4 - depth)
    if depth and rng.random() < 0.35:
        head = rng.choice(["if ({} < {})", "while ({} != {} && !done)"]).format(value(), value())
        return f"{indent}{head} {{{_block(rng, depth - 1)}{indent}}}"
    forms = "int {} = {};", "{} += {};", "{}({}); // see above", "return {1};"
    return indent + rng.choice(forms).format(_name(rng), value())


def _block(rng, depth):
    return "".join(_statement(rng, depth) for _ in range(rng.randint(1, 4)))


def _molecule(rng, depth):
    atoms = "C", "C", "C", "N", "O", "=C", "Cl", "c1ccccc1", "[NH3+]", "[C@@H]", "#N", "C2CC2"
    return "C" + "".join(
        f"({_molecule(rng, depth - 1)})" if depth and rng.random() < 0.2 else rng.choice(atoms)
        for _ in range(rng.randint(1, 8))
    )


def _repeated(part, between):
    def text(rng, size):
        parts, length = [], 0
        while length < size:
            parts.append(part(rng))
            length += len(parts[-1])
        return between.join(parts)

    return text


TEXTS = {
    "json": json_text,
    "sql": _repeated(lambda rng: _select(rng, 2) + ";", "\n"),
    "smiles": _repeated(lambda rng: _molecule(rng, 3), "."),
    "c": _repeated(lambda rng: f"int {_name(rng)}(int i, char *s) {{{_block(rng, 3)}\n}}", "\n\n"),
}
