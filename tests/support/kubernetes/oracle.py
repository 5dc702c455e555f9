"""Asking the real kube-scheduler on which nodes each pending pod fits, without letting it place any.

An extender is shown the nodes that have passed every filter, and turns each down with a reason that names it.
So nothing is ever assumed or bound, every pod is judged on the same state, and its condition has the answer.
"""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from dunnage.cli.local.servers import HOST
from tests.support.kubernetes.api import name_of
from tests.support.kubernetes.cluster import refusal
from tests.support.live import eventually

NO_PREEMPTION = {"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}


class _Extender(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = {"NodeNames": [], "FailedNodes": {name: f"<{name}>" for name in asked["NodeNames"]}}
        with suppress(ConnectionError):  # the scheduler is killed as soon as it has judged every pod
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        """It has nothing to tell."""


@contextmanager
def _extender():
    with ThreadingHTTPServer((HOST, 0), _Extender) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            url = f"http://{HOST}:{server.server_port}"
            yield {"urlPrefix": url, "filterVerb": "filter", "nodeCacheCapable": True, "httpTimeout": "60s"}
        finally:
            server.shutdown()


async def verdicts(cluster):
    """What kube-scheduler says of each pending pod. It starts afresh, so that it has seen everything."""

    async def all_judged():
        pending = await cluster.list("Pod", fieldSelector="spec.nodeName=")
        said = {name_of(pod): refusal(pod) for pod in pending}
        return said if all(said.values()) else None

    with _extender() as extender:
        await cluster.start_scheduler(profiles=[NO_PREEMPTION], extenders=[extender])
        try:
            said = await eventually(all_judged, 100)
        finally:
            cluster.plane.scheduler.kill()
    for name, verdict in said.items():
        assert re.match(r"0/\d+ nodes are available|Scheduling is blocked", verdict), f"{name}: {verdict}"
    return said


def fitting(verdict):
    return set(re.findall(r"<(.+?)>", verdict))
