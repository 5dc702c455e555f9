"""The workers' spans, as a collector receives them over OTLP."""

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from dunnage.cli.local.servers import free_port
from dunnage.client import Client
from tests.support.fleets import node, workload
from tests.support.live import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


async def test_a_traced_event_and_its_placement_are_spans_of_the_publishers_trace(live, monkeypatch):
    spans, port = {}, free_port()

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.update({span.name: span for scope in resource.scope_spans for span in scope.spans})
        return web.Response()

    async def has_all():
        return {"workload.observed", "workload.placed", "propose"} <= spans.keys()

    (collector := web.Application()).router.add_post("/v1/traces", collect)
    await (runner := web.AppRunner(collector)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        await live.spawn_ready("ledger scheduler")
        await live.publish(node("n1"))
        await Client(live.nats, live.name).publish(workload("w"), traceparent=f"00-{TRACE}-{PARENT}-01")
        await eventually(has_all)
    finally:
        await runner.cleanup()
    event, placement = spans["workload.observed"], spans["workload.placed"]
    assert (event.trace_id.hex(), event.parent_span_id.hex()) == (TRACE, PARENT)
    assert (placement.trace_id, placement.parent_span_id) == (event.trace_id, event.span_id)
