"""Starts a live migration, a cold migration or an evacuation, and follows it to its end.

Nothing is kept between calls. The first call stores the server's newest earlier migration as the move's
bookmark. So any later call, by any replica, can tell whether Nova has been asked and what came of it. The
watcher reports the arrival, since it alone says where a server is.
"""

from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct, field

from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.payloads import ComputeService, Migration, Server, Unreadable
from dunnage.platforms.openstack.client import nova
from dunnage.platforms.openstack.client.cloud import Cloud, Version, segment
from dunnage.platforms.openstack.translate.mobility import LIVE_MIGRATING, why_pinned
from dunnage.platforms.openstack.translate.servers import fault_of
from dunnage.runtime.fleet.ports import Events, NotYet, Underway
from dunnage_schemas.inbound import MoveFinish, MovePreparation
from dunnage_schemas.records import Method, Move, WorkloadRecord


class _Operation(NamedTuple):
    """Nova's words for one method of moving."""

    # The request's action and its arguments, but for the host.
    request: str
    arguments: dict[str, str]
    # The type of its migration record, and its name among a server's actions.
    migration_type: str
    action: str
    # How the server's task states begin while it is under way.
    task: str
    # The newest microversion with which it may be asked for.
    newest: Version | None = None

    def is_under_way(self, server: Server | Unreadable | None) -> bool:
        return isinstance(server, Server) and (server.task or "").startswith(self.task)


_OPERATIONS: dict[Method, _Operation] = {
    "live": _Operation(
        "os-migrateLive", {"block_migration": "auto"}, "live-migration", "live-migration", LIVE_MIGRATING
    ),
    "cold": _Operation("migrate", {}, "migration", "migrate", "resize_"),
    # From 2.95 Nova leaves every evacuated server stopped. Up to 2.94 a server keeps its power state.
    "restart": _Operation("evacuate", {}, "evacuation", "evacuate", "rebuild", (2, 94)),
}


class _Event(Struct):
    event: str | None = None
    result: str | None = None
    details: str | None = None


class _Action(Struct):
    action: str | None = None
    request_id: str | None = None
    events: list[_Event] | None = None


class _Actions(Struct):
    newest_first: list[_Action] = field(name="instanceActions")


class Migrator:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    async def place(self, workload: WorkloadRecord) -> Events:
        """Nova starts its servers itself."""
        return ()

    async def grant(self, workload: WorkloadRecord) -> Events:
        """A server's size is its flavor's, so it has no grants."""
        return ()

    async def move(self, move: Move, workload: WorkloadRecord) -> Events:
        # The migrations are read before the server, so that the server shows the result of any that has
        # ended.
        attempts = await self._attempts(move)
        server = await nova.server(self._cloud, move.workload)
        if server is None or server.status == "DELETED":
            return [MoveFinish(id=move.id, outcome="cancelled", reason="the server was deleted")]
        if isinstance(server, Unreadable):
            cause = f"Nova's record of the server cannot be read: {server.cause}"
            raise NotYet(cause) if move.bookmark is None else CloudError(cause)
        if server.host == move.to:
            return await self._confirm(move, server, attempts) if move.method == "cold" else ()
        if move.bookmark is not None:
            if _OPERATIONS[move.method].is_under_way(server):
                raise Underway
            if attempts:
                return _failure(move, await self._why_failed(move, attempts[-1], server))
        if obstacle := await self._why_cannot_move(move, server):
            return _failure(move, obstacle)
        if move.bookmark is None:
            return [MovePreparation(id=move.id, bookmark=str(attempts[-1].id if attempts else 0))]
        return await self._start(move, server)

    async def _attempts(self, move: Move) -> list[Migration]:
        """Return the server's migrations by the move's method since the bookmark, oldest first."""
        kind = _OPERATIONS[move.method].migration_type
        listed = await nova.migrations(self._cloud, instance_uuid=move.workload, migration_type=kind)
        later = (attempt for attempt in listed if attempt.id > int(move.bookmark or 0))
        return sorted(later, key=lambda attempt: attempt.id)

    async def _confirm(self, move: Move, server: Server, attempts: list[Migration]) -> Events:
        """Confirm a cold migration that has arrived. Nova leaves the server stopped, as it was."""
        if move.bookmark is None or not attempts or attempts[-1].ended:
            return ()
        if server.status == "VERIFY_RESIZE" and attempts[-1].status == "finished":
            await self._act(move, {"confirmResize": None})
        raise Underway

    async def _why_cannot_move(self, move: Move, server: Server) -> str | None:
        if server.host != move.source:
            return f"the server is on {server.host or 'no host'}, not on {move.source}"
        if _OPERATIONS[move.method].is_under_way(server):
            return "someone else is migrating the server"
        if pinned := why_pinned(server, move.method):
            return f"the server cannot be migrated: {pinned}"
        for host in (move.to,) if move.method == "restart" else (move.source, move.to):
            service = await self._service(host)
            if service is None or service.state != "up":
                return f"the compute service of {host} is not up"
            if host == move.to and service.status != "enabled":
                return f"the compute service of {host} is disabled"
        return None

    async def _require_down_everywhere(self, move: Move, server: Server) -> None:
        """Nova would evacuate a server whose host is only silent, or that is arriving on another one."""
        migrations = await nova.migrations(self._cloud, instance_uuid=move.workload)
        last = max(migrations, key=lambda migration: migration.id, default=None)
        if last and self._may_go_on(last, server):
            raise NotYet(f"Nova's last migration of the server is still {last.status}")
        source = await self._service(move.source)
        if not (source and source.forced_down):
            raise NotYet(f"{move.source} is not forced down")

    def _may_go_on(self, migration: Migration, server: Server) -> bool:
        return not migration.ended and (bool(server.task) or migration.is_recent(self._cloud.time))

    async def _service(self, host: str) -> ComputeService | None:
        service = next(iter(await nova.services(self._cloud, host=host)), None)
        return service if isinstance(service, ComputeService) else None

    async def _start(self, move: Move, server: Server) -> Events:
        """Ask Nova to migrate. The host is not forced, so Nova's scheduler checks it and claims the room."""
        operation = _OPERATIONS[move.method]
        if await self._attempts(move):
            raise Underway
        if move.method == "restart":
            await self._require_down_everywhere(move, server)
        try:
            await self._act(move, {operation.request: {"host": move.to, **operation.arguments}})
        except CloudError as error:
            if error.status not in (400, 403, 404, 409):
                raise
            # Another replica may have asked first.
            latest = await nova.server(self._cloud, move.workload)
            if not operation.is_under_way(latest) and not await self._attempts(move):
                return _failure(move, str(error))
        raise Underway

    async def _act(self, move: Move, request: object) -> None:
        path, newest = f"/servers/{segment(move.workload)}/action", _OPERATIONS[move.method].newest
        version = ".".join(map(str, min(newest, await self._cloud.version("compute")))) if newest else ""
        await self._cloud.send("compute", "POST", path, request, version=version)

    async def _why_failed(self, move: Move, attempt: Migration, server: Server) -> str:
        """Explain an attempt whose server is neither migrating nor at its destination."""
        if self._may_go_on(attempt, server):
            raise Underway
        where = fault_of(server) or f"the server is on {server.host or 'no host'}"
        cause = await self._cause(server, _OPERATIONS[move.method].action)
        return f"Nova's migration ended as {attempt.status}{cause}; {where}"

    async def _cause(self, server: Server, name: str) -> str:
        path = f"/servers/{segment(server.id)}/os-instance-actions"
        with suppress(CloudError):
            actions = (await self._cloud.get("compute", path, _Actions)).newest_first
            if request := next((action.request_id for action in actions if action.action == name), None):
                shown = await self._cloud.get("compute", f"{path}/{segment(request)}", dict[str, _Action])
                for event in (event for action in shown.values() for event in action.events or ()):
                    if event.result == "Error":
                        return f" ({event.details or event.event})"
        return ""


def _failure(move: Move, reason: str) -> Events:
    return [MoveFinish(id=move.id, outcome="failed", reason=reason[:1000])]
