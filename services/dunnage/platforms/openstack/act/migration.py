"""Starts a live migration, and follows it to its end.

Nothing is kept between calls. The first call stores the server's newest earlier migration as the move's
bookmark. So any later call, by any replica, can tell whether Nova has been asked and what came of it. The
watcher reports the arrival, since it alone says where a server is.
"""

from contextlib import suppress

from msgspec import Struct, field

from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.payloads import ComputeService, Migration, Server, Unreadable
from dunnage.platforms.openstack.client import nova
from dunnage.platforms.openstack.client.cloud import Cloud, segment
from dunnage.platforms.openstack.translate.servers import LIVE_MIGRATING, fault_of, why_pinned
from dunnage.runtime.fleet.ports import Events, NotYet, Underway
from dunnage_schemas.inbound import MoveFinish, MovePreparation
from dunnage_schemas.records import Move, WorkloadRecord

_LIVE = "live-migration"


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


class LiveMigrator:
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
            return ()
        if move.bookmark is not None:
            if server.task == LIVE_MIGRATING:
                raise Underway
            if attempts:
                return _failure(move, await self._why_failed(attempts[-1], server))
        if obstacle := await self._why_cannot_move(move, server):
            return _failure(move, obstacle)
        if move.bookmark is None:
            return [MovePreparation(id=move.id, bookmark=str(attempts[-1].id if attempts else 0))]
        return await self._start(move)

    async def _attempts(self, move: Move) -> list[Migration]:
        """Return the server's live migrations since the bookmark, oldest first."""
        listed = await nova.migrations(self._cloud, instance_uuid=move.workload, migration_type=_LIVE)
        later = (attempt for attempt in listed if attempt.id > int(move.bookmark or 0))
        return sorted(later, key=lambda attempt: attempt.id)

    async def _why_cannot_move(self, move: Move, server: Server) -> str | None:
        if server.host != move.source:
            return f"the server is on {server.host or 'no host'}, not on {move.source}"
        if server.task == LIVE_MIGRATING:
            return "someone else is migrating the server"
        if pinned := why_pinned(server):
            return f"the server cannot be migrated: {pinned}"
        for host in (move.source, move.to):
            service = next(iter(await nova.services(self._cloud, host=host)), None)
            if not isinstance(service, ComputeService) or service.state != "up":
                return f"the compute service of {host} is not up"
            if host == move.to and service.status != "enabled":
                return f"the compute service of {host} is disabled"
        return None

    async def _start(self, move: Move) -> Events:
        """Ask Nova to migrate. The host is not forced, so Nova's scheduler checks it and claims the room."""
        if await self._attempts(move):
            raise Underway
        request = {"os-migrateLive": {"host": move.to, "block_migration": "auto"}}
        try:
            await self._cloud.send("compute", "POST", f"/servers/{segment(move.workload)}/action", request)
        except CloudError as error:
            if error.status not in (400, 403, 404, 409):
                raise
            # Another replica may have asked first.
            server = await nova.server(self._cloud, move.workload)
            migrating = isinstance(server, Server) and server.task == LIVE_MIGRATING
            if not migrating and not await self._attempts(move):
                return _failure(move, str(error))
        raise Underway

    async def _why_failed(self, attempt: Migration, server: Server) -> str:
        """Explain an attempt whose server is neither migrating nor at its destination."""
        if not attempt.ended and attempt.is_recent(self._cloud.time):
            raise Underway
        where = fault_of(server) or f"the server is on {server.host or 'no host'}"
        return f"Nova's migration ended as {attempt.status}{await self._cause(server)}; {where}"

    async def _cause(self, server: Server) -> str:
        path = f"/servers/{segment(server.id)}/os-instance-actions"
        with suppress(CloudError):
            actions = (await self._cloud.get("compute", path, _Actions)).newest_first
            if request := next((action.request_id for action in actions if action.action == _LIVE), None):
                shown = await self._cloud.get("compute", f"{path}/{segment(request)}", dict[str, _Action])
                for event in (event for action in shown.values() for event in action.events or ()):
                    if event.result == "Error":
                        return f" ({event.details or event.event})"
        return ""


def _failure(move: Move, reason: str) -> Events:
    return [MoveFinish(id=move.id, outcome="failed", reason=reason[:1000])]
