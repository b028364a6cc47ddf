"""Choosing which of a test's parameter combinations run, and in what order.

Nearly all of the suite's time goes to compiling, and each combination compiles something new.
"""

import collections
import itertools
import math
import re
import zlib

_TARGET = re.compile(r"(jax|torch)-(portable|interpreter|cuda)|interpreter")
_KINDS = {"cpu", "jax", "torch", "interpreter", "cuda"}


def _get_parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_target(value):
    return isinstance(value, str) and _TARGET.fullmatch(value)


def _get_target(item):
    """Such as "jax-portable", or "" for a test that takes no framework fixture."""
    return next(filter(_is_target, _get_parameters(item).values()), "")


def _get_values(item):
    return [(name, repr(v)) for name, v in _get_parameters(item).items() if not _is_target(v)]


def _get_coverage(item):
    """What `item` covers: its parameter values, and its contract cases' families by target."""
    families = (v.family for v in _get_parameters(item).values() if hasattr(v, "family"))
    return {*_get_values(item), *((_get_target(item), family) for family in families)}


def _get_sampling_interval(item):
    """The n for which the `sampled` marker runs one in n combinations on the item's target."""
    marker = item.get_closest_marker("sampled")
    intervals = marker.kwargs if marker else {}
    if unknown := intervals.keys() - _KINDS:
        raise ValueError(f"{item.nodeid}: sampled() takes {sorted(_KINDS)}, got {sorted(unknown)}")
    if item.get_closest_marker("cuda"):
        return intervals.get("cuda", 1)
    kind = _get_target(item).removesuffix("-portable").rpartition("-")[2]
    return intervals.get(kind, intervals.get("cpu", 1)) * _get_cost_factor(item)


def _get_cost_factor(item):
    """The factor by which `costly` shrinks a sample without a GPU, even if that omits values."""
    marker = item.get_closest_marker("costly")
    return marker.args[0] if marker and not item.get_closest_marker("cuda") else 1


def _group_by(items, key):
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _select_items(items, once):
    """Select greedily from one test's combinations: each time, the least redundant one."""
    coverage = {item: _get_coverage(item) for item in items}
    features = {}
    for item in items:
        values = _get_values(item)
        pairs = itertools.combinations([_get_target(item), *values], 2)
        features[item] = [tuple(values)], values, list(pairs)
    selected, covered, seen = set(), set(), collections.Counter()

    def select_next(candidates):
        def get_redundancy(item):
            return -len(coverage[item] - covered), *(
                sum(seen[t] for t in group) for group in features[item]
            )

        item = min((item for item in candidates if item not in selected), key=get_redundancy)
        selected.add(item)
        covered.update(coverage[item])
        seen.update(itertools.chain(*features[item]))

    for group in sorted(
        _group_by(items, _get_target), key=lambda group: _get_sampling_interval(group[0])
    ):
        for _ in range(1 if once else math.ceil(len(group) / _get_sampling_interval(group[0]))):
            select_next(group)
    while (
        not once
        and _get_cost_factor(items[0]) == 1
        and any(required - covered for required in coverage.values())
    ):
        select_next(items)
    return selected


def _reduce_for_other_versions(items):
    """The share of one test's sample, `items`, that runs under `--grid once` without a GPU."""
    if marker := items[0].get_closest_marker("versions"):
        interval = marker.args[0] if marker.args else 1
    else:  # one item for each target, so the tests take turns among the frameworks
        interval = len(items)
    offset = zlib.crc32(items[0].originalname.encode()) % min(interval, len(items))
    return items[offset::interval]


def sample_items(items, once=False):
    """The items that run. With `once`, one for each test, unless it is marked `versions`.

    A test that needs a GPU runs once for each target.
    """
    selected = set()
    get_test_key = lambda item: (item.nodeid.partition("[")[0], not item.get_closest_marker("cuda"))
    for group in _group_by(items, get_test_key):
        runs_once = once and not group[0].get_closest_marker("versions")
        runs_all = not (
            runs_once or group[0].get_closest_marker("sampled") or _get_cost_factor(group[0]) > 1
        )
        sample = set(group) if runs_all else _select_items(group, runs_once)
        if once and not group[0].get_closest_marker("cuda"):
            sample = _reduce_for_other_versions([item for item in group if item in sample])
        selected.update(sample)
    return [item for item in items if item in selected]


def order_items(items, workers):
    """The order for `--dist worksteal`, which starts each worker on an equal slice of `items`.

    Each slice begins with its share of the `long` tests, so that none starts when the others end.
    """
    long = [item for item in items if item.get_closest_marker("long")]
    rest = [item for item in items if not item.get_closest_marker("long")]
    start = 0
    for worker in range(workers):
        rest[start:start] = long[worker::workers]
        start += (len(items) - start) // (workers - worker)
    return rest
