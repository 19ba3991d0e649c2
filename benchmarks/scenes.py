"""The block modes on the small trained model, beside the official decoder."""

import random
from itertools import product

from benchmarks.harness import heading, row
from benchmarks.official import Official
from benchmarks.scene_model import COUNTS, NOISES, VOCABULARY, Scene, trained_model
from constrained import PrefixCache, box_grammar, generate, parse_boxes
from constrained.boxes.geometry import overlap

BUDGET = 300
SCENES = {"sparse": 300, "dense": 80}


def held_out(density, noise, count):
    rng = random.Random(f"held out, {density}")
    return [Scene.draw(rng, rng.randint(*COUNTS[density]), NOISES[noise]) for _ in range(count)]


def f1(scenes, results):
    """A box is right if it has an unmatched object's label, and overlaps it by half."""
    right = total = 0
    for scene, result in zip(scenes, results, strict=True):
        found, left = parse_boxes(result), list(scene.objects)
        total += len(found) + len(left)
        for label, box in zip(found.labels, found.xyxy.tolist(), strict=True):
            matches = [o for o in left if o[0] == label and overlap(o[1], box, edge=0) >= 0.5]
            if matches:
                left.remove(matches[0])
                right += 1
    return 2 * right / total


def passes_per_box(scenes, results):
    return sum(result.passes for result in results) / sum(len(scene.objects) for scene in scenes)


def decode(model, scenes, mode, **options):
    prompts, grammar = [scene.prompt for scene in scenes], box_grammar(kinds=["box"])
    return generate(model, prompts, grammar, max_tokens=BUDGET, mode=mode, **options)


def modes(options):
    """Held-out scenes, greedy"""
    heading("Scenes", "Decoder", "F1", "Invalid", "Runaways", "Passes a box", "Equal to slow")
    model, loose = trained_model(), box_grammar(stop_runaways=False)
    for density, noise in product(COUNTS, NOISES):
        scenes = held_out(density, noise, SCENES[density])
        runs = {
            mode: decode(model, scenes, mode) for mode in ("slow", "fast", "hybrid", "verified")
        }
        runs["verified, tolerance 3"] = decode(model, scenes, "verified", tolerance=3)
        for mode in ("slow", "fast", "hybrid") if options.official else ():
            official, cache = Official(options.official, VOCABULARY), PrefixCache(model)
            prompts = (model.encode(scene.prompt) for scene in scenes)
            runs[f"official {mode}"] = [official.answer(cache, p, mode, BUDGET) for p in prompts]
        for name, results in runs.items():
            invalid = sum(not r.finish_reason or not loose.accepts(r.text) for r in results)
            runaways = sum(r.finish_reason != "stop" for r in results)
            same = sum(a.tokens == b.tokens for a, b in zip(results, runs["slow"], strict=True))
            figures = f"{f1(scenes, results):.3f}", invalid, runaways
            cost = f"{passes_per_box(scenes, results):.2f}"
            row(f"{len(scenes)} {density}, {noise}", name, *figures, cost, same)


MEASURES = (modes,)
