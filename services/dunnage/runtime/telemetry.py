"""Logs and Prometheus metrics. Here no label holds the name of a node or workload."""

import logging
import sys

import structlog
from prometheus_client import Counter, Gauge, Histogram

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()

FACTS = Counter("dunnage_facts", "Facts that this ledger logged.", ["fleet", "type"])
DEAD_LETTERS = Counter("dunnage_dead_letters", "Events that this ledger rejected.", ["fleet"])
PROPOSALS = Counter("dunnage_proposals", "Proposals that a worker sent.", ["fleet", "worker", "outcome"])
OFFERS = Counter("dunnage_offers", "Requests from another scheduler.", ["fleet", "outcome"])
PLANNING = Histogram("dunnage_planning_seconds", "The time of one planning pass.", ["fleet", "worker"])
LEADING = Gauge("dunnage_leading", "1 while this process holds a worker's lease.", ["fleet", "worker"])
REVISION = Gauge("dunnage_mirror_revision", "The revision that this process has folded.", ["fleet"])


def configure_logging(level: int) -> None:
    """Log to standard error: for people on a terminal, and as JSON lines otherwise."""
    renderer: structlog.typing.Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    logging.basicConfig(level=logging.WARNING)
    # nats-py causes this whenever a server ends a TLS connection.
    logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))
