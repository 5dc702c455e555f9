"""OpenTelemetry's spans. They are made only if the environment names an exporter's endpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_tracer: "Tracer | None" = None


def is_configured() -> bool:
    is_off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return (
        any(map(os.environ.get, _ENDPOINTS))
        and not is_off
        and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
    )


@contextmanager
def exporting_spans() -> Iterator[None]:
    """Send spans over OTLP and HTTP, as OpenTelemetry's own variables say. This needs the extra `otel`."""
    global _tracer
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME", "dunnage")
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("dunnage")
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


@contextmanager
def span(name: str, parent: str | None = None, **attributes: str | int) -> Iterator[str | None]:
    """Yield the `traceparent` for whatever the block causes. Without an exporter, that is `parent`."""
    if _tracer is None:
        yield parent
        return
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, carrier = TraceContextTextMapPropagator(), dict[str, str]()
    context = propagator.extract({"traceparent": parent} if parent else {})
    named = {f"dunnage.{key}": value for key, value in attributes.items()}
    with _tracer.start_as_current_span(name, context, attributes=named):
        propagator.inject(carrier)
        yield carrier.get("traceparent")
