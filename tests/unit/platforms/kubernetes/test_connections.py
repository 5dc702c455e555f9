"""When a connection keeps its socket, against a scripted server."""

import asyncio
import gzip
import ssl
from math import inf

import pytest

from dunnage.platforms.kubernetes.access.connections import NotConnected, Pool, Request
from dunnage.platforms.kubernetes.access.credentials import Credential
from dunnage.runtime.base.tasks import Interrupted
from tests.support.live import eventually

HANG_UP, TLS = None, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def ok(body, headers=b""):
    return b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b" % (headers, len(body), body)


class Server:
    """Gives each request the next of its `answers`, and notes on which socket it came."""

    def __init__(self):
        self.answers, self.requests, self.sockets, self.pool = [], [], [], Pool()

    async def serve(self, reader, writer):
        self.sockets.append(writer)
        while line := await reader.readline():
            await reader.readuntil(b"\r\n\r\n")
            self.requests.append((self.sockets.index(writer), line.decode().removesuffix(" HTTP/1.1\r\n")))
            if (answer := self.answers.pop(0)) is HANG_UP:
                break
            writer.write(answer)
        writer.close()

    async def ask(self, method="GET", query={}, **options):  # noqa: B006
        async with self.pool.connection(self.credential) as connection:
            response = await connection.send(self.credential, Request(method, "/pods", query), **options)
            return await response.content.read()

    def sockets_used(self):
        return [socket for socket, _ in self.requests]


@pytest.fixture
async def server():
    server = Server()
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0) as listening:
        address = f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}/prefix"
        server.credential = Credential(address, None, TLS, (), inf)
        yield server
        await server.pool.close()


async def test_one_socket_serves_every_form_of_answer(server):
    server.answers = [
        b"HTTP/1.1 100 Continue\r\n\r\n" + ok(b"a"),
        ok(gzip.compress(b"b"), b"Content-Encoding: gzip\r\n"),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nc\r\n0\r\n\r\n",
        ok(b"d"),
    ]
    assert [await server.ask() for _ in range(3)] == [b"a", b"b", b"c"]
    assert await server.ask(query={"name": "a b"}) == b"d"
    assert server.requests == [(0, "GET /prefix/pods")] * 3 + [(0, "GET /prefix/pods?name=a+b")]


async def test_a_socket_that_the_server_means_to_close_is_not_used_again(server):
    server.answers = [ok(b"a", b"Connection: close\r\n"), ok(b"b")]
    await server.ask()
    with pytest.raises(NotConnected):
        await server.ask(may_connect=False)
    assert (await server.ask("POST"), server.sockets_used()) == (b"b", [0, 1])


async def test_only_a_harmless_request_is_repeated_when_a_used_socket_closes(server):
    server.answers = [ok(b"a"), HANG_UP, ok(b"b"), HANG_UP]
    assert [await server.ask(), await server.ask()] == [b"a", b"b"]
    with pytest.raises(Interrupted, match="cannot reach the API server"):
        await server.ask("POST")
    assert server.sockets_used() == [0, 0, 1, 1]


@pytest.mark.parametrize("sent", [0, -2])
async def test_the_late_answer_to_a_cancelled_request_never_reaches_the_next(server, sent):
    server.answers = [ok(b"late")[:sent], ok(b"own")]
    asking = asyncio.create_task(server.ask())
    await eventually(lambda: server.requests)
    asking.cancel()
    await asyncio.wait([asking])
    assert (await server.ask(), server.sockets_used()) == (b"own", [0, 1])


async def test_an_answer_that_is_not_http_is_an_outage(server):
    server.answers = [b"SSH-2.0\r\n\r\n", ok(b"a")]
    with pytest.raises(Interrupted, match="cannot reach the API server"):
        await server.ask()
    assert await server.ask() == b"a"
