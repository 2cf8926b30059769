"""Metrics and the access log. No label or field holds a caller's text, so none can leak it or grow without bound."""

import logging
from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from logparity_contract.clauses import CLAUSE_OF_REPAIR, Repair
from logparity_contract.errors import Unsupported
from logparity_proxy.models.source import Cause, Outcome
from logparity_proxy.web.cancellation import CLIENT_LEFT_STATUS
from logparity_proxy.web.context import RequestContext
from logparity_proxy.web.passing import PassedRoute
from logparity_proxy.web.responses import NO_REPAIRS

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_NATS = (0.0001, 0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_log = logging.getLogger("logparity.access")


class Metrics:
    """With `shared_folder`, where all workers keep their values, any of them reports the sums."""

    def __init__(self, shared_folder: str | None = None) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"logparity_{name}", meaning, labels, registry=registry).labels)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"logparity_{name}", meaning, registry=registry, multiprocess_mode="livesum")

        self.in_flight = gauge("requests_in_flight", "Requests that hold a slot")
        self.queued = gauge("requests_queued", "Requests that upload their body or wait for a slot")
        self.memory_budget = gauge("memory_budget_bytes", "The part of --max-memory that requests may have")
        self.memory_reserved = gauge("memory_reserved_bytes", "The memory that requests have reserved")
        self._without_tokenizer = gauge(
            "models_without_tokenizer", "Models that serve only plain text, for lack of one"
        )
        self._requests = counter("requests", "Finished requests", "route", "status")
        self._errors = counter("errors", "Failed requests, also streams that had begun with status 200", "code")
        self._repairs = counter("repairs", "Repairs planned for replies", "repair", "clause")
        self._refusals = counter("refusals", "Requests that the backend cannot serve exactly", "clause")
        self._inexact = counter("inexact", "Replies sent with a clause flagged as missed", "clause")
        self._calls = counter("upstream_calls", "Upstream calls made for requests", "route")
        self._extra_calls = counter("extra_upstream_calls", "Upstream calls beyond each request's first", "route")
        self._reprobes = counter("reprobes", "Times that the upstream was probed again", "cause")
        self._canaries = counter("canaries", "Canary requests, by whether they showed the profile to hold", "outcome")
        self._audits = counter("audits", "Replies that were drawn to be scored again", "outcome")
        for outcome in Outcome:  # an alert sees an increase only from a value that it has seen
            self._canaries(outcome)
            self._audits(outcome)
        meaning = "Requests that paid for safety because the profile was unverified"
        self._unverified = Counter("logparity_requests_in_doubt", meaning, registry=registry)
        meaning = "An audit's mean difference from the values that were sent, in nats"
        self._differences = Histogram("logparity_audit_difference", meaning, buckets=_NATS, registry=registry)
        meaning = "From a request's headers to its last byte"
        seconds = Histogram("logparity_request_seconds", meaning, ["route"], buckets=_SECONDS, registry=registry)
        self._seconds = cache(seconds.labels)
        if shared_folder is not None:
            self._registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(self._registry, shared_folder)  # type: ignore[no-untyped-call]

    def as_text(self) -> bytes:
        return generate_latest(self._registry)

    def reprobed(self, cause: Cause) -> None:
        self._reprobes(cause).inc()

    def read_canary(self, outcome: Outcome) -> None:
        self._canaries(outcome).inc()

    def audited(self, outcome: Outcome, difference: float | None = None) -> None:
        self._audits(outcome).inc()
        if difference is not None:
            self._differences.observe(difference)

    def served_unverified(self) -> None:
        self._unverified.inc()

    def lacks_tokenizer(self, change: int) -> None:
        self._without_tokenizer.inc(change)

    def record(self, context: RequestContext, seconds: float) -> None:
        """Counts a request that has ended, and writes its line of the access log."""
        route = "other" if context.route is None else context.route.path.partition("{")[0]
        route = "pass-through" if isinstance(context.route, PassedRoute) else route
        status, calls = context.status or CLIENT_LEFT_STATUS, context.caller.calls
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)
        if calls:
            self._calls(route).inc(calls)
        if calls > 1:
            self._extra_calls(route).inc(calls - 1)
        outcome = self._count_outcome(context)

        if _log.isEnabledFor(logging.INFO):
            fields = {"request_id": context.id, "route": route, "status": status}
            fields |= {"seconds": round(seconds, 4), "upstream_calls": calls, **outcome}
            # Built by hand, because `info` searches the stack for its caller.
            _log.handle(_log.makeRecord(_log.name, logging.INFO, "", 0, "request", (), None, extra={"fields": fields}))

    def _count_outcome(self, context: RequestContext) -> dict[str, object]:
        """Returns what it counted, as fields for the log."""
        error, inexact = context.error, context.caller.inexact
        fields: dict[str, object] = {}
        if context.repairs and context.repairs != NO_REPAIRS:
            fields["repairs"] = context.repairs
            for repair in context.repairs.split(", "):
                self._repairs(repair, CLAUSE_OF_REPAIR[Repair(repair)]).inc()
        if error is not None:
            fields["error"] = code = error.code or "other"
            self._errors(code).inc()
            if isinstance(error, Unsupported):
                fields["clause"] = error.clause
                self._refusals(error.clause).inc()
        elif inexact:
            fields["inexact"] = [clause.value for clause in inexact]
            for clause in inexact:
                self._inexact(clause).inc()
        return fields
