"""The figures of the mounts that share a port, for Prometheus."""

import contextlib
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import prometheus_client
import trio
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from cachefs import meters
from cachefs.config import Config
from cachefs.control.metrics_port import SharedPort
from cachefs.control.protocol import Message

_GAUGES = {
    "capacity_bytes": "The limit of the cache.",
    "cached_bytes": "File data in the cache.",
    "used_bytes": "Room taken on the cache disk, the ledger's included.",
    "pinned_bytes": "Cached data that is open, mapped or pinned.",
    "cached_files": "Files that are wholly or partly cached.",
    "start_time_seconds": "When the daemon started, and began to count errors_total.",
    "open_handles": "Open file handles.",
    "nodes": "Files and folders held in memory.",
    "source_problem": "1 while the source hangs or fails.",
    "cache_problem": "1 while the cache disk is full or fails.",
    "peer_problem": "1 while this node cannot take part in its group.",
    "cache_is_failing": "1 while the cache disk fails, or is too full to cache anything.",
}
_COUNTERS = {
    "hits": "Reads served from the cache, apart from passed-through ones.",
    "hit_bytes": "The bytes of those reads.",
    "misses": "Reads of data that had to be fetched.",
    "miss_bytes": "The bytes of those reads.",
    "passthrough_opens": "Opens whose reads the kernel serves uncounted.",
    "source_bytes": "File data read from the source.",
    "written_bytes": "File data written to the source.",
    "peer_bytes": "File data received from peers.",
    "served_bytes": "File data sent to peers.",
    "evictions": "Files evicted to make room.",
    "own_errors": "Errors given to jobs that the source would not have given.",
    "restarts": "Times that the daemon died and was started again.",
}
_HISTOGRAMS = {
    "source_call_seconds": ("How long calls on the source took.", meters.source_calls),
    "request_seconds": ("How long requests took that the fast path left.", meters.requests),
}
# A rate needs a sample from before the first error, so these are there from the start.
_ALARMING_ERRORS = dict.fromkeys(("EIO", "ENOSPC", "EDQUOT"), 0)
_BOUNDS = [*map(str, meters.BUCKET_SECONDS), "+Inf"]


def _families() -> dict[str, Any]:
    def make(kind: Callable[..., Metric], name: str, meaning: str, *labels: str) -> None:
        families[name] = kind(f"cachefs_{name}", meaning, labels=["mountpoint", *labels])

    families: dict[str, Any] = {}
    make(GaugeMetricFamily, "up", "0 while a mount's daemon is dead or does not answer.")
    make(GaugeMetricFamily, "build_info", "1, with the daemon's version.", "version")
    make(GaugeMetricFamily, "peer_up", "1 while this node uses that node of its group.", "peer")
    make(CounterMetricFamily, "errors", "Errors given to the kernel for jobs.", "errno")
    for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, meaning in names.items():
            make(kind, name, meaning)
    for name, (meaning, _) in _HISTOGRAMS.items():
        make(HistogramMetricFamily, name, meaning)
    return families


def _label(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _add(families: dict[str, Any], figures: Message) -> None:
    """Another release's daemon may lack some figures."""
    mountpoint = [_label(figures["mountpoint"])]
    families["up"].add_metric(mountpoint, 1)
    families["build_info"].add_metric([*mountpoint, _label(figures["version"])], 1)
    for name in figures.keys() & {*_GAUGES, *_COUNTERS}:
        value = figures[name]
        families[name].add_metric(mountpoint, value if isinstance(value, int) else bool(value))
    for peer in figures.get("peers", ()):
        families["peer_up"].add_metric(
            [*mountpoint, _label(peer["address"])], peer["health"] == "up"
        )
    for code, count in (_ALARMING_ERRORS | figures["errors"]).items():
        families["errors"].add_metric([*mountpoint, _label(code)], int(count))
    for name in figures.keys() & _HISTOGRAMS.keys():
        counts = itertools.accumulate(map(int, figures[name]["counts"]))
        buckets = list(zip(_BOUNDS, counts, strict=True))
        families[name].add_metric(mountpoint, buckets, float(figures[name]["seconds"]))


class _Mounts(Collector):
    """Runs in the HTTP server's thread, at each scrape."""

    def __init__(self, port: SharedPort) -> None:
        self._port, self._token = port, trio.lowlevel.current_trio_token()

    def collect(self) -> Iterator[Metric]:
        answers, silent = trio.from_thread.run(self._port.gather, trio_token=self._token)
        families = _families()
        for figures in answers:
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                _add(families, figures)
        for mountpoint in silent:
            families["up"].add_metric([_label(os.fsdecode(mountpoint))], 0)
        yield from families.values()


def serve(
    config: Config,
    totals: Callable[[], Awaitable[Message]],
    spawn: Callable[..., None],
    insist: bool,
) -> None:
    """If another program has the port, it waits for it, or with `insist` raises UserError."""

    async def figures() -> Message:
        latencies = {name: meter.report() for name, (_, meter) in _HISTOGRAMS.items()}
        errors = {"errors": meters.errors.report(), "start_time_seconds": started}
        return await totals() | latencies | errors

    def listen() -> None:
        prometheus_client.start_http_server(number, host, registry)

    assert config.metrics
    (host, number), started = config.metrics, int(time.time())
    port = SharedPort(host, number, config.mountpoint, figures)
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Mounts(port))
    prometheus_client.ProcessCollector(registry=registry)
    port.claim(listen, insist)
    spawn(port.run, listen)
