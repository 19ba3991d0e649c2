"""Runs a folder job on Ray Data, with a model in each worker."""

from __future__ import annotations

import json
import logging
import math
import os
import site
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from constrained.errors import ConstrainedError, optional_import
from constrained.labelling.job import Plan, Worker
from constrained.labelling.records import Record
from constrained.labelling.sources import Item

BATCHES_A_TASK = 2  # results come back a task at a time, and a dead worker's task is run again


class _Actor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._worker: Worker | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        """An error in the settings comes back as a row, so that the user reads it unwrapped."""
        items = [Item(*item) for task in batch["item"] for item in json.loads(task)]
        try:
            self._worker = self._worker or Worker(self._plan)
            return {"json": [json.dumps(record) for record in self._worker.records(items)]}
        except ConstrainedError as error:
            return {"json": [json.dumps(str(error))]}


def records_on_ray(plan: Plan, items: Sequence[Item], workers: int) -> Iterator[Record]:
    """Uses the running Ray, or the cluster at RAY_ADDRESS, or else starts one on loopback."""
    size = BATCHES_A_TASK * plan.batch_size
    tasks = [json.dumps(items[i : i + size]) for i in range(0, len(items), size)]
    with _connected() as ray:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        cores, gpus = share_of([n["Resources"] for n in ray.nodes() if n["Alive"]], workers)
        rows = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Actor,
            fn_constructor_args=(plan,),
            compute=ray.data.ActorPoolStrategy(size=workers),
            batch_size=None,
            num_cpus=cores,
            num_gpus=gpus,
        )
        for batch in rows.iter_batches(batch_size=None, prefetch_batches=0):
            for record in map(json.loads, batch["json"]):
                if isinstance(record, str):
                    raise ConstrainedError(record)
                yield record


def share_of(nodes: Sequence[Mapping[str, float]], workers: int) -> tuple[int, float]:
    """The most cores and GPU that each worker can have. None spans two machines, or two GPUs."""
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    per_gpu = math.ceil(workers / gpus) if gpus else 0
    machines = [  # each one's cores, and the workers that its GPUs have room for
        (int(node.get("CPU", 0)), int(node.get("GPU", 0)) * per_gpu if gpus else workers)
        for node in nodes
    ]
    counts = range(max(cores for cores, _ in machines), 0, -1)
    fitting = (n for n in counts if sum(min(c // n, room) for c, room in machines) >= workers)
    return next(fitting, 0), 10_000 // per_gpu / 10_000 if gpus else 0  # Ray counts in these steps


@contextmanager
def _connected() -> Iterator[Any]:
    is_local = not os.environ.get("RAY_ADDRESS")
    settings = {"RAY_USAGE_STATS_ENABLED": "0"}
    if is_local:
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name: loopback only
    with _environment(settings), TemporaryDirectory() as home:
        ray = optional_import("ray", "ray")
        optional_import("ray.data", "ray")
        if ray.is_initialized():
            yield ray
            return
        if is_local:
            # Even with usage reports off, a new Ray asks the clouds' metadata addresses where it
            # runs, unless it finds this file. So it gets a home of its own, with our caches.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            caches = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
            places = {"HOME": home, "XDG_CACHE_HOME": caches, "PYTHONUSERBASE": site.getuserbase()}
            with _environment(places):
                ray.init("local", include_dashboard=False, logging_level="error")
        else:
            ray.init(logging_level="error")
        try:
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
