"""Works out the keywords that combine schemas, such as allOf and not, down to shapes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

from constrained.errors import GrammarError
from constrained.grammar.json_schema import keywords
from constrained.grammar.json_schema.document import Document, Subschema
from constrained.grammar.json_schema.keywords import NEVER, field
from constrained.grammar.json_schema.shapes import (
    ANYTHING,
    All,
    Array,
    Object,
    Shape,
    distinct,
    meet,
)

MAX_SHAPES = 400  # of one value
MAX_WORK = 300_000  # pairs of shapes, in one schema
DEPTH = 3  # to which two schemas are compared, to tell that nothing is valid under both

_DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
_REFUSED = "$dynamicRef", "$recursiveRef"
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}
_COMBINING = frozenset({*_IN_PLACE, "not", "enum", "const", *_DEPENDENCIES, *_REFUSED})
_SINCE = {  # the draft that brought a keyword; to an earlier one it is an annotation
    6: {"const", "contains", "propertyNames"},
    7: {"if"},
    2019: {"dependentRequired", "dependentSchemas", "minContains", "maxContains", "$recursiveRef"}
    | {"unevaluatedItems", "unevaluatedProperties"},
    2020: {"prefixItems", "$dynamicRef"},
}


class _Cycle(GrammarError):
    """A schema was needed in order to work itself out."""


class Algebra:
    def __init__(self, document: Document) -> None:
        self._document, self._work = document, 0
        self._known: dict[Subschema | All, list[Shape]] = {(): ANYTHING}
        self._open: set[Subschema] = set()
        draft = document.draft or 2020
        self._unknown = {name for since, names in _SINCE.items() if since > draft for name in names}
        self._ref_stands_alone = draft < 2019

    def shapes(self, schemas: All) -> list[Shape]:
        """What all of some schemas allow."""
        if len(schemas) == 1:
            return self._of(schemas[0])
        if schemas not in self._known:
            shapes = ANYTHING
            for schema in sorted(schemas, key=lambda schema: schema.is_negated):
                shapes = self._with(shapes, schema, "allOf")
            self._known[schemas] = shapes
        return self._known[schemas]

    def _of(self, schema: Subschema) -> list[Shape]:
        shapes = self._known.get(schema)
        if shapes is not None:
            return shapes
        raw = schema.raw
        if type(raw) is not dict:
            if type(raw) is not bool:
                raise schema.error("the schema", "must be an object, true or false")
            return ANYTHING if raw != schema.is_negated else []
        if "$ref" in raw and self._ref_stands_alone:
            raw = {"$ref": raw["$ref"]}
        elif not self._unknown.isdisjoint(raw):
            raw = {name: value for name, value in raw.items() if name not in self._unknown}
        if not schema.is_negated and _COMBINING.isdisjoint(raw) and "unevaluatedItems" not in raw:
            shapes = self._known[schema] = keywords.allowed(self._document, schema, raw)
            return shapes
        if schema in self._open:
            raise _Cycle(
                str(schema.error("$ref", "leads back to its own schema, with no value between"))
            )
        self._open.add(schema)
        try:
            _check_supported(schema, raw)
            if schema.is_negated:
                shapes = self._union(self._ways_to_fail(schema.negated, raw), schema, "not")
            else:
                shapes = self._allowed(schema, raw)
        finally:
            self._open.remove(schema)
        self._known[schema] = shapes
        return shapes

    def _children(self, schema: Subschema, raw: dict[str, Any], keyword: str) -> list[Subschema]:
        listed = enumerate(field(schema, raw, keyword, list))
        return [self._document.child(schema, own, keyword, i) for i, own in listed]

    def _allowed(self, schema: Subschema, raw: dict[str, Any]) -> list[Shape]:
        """Keys keep the order in which the keywords that declare them are written."""
        child, names = self._document.child, list(raw)
        own_place = names.index("properties") if "properties" in raw else -1
        shapes = (
            keywords.allowed(self._document, schema, raw)
            if len(raw) > 1 or "$ref" not in raw
            else ANYTHING
        )
        before = ANYTHING
        for place, keyword in enumerate(names):
            if keyword == "$ref":
                parts = [self._of(self._document.resolve(schema))]
            elif keyword == "allOf":
                parts = list(map(self._of, self._children(schema, raw, keyword)))
            elif keyword == "anyOf":
                parts = [
                    self._union(
                        map(self._of, self._children(schema, raw, keyword)), schema, keyword
                    )
                ]
            elif keyword in ("enum", "const"):
                scalars, others = self._values(schema, raw, keyword)
                parts = [
                    keywords.listed(scalars) + [s for other in others for s in self._of(other)]
                ]
            else:
                continue
            for part in parts:
                if place < own_place:
                    before = self._meet(before, part, schema, keyword)
                else:
                    shapes = self._meet(shapes, part, schema, keyword)
        shapes = self._meet(before, shapes, schema, "allOf")
        if "oneOf" in raw:
            is_first = names.index("oneOf") < own_place
            options = self._children(schema, raw, "oneOf")
            ways = (self._only(shapes, own, options, i, is_first) for i, own in enumerate(options))
            shapes = self._union(ways, schema, "oneOf")
        if "not" in raw:
            shapes = self._with(shapes, child(schema, raw["not"], "not").negated, "not")
        for keyword, condition, then, otherwise in self._conditions(schema, raw):
            ways = (
                self._with(self._with(shapes, test, keyword), result, keyword)
                for test, result in ((condition, then), (condition.negated, otherwise))
            )
            shapes = self._union(ways, schema, keyword)
        return shapes

    def _only(
        self, shapes: list[Shape], own: Subschema, options: list[Subschema], at: int, is_first: bool
    ) -> list[Shape]:
        these, those = (self._of(own), shapes) if is_first else (shapes, self._of(own))
        shapes = self._meet(these, those, own, "oneOf")
        for other in options[:at] + options[at + 1 :]:
            shapes = self._with(shapes, other.negated, "oneOf")
        return shapes

    def _ways_to_fail(self, schema: Subschema, raw: dict[str, Any]) -> Iterator[list[Shape]]:
        if "dependencies" in raw and (self._document.draft or 0) >= 2019:
            raise schema.error("dependencies", "is gone from this draft: use dependentRequired")
        yield list(keywords.forbidden(self._document, schema, raw))
        if "$ref" in raw:
            yield self._of(self._document.resolve(schema).negated)
        yield from (self._of(own.negated) for own in self._children(schema, raw, "allOf"))
        for keyword in {"anyOf", "oneOf"} & raw.keys():
            yield self.shapes(tuple(own.negated for own in self._children(schema, raw, keyword)))
        yield from map(self.shapes, combinations(self._children(schema, raw, "oneOf"), 2))
        for keyword in {"enum", "const"} & raw.keys():
            scalars, others = self._values(schema, raw, keyword)
            rest = self.shapes(tuple(other.negated for other in others))
            yield self._meet(keywords.unlisted(scalars), rest, schema, keyword)
        if "not" in raw:
            yield self._of(self._document.child(schema, raw["not"], "not"))
        for _, condition, then, otherwise in self._conditions(schema, raw):
            yield self.shapes((condition, then.negated))
            yield self.shapes((condition.negated, otherwise.negated))

    def _values(
        self, schema: Subschema, raw: dict[str, Any], keyword: str
    ) -> tuple[list[Any], list[Subschema]]:
        """The plain values of an enum or a const, and a schema for each of its others."""
        values = field(schema, raw, "enum", list) if keyword == "enum" else [raw["const"]]
        others = [keywords.as_schema(value) for value in values if type(value) in (dict, list)]
        scalars = (
            [value for value in values if type(value) not in (dict, list)] if others else values
        )
        return scalars, [Subschema(other, schema, (keyword,)) for other in others]

    def _conditions(
        self, schema: Subschema, raw: dict[str, Any]
    ) -> Iterator[tuple[str, Subschema, Subschema, Subschema]]:
        """An if with its then and its else. A dependency is one too."""
        child = self._document.child
        if "if" in raw and ("then" in raw or "else" in raw):
            condition, then, otherwise = (
                child(schema, raw.get(k, True), k) for k in ("if", "then", "else")
            )
            yield "if", condition, then, otherwise
        for keyword in filter(raw.__contains__, _DEPENDENCIES):
            for key, needed in field(schema, raw, keyword, dict).items():
                condition = Subschema({"type": "object", "required": [key]}, schema, (keyword, key))
                if type(needed) is list:
                    then = Subschema({"required": needed}, schema, (keyword, key))
                else:
                    then = child(schema, needed, keyword, key)
                yield keyword, condition, then, NEVER.negated

    def _with(self, shapes: list[Shape], schema: Subschema, keyword: str) -> list[Shape]:
        if not schema.is_negated or shapes is ANYTHING:
            return self._meet(shapes, self._of(schema), schema, keyword)
        # A shape that the schema has nothing in common with stays whole. Splitting it by each way
        # to fail would multiply the shapes with each branch of a oneOf.
        ways, positive = [], self._of(schema.negated)
        for shape in shapes:
            is_apart = all(
                self._is_empty(both, DEPTH)
                for both in self._meet([shape], positive, schema, keyword)
            )
            ways.append(
                [shape] if is_apart else self._meet([shape], self._of(schema), schema, keyword)
            )
        return self._union(ways, schema, keyword)

    def _meet(
        self, these: list[Shape], those: list[Shape], schema: Subschema, keyword: str
    ) -> list[Shape]:
        if these is ANYTHING or those is ANYTHING:
            return meet(these, those)
        self._work += len(these) * len(those)
        self._check(0, schema, keyword)
        shapes = meet(these, those)
        if len(shapes) > 1:
            shapes = [shape for shape in shapes if not self._is_empty(shape, 1)]
        self._check(len(shapes), schema, keyword)
        return shapes

    def _union(self, ways: Iterable[list[Shape]], schema: Subschema, keyword: str) -> list[Shape]:
        shapes = [shape for way in ways for shape in way]
        self._work += len(shapes) ** 2 // 50
        self._check(0, schema, keyword)
        self._check(len(shapes := distinct(shapes)), schema, keyword)
        return shapes

    def _check(self, count: int, schema: Subschema, keyword: str) -> None:
        if count > MAX_SHAPES or self._work > MAX_WORK:
            raise schema.error(
                keyword,
                f"makes too many cases: over {MAX_SHAPES} for a value, or {MAX_WORK:,} steps",
            )

    def _is_empty(self, shape: Shape, depth: int) -> bool:
        """True only if that is certain."""
        needed: list[All] = []
        if isinstance(shape, Object):
            needed = [shape.value(key) for key in shape.required]
        elif isinstance(shape, Array):
            needed = [shape.item(i) for i in range(min(shape.least, len(shape.prefix) + 1))]
        if any(NEVER in schemas for schemas in needed):
            return True
        self._work += len(needed) // 8
        try:
            return bool(depth) and any(
                all(self._is_empty(inner, depth - 1) for inner in self.shapes(schemas))
                for schemas in needed
                if len(schemas) > 1 or depth == 1
            )
        except _Cycle:
            return False


def _check_supported(schema: Subschema, raw: dict[str, Any]) -> None:
    for keyword in filter(raw.__contains__, _REFUSED):
        raise schema.error(keyword, "is not supported: use $ref")
    for keyword, rivals in ("unevaluatedProperties", ()), ("unevaluatedItems", ("contains",)):
        if raw.get(keyword, True) not in (True, {}) and (
            found := raw.keys() & {*_IN_PLACE, *rivals}
        ):
            raise schema.error(
                keyword, f"is not supported beside {min(found)}: write the parts as one schema"
            )
