"""From pictures to detections: the prompt, the grammar, the decoding and the parsing."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from constrained.automaton.automaton import Automaton
from constrained.automaton.result import Result
from constrained.boxes.detections import Detections
from constrained.boxes.facts import TASKS
from constrained.boxes.formats import format_for_model, load_format
from constrained.boxes.language import box_grammar, label_list
from constrained.boxes.parsing import Size, parse_boxes
from constrained.decoding.engine import Engine, raise_first
from constrained.decoding.request import Request, room_for
from constrained.errors import InputError
from constrained.models.model import Model
from constrained.sampling.settings import Sampling

if TYPE_CHECKING:
    from constrained.pictures import Picture

MAX_TOKENS = 2048


class _Question(NamedTuple):
    prompt: str
    labels: list[str] | None
    automaton: Automaton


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
    max_tokens: int | None = None
    sampling: Sampling | None = None
    mode: str | None = None
    tolerance: int = 0

    def __post_init__(self) -> None:
        named = self.format or format_for_model(getattr(self.model, "model_type", ""))
        self._format = load_format(named or "locate_anything")
        self.labels = None if self.labels is None else label_list(self.labels)
        self.questions = [self._question(*pair) for pair in self._prompts(self.labels)]
        self._mode = self.mode or ("hybrid" if self.model.blocks else "slow")
        for question in self.questions:  # so that a bad setting is not blamed on each picture
            self._request(question, "", self.max_tokens or MAX_TOKENS).start(self.model)

    def _prompts(self, labels: list[str] | None) -> list[tuple[str, list[str] | None]]:
        """One prompt for all labels where the task takes a list, and else one for each."""
        if self.task not in (None, *TASKS):
            raise InputError(f"there is no task {self.task!r}, only: {', '.join(TASKS)}")
        if self.prompt is not None:
            return [(self.prompt, labels)]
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
            return [(template, labels)]
        if not labels:
            raise InputError(f"the task {task!r} needs labels or a phrase")
        for label in labels:
            self._format.write_label(label)
            if tags := self.model.vocabulary.special.keys() & re.findall(r"<[^<>]+>", label):
                raise InputError(f"the label {label!r} holds the model's tag {tags.pop()}")
        if task == "categories" and facts.join is not None:
            return [(template.replace("{}", facts.join.join(labels)), labels)]
        return [(template.replace("{}", label), [label]) for label in labels]

    def _question(self, prompt: str, labels: list[str] | None) -> _Question:
        grammar = box_grammar(
            self._format,
            labels=labels,
            kinds=self.kinds or ["point" if self.task == "point" else "box"],
            max_boxes=self.max_boxes,
            allow_absent=self.allow_absent,
            stop_runaways=self.stop_runaways,
        )
        return _Question(prompt, labels, Automaton(grammar, self.model.vocabulary))

    def _request(self, question: _Question, prompt: Any, budget: int) -> Request:
        return Request(
            prompt,
            question.automaton,
            max_tokens=budget if self.max_tokens is None else self.max_tokens,
            sampling=self.sampling,
            mode=self._mode,
            tolerance=self.tolerance,
        )

    def ask(self, picture: Picture) -> _Inquiry:
        from constrained.pictures import open_picture

        image = open_picture(picture)
        prompts = [self.model.encode(question.prompt, [image]) for question in self.questions]
        requests = [
            self._request(question, prompt, min(MAX_TOKENS, room_for(self.model, prompt)))
            for question, prompt in zip(self.questions, prompts, strict=True)
        ]
        return _Inquiry(self, requests, image.size, prompts[0].model_size, {})

    def read(self, results: Sequence[Result], size: Size, model_size: Size | None) -> Detections:
        parts = []
        for (_, labels, _), result in zip(self.questions, results, strict=True):
            found = parse_boxes(
                result,
                self._format,
                size=size,
                model_size=model_size,
                labels=labels,
                stop_runaways=self.stop_runaways,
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

    - `labels`: the categories or phrases to look for, and the only labels that can come back.
    - `task`: which of the format's prompts to use. `prompt` replaces it, and is sent as it is.
    - `format`: a name or a path. By default it follows the model's type.
    - `kinds`, `max_boxes`, `allow_absent`, `stop_runaways`: as in `box_grammar`. The task
      "point" gives points, and the others give boxes.
    - `max_tokens`: 2,048 by default, or what the model's context leaves.
    - `sampling`, `mode`, `tolerance`: as in a Request. A model that drafts blocks runs "hybrid".

    If a picture fails the others still finish. The error carries them as `results`, with None
    for each that failed.
    """
    detector = Detector(model, **settings)
    is_one = not isinstance(images, Iterable) or isinstance(images, str)
    pictures: Any = [images] if is_one or getattr(images, "ndim", 4) < 4 else images
    work = ((i, detector, picture) for i, picture in enumerate(pictures))
    outcomes = [outcome for _, outcome in sorted(detect_each(model, work, batch_size))]
    found = [outcome for outcome in outcomes if isinstance(outcome, Detections)]
    if len(found) < len(outcomes):
        errors = [o if isinstance(o, Exception) else None for o in outcomes]
        raise_first(errors, [None if e else o for e, o in zip(errors, outcomes, strict=True)])
    return found
