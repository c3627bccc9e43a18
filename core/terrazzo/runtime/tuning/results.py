"""Keeping what a tuning found in the cache, for later processes and later releases."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrazzo.cache import entries
from terrazzo.cache.keys import digest
from terrazzo.runtime.arguments.constants import constant_key
from terrazzo.runtime.tuning.config import Config

FORMAT = 1
_FILE = "timings.json"

#: What each config that was tried took: a number, or a list that starts with the median.
Timings = dict[Config, Any]


class StoredTimings:
    """The entry for one choice among `configs`. `conditions` is all else that the choice depends on.

    Configs are stored by position, so that they come back as the caller's own objects, hooks and all.
    """

    def __init__(self, configs: Sequence[Config], conditions: Sequence[object]) -> None:
        self._configs = configs
        settings = [sorted(config.all_kwargs().items()) for config in configs]
        self._key = digest(f"autotune {FORMAT} {conditions} {constant_key(settings)}")

    def load(self) -> Timings | None:
        entry = entries.load(self._key, _FILE)
        if entry is None:
            return None
        return {self._configs[position]: time for position, time in json.loads(entry.files[_FILE])}

    def save(self, timings: Timings) -> None:
        records = [[self._configs.index(config), time] for config, time in timings.items()]
        text = json.dumps(records, default=lambda value: value.tolist())
        entries.store(self._key, _FILE, {_FILE: text.encode()})


def fastest(timings: Timings) -> Config:
    return min(timings, key=lambda config: _median(timings[config]))


def any_ran(timings: Timings) -> bool:
    return any(_median(time) < math.inf for time in timings.values())


def _median(time: Any) -> float:
    return float(np.ravel(time)[0])
