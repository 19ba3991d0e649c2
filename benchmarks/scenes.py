"""The block modes on the small trained model, beside the official decoder."""

import random
from itertools import product

import torch

from benchmarks.harness import heading, row
from benchmarks.official import Official
from benchmarks.scene_model import COUNTS, NOISES, VOCABULARY, Scene, trained_model
from constrained import PrefixCache, Sampling, box_grammar, generate, parse_boxes
from constrained.boxes.geometry import overlap
from constrained.engine.request import MODES

BUDGET = 300
SCENES = {"sparse": 300, "dense": 80}


def held_out(density, noise, count):
    rng = random.Random(f"held out, {density}")
    return [Scene.draw(rng, rng.randint(*COUNTS[density]), NOISES[noise]) for _ in range(count)]


def f1(scenes, results, least=0.5):
    """A box is right if it has an unmatched object's label, and overlaps it by `least`."""
    right = total = 0
    for scene, result in zip(scenes, results, strict=True):
        found, left = parse_boxes(result), list(scene.objects)
        total += len(found) + len(left)
        for label, box in zip(found.labels, found.xyxy.tolist(), strict=True):
            matches = [o for o in left if o[0] == label and overlap(o[1], box, edge=0) >= least]
            if matches:
                left.remove(matches[0])
                right += 1
    return 2 * right / total if total else 1.0


def passes_per_box(scenes, results):
    return sum(result.passes for result in results) / sum(len(scene.objects) for scene in scenes)


def decode(model, scenes, mode, tolerance=0, **settings):
    prompts, grammar = [scene.prompt for scene in scenes], box_grammar(kinds=["box"])
    sampling = [Sampling(**settings, seed=sum(prompt)) for prompt in prompts] if settings else None
    options = {"mode": mode, "tolerance": tolerance, "sampling": sampling}
    options["draw_coordinates"] = False  # as in detect
    return generate(model, prompts, grammar, max_tokens=BUDGET, **options)


def _table(options, kinds, **settings):
    names = "F1 at IoU 0.5", "at 0.9", "Invalid", "Runaways", "Passes a box", "Equal to slow"
    heading("Scenes", "Decoder", *names)
    model, loose = trained_model(), box_grammar(stop_runaways=False)
    torch.manual_seed(0)
    for density, noise in kinds:
        scenes = held_out(density, noise, SCENES[density])
        runs = {mode: decode(model, scenes, mode, **settings) for mode in MODES}
        if noise == "noisy":
            runs["verified, tolerance 3"] = decode(model, scenes, "verified", 3, **settings)
        for mode in MODES[:3] if options.official else ():
            official, cache = Official(options.official, VOCABULARY), PrefixCache(model)
            prompts = (model.encode(scene.prompt) for scene in scenes)
            answers = (official.answer(cache, p, mode, BUDGET, **settings) for p in prompts)
            runs[f"official {mode}"] = list(answers)
        for name, results in runs.items():
            invalid = sum(not r.finish_reason or not loose.accepts(r.text) for r in results)
            runaways = sum(r.finish_reason != "stop" for r in results)
            same = sum(a.tokens == b.tokens for a, b in zip(results, runs["slow"], strict=True))
            scores = (f"{f1(scenes, results, iou):.3f}" for iou in (0.5, 0.9))
            cost = f"{passes_per_box(scenes, results):.2f}"
            row(f"{len(scenes)} {density}, {noise}", name, *scores, invalid, runaways, cost, same)


def greedy(options):
    """Held-out scenes, greedy"""
    _table(options, product(COUNTS, NOISES))


def sampled(options):
    """Held-out scenes, at temperature 0.7 and top-p 0.9"""
    _table(options, product(COUNTS, ["noisy"]), temperature=0.7, top_p=0.9)


MEASURES = greedy, sampled
