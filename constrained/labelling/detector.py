"""From pictures to detections: the prompt, the grammar, the decoding and the parsing."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from typing import Any, NamedTuple

from constrained.automaton.automaton import Automaton
from constrained.automaton.result import Result
from constrained.automaton.thinking import DEFAULT_THINKING, TAG, opens_thinking, thinking_room
from constrained.boxes.detections import Detections
from constrained.boxes.facts import TASKS
from constrained.boxes.formats import LABEL, Format, format_for_model, format_names, load_format
from constrained.boxes.geometry import MAX_CHAIN
from constrained.boxes.labels import label_list
from constrained.boxes.language import box_grammar
from constrained.boxes.parsing import Size, parse_boxes
from constrained.engine.calls import check_options, raise_first
from constrained.engine.engine import Engine
from constrained.engine.request import Request, room_for
from constrained.errors import InputError
from constrained.models.model import Model
from constrained.pictures import Picture, open_picture
from constrained.sampling.settings import Sampling

BUDGETED_BOXES = 300
LABEL_ROOM, LONGEST_LABEL = 64, 1000  # characters: beside the labels asked for, and without any


class _Question(NamedTuple):
    prompt: str
    labels: list[str] | None


@dataclass
class Detector:
    """What to ask a model about a picture. `detect` explains the settings."""

    model: Model
    _: KW_ONLY
    labels: Iterable[str] | None = None
    task: str | None = None
    prompt: str | None = None
    format: str | PathLike[str] | None = None
    kinds: Iterable[str] | None = None
    max_boxes: int | None = None
    allow_absent: bool = True
    stop_runaways: bool = True
    max_chain: int = MAX_CHAIN
    max_tokens: int | None = None
    sampling: Sampling | None = None
    mode: str | None = None
    tolerance: int = 0
    after: str | None = None
    max_thinking: int | None = None

    def __post_init__(self) -> None:
        self._format = self._find_format()
        self.labels = None if self.labels is None else label_list(self.labels)
        for label in self.labels or ():
            self._format.write_label(label)
        self._questions = self._ask_about(self.labels)
        self.kinds = [self.kinds] if isinstance(self.kinds, str) else list(self.kinds or ())
        self._mode = self.mode or ("hybrid" if self.model.blocks and not self.after else "slow")
        self._automaton = self._compile(self.allow_absent)
        self._budget = self._default_budget() if self.max_tokens is None else self.max_tokens
        first = self._request("", self._budget, self.after)
        first.start(self.model)  # a bad setting is no picture's fault

    def _find_format(self) -> Format:
        kind = getattr(self.model, "model_type", None)
        name = self.format or format_for_model(kind, self.model.vocabulary.special)
        if not name and self.prompt is None:
            raise InputError(
                f"it is not known how {f'a {kind}' if kind else 'this'} model writes boxes: pass "
                f"`format` (--format), one of {', '.join(format_names())} or a file of your own"
            )
        return load_format(name or "locate_anything")

    def _ask_about(self, labels: list[str] | None) -> list[_Question]:
        """One prompt for all labels where the task takes a list, and else one for each."""
        if self.task not in (None, *TASKS):
            raise InputError(f"there is no task {self.task!r}, only: {', '.join(TASKS)}")
        if self.prompt is not None:
            return [_Question(self.prompt, labels)]
        facts, name = self._format.facts, self._format.name
        usual = [t for t in ("categories", "matches", "phrase") if t in facts.prompts]
        task = self.task or (usual[0] if labels and usual else "all")
        if task not in facts.prompts:
            if not self.task:
                raise InputError(
                    f"the {name} format needs {'' if labels else 'labels or '}a prompt"
                )
            raise InputError(f"{name} has no task {task!r}, only: {', '.join(facts.prompts)}")
        template = facts.prompts[task]
        if "{}" not in template:
            return [_Question(template, labels)]
        if not labels:
            raise InputError(f"the task {task!r} needs labels or a phrase")
        for label in labels:
            if tags := self.model.vocabulary.special.keys() & re.findall(r"<[^<>]+>", label):
                raise InputError(f"the label {label!r} holds the model's tag {tags.pop()}")
        if task == "categories" and facts.join is not None:
            return [_Question(template.replace("{}", facts.join.join(labels)), labels)]
        return [_Question(template.replace("{}", label), [label]) for label in labels]

    def _compile(self, allow_absent: bool) -> Automaton:
        """Labels are left free, and matched afterwards. A mask would turn a sofa into a cat."""
        grammar = box_grammar(
            self._format.lenient,
            kinds=self.kinds or ["point" if self.task == "point" else "box"],
            max_boxes=self.max_boxes,
            allow_absent=allow_absent,
            stop_runaways=self.stop_runaways,
            max_chain=self.max_chain,
        )
        # A model that has lost its way never ends a label. Blocks cannot keep such a count.
        if self._mode == "slow" and (label := grammar.terminals.get(LABEL)):
            asked = max(map(len, map(self._format.write_label, self.labels or ())), default=0)
            longest = LABEL_ROOM + 2 * asked if asked else LONGEST_LABEL
            grammar = grammar.with_terminals({LABEL: label._replace(longest=longest)})
        return Automaton(grammar, self.model.vocabulary)

    def _default_budget(self) -> int:
        """A box with its layout takes up to twice the tokens of the shortest answer with one."""
        label = max((len(label.encode()) for label in self.labels or ()), default=16)
        return BUDGETED_BOXES * (2 * self._compile(allow_absent=False).least_budget() + label)

    def _request(self, prompt: Any, budget: int, tag: str | None) -> Request:
        room = thinking_room(budget) if self.max_thinking is None else self.max_thinking
        return Request(
            prompt,
            self._automaton.grammar.after(tag, room) if tag else self._automaton,
            max_tokens=budget,
            sampling=self.sampling,
            mode="slow" if tag and not self.mode else self._mode,
            tolerance=self.tolerance,
            draw_coordinates=False,
        )

    def ask(self, picture: Picture) -> _Inquiry:
        image = open_picture(picture)
        prompts = [self.model.encode(question.prompt, [image]) for question in self._questions]
        requests = []
        for prompt in prompts:
            tag = self.after or (TAG if opens_thinking(self.model.vocabulary, prompt.ids) else None)
            wanted = self._budget + ((self.max_thinking or DEFAULT_THINKING) if tag else 0)
            budget = self.max_tokens or min(wanted, room_for(self.model, prompt))
            requests.append(self._request(prompt, budget, tag))
        return _Inquiry(self, requests, image.size, prompts[0].model_size, {})

    def read(self, results: Sequence[Result], size: Size, model_size: Size | None) -> Detections:
        parts = []
        for (_, labels), result in zip(self._questions, results, strict=True):
            found = parse_boxes(
                result,
                self._format,
                size=size,
                model_size=model_size,
                labels=labels,
                stop_runaways=self.stop_runaways,
                max_chain=self.max_chain,
            )
            parts.append(_with_asked_labels(found, labels) if labels else found)
        return Detections.joined(parts)


class _Inquiry(NamedTuple):
    """One picture's requests, and their results so far."""

    detector: Detector
    requests: list[Request]
    size: Size
    model_size: Size | None
    results: dict[int, Result]

    def outcome(self) -> Detections | Exception:
        results = [result for _, result in sorted(self.results.items())]
        error = next((result.error for result in results if result.error), None)
        return error or self.detector.read(results, self.size, self.model_size)


def _with_asked_labels(found: Detections, labels: list[str]) -> Detections:
    """An element with no label of its own answers the question as it was put."""
    if found.absent == [None] and not len(found) + len(found.points):
        found.absent = [*labels]
    if len(labels) == 1:
        found.labels = [labels[0]] * len(found)
        found.point_labels = [labels[0]] * len(found.points)
        found.absent = [] if len(found) + len(found.points) else [*labels] * bool(found.absent)
    return found


def detect_each(
    model: Model, work: Iterable[tuple[Hashable, Detector, Picture]], batch_size: int
) -> Iterator[tuple[Any, Detections | Exception]]:
    """Each key with its outcome, as they end. A picture is opened only when there is room."""
    running: dict[Hashable, _Inquiry] = {}
    failed: list[tuple[Hashable, Exception]] = []

    def requests() -> Iterator[Request]:
        for key, detector, picture in work:
            try:
                inquiry = running[key] = detector.ask(picture)
            except Exception as error:  # a model's processor can refuse a picture in many ways
                failed.append((key, error))
                continue
            yield from (replace(request, id=(key, i)) for i, request in enumerate(inquiry.requests))

    for result in Engine(model, batch_size=batch_size).run(requests()):
        assert isinstance(result.id, tuple)
        key, number = result.id
        inquiry = running[key]
        inquiry.results[number] = result
        if len(inquiry.results) == len(inquiry.requests):
            yield key, running.pop(key).outcome()
        yield from failed
        failed.clear()
    yield from failed


def detect(
    model: Model, images: Picture | Iterable[Picture], *, batch_size: int = 8, **settings: Any
) -> list[Detections]:
    """One Detections for each picture: a path, a Pillow image or an RGB array.

    - `labels`: the categories or phrases to look for, and the only labels that can come back. A
      box that the model gives another is a problem.
    - `task`: which of the format's prompts to use. `prompt` replaces it, and is sent as it is.
    - `format`: a name or a path. By default it follows the model's type.
    - `kinds`, `max_boxes`, `allow_absent`, `stop_runaways`, `max_chain`: as in `box_grammar`.
      The task "point" gives points, and the others give boxes.
    - `max_tokens`: enough for 300 boxes by default, or what the model's context leaves.
    - `sampling`, `mode`, `tolerance`: as in a Request. A model that drafts blocks runs "hybrid".
      Whatever `sampling` says, a box takes its likeliest coordinates.
    - `after`, `max_thinking`: the model thinks first, up to this tag and for so many tokens. If the
      chat template opens a thinking block, that happens unasked.

    If a picture fails the others still finish. The error carries them as `results`, with None
    for each that failed.
    """
    check_options(detect, settings, Detector)
    detector = Detector(model, **settings)
    is_one = not isinstance(images, Iterable) or isinstance(images, str)
    pictures: Any = [images] if is_one or getattr(images, "ndim", 4) < 4 else images
    work = ((i, detector, picture) for i, picture in enumerate(pictures))
    outcomes: dict[int, Any] = {}
    try:
        outcomes.update(detect_each(model, work, batch_size))
    except KeyboardInterrupt as interrupt:
        raise_first([interrupt], _found(outcomes))
    errors = [o if isinstance(o, Exception) else None for _, o in sorted(outcomes.items())]
    raise_first(errors, _found(outcomes))
    return _found(outcomes)


def _found(outcomes: dict[int, Any]) -> list[Any]:
    listed = map(outcomes.get, range(max(outcomes, default=-1) + 1))
    return [outcome if isinstance(outcome, Detections) else None for outcome in listed]
