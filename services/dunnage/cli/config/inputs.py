"""Reads the fleet that a command is given, and checks it against the limits."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.cli.base.errors import BadInput
from dunnage.cli.base.terminal import warn
from dunnage.cli.config.kubernetes import read_cluster
from dunnage.cli.config.openstack import with_cloud
from dunnage.engine.model.wording import counted
from dunnage.engine.rules import fleet_limits
from dunnage.engine.rules.fleet_limits import given_policy_faults
from dunnage.files.documents import read_document
from dunnage.files.fleet import read_fleet
from dunnage.files.tables.header import Renames
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.kubernetes.dump import Dump, fleet_of
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import encode_event
from dunnage_schemas.kinds import KINDS
from dunnage_schemas.limits import excess
from dunnage_schemas.policy import Policy


class Input(NamedTuple):
    fleet: FleetFile
    # Whether the user gave a policy. A cluster or a cloud adds to the fleet's policy in any case.
    has_policy: bool


def given_fleet(
    file: Path | None, nodes: list[Path] | None, workloads: list[Path] | None, renames: Renames | None = None
) -> FleetFile:
    if not (file or nodes or workloads):
        raise BadInput("give a fleet file, or CSV files with --nodes and --workloads")
    return read_fleet(file, nodes or (), workloads or (), warn=warn, check=_faults, renames=renames)


def read_input(
    file: Path | None,
    nodes: list[Path] | None,
    workloads: list[Path] | None,
    policy: Path | None,
    cluster: Access | None,
    cloud: str | None,
    columns: Sequence[str] | None = None,
) -> Input:
    """Reads files, a cluster or a cloud. A fleet file's own objects are added to those of the platform."""
    if not (file or nodes or workloads or cluster or cloud):
        raise BadInput(
            "give a fleet file, what `kubectl get nodes,pods -A -o json` prints, --kubeconfig, --cloud, "
            "or CSV files with --nodes and --workloads"
        )
    dump, renames = Dump(), Renames(columns or ())
    fleet = read_fleet(
        file, nodes or (), workloads or (), warn=warn, check=_faults, claim=dump.claim, renames=renames
    )
    renames.check_all_used()
    if policy:
        fleet = replace(fleet, policy=read_document(policy, Policy, warn=warn, check=given_policy_faults))
    has_policy = fleet.policy is not None
    fleet = _with_platform(fleet, dump, cluster, cloud)
    known = {None, *(node.name for node in fleet.nodes)}
    if on_unknown_nodes := [workload for workload in fleet.workloads if workload.node not in known]:
        first = f"{on_unknown_nodes[0].name} on {on_unknown_nodes[0].node}"
        warn(f"{counted(len(on_unknown_nodes), 'workload')} on nodes that are not listed, such as {first}")
    return Input(fleet, has_policy)


def _with_platform(fleet: FleetFile, dump: Dump, cluster: Access | None, cloud: str | None) -> FleetFile:
    if cloud and (cluster or dump.claimed):
        raise BadInput("a plan is for one fleet: give --cloud or a Kubernetes cluster, not both")
    if cloud:
        return with_cloud(fleet, cloud)
    if not (cluster or dump.claimed):
        if not any(getattr(fleet, kind.plural) for kind in KINDS):
            warn("the input has no nodes, workloads or pools")
        return fleet
    for warning in dump.warnings.values():
        warn(warning)
    if dump.skipped:
        kinds = ", ".join(map(repr, sorted(dump.skipped)))
        warn(f"these kinds have no bearing on a plan, and are skipped: {kinds}")
    objects = read_cluster(cluster) if cluster else {}
    for kind, given in dump.objects.items():
        objects[kind] = [*(objects.get(kind) or ()), *given.values()]
    return fleet_of(objects, fleet, warn)


def _faults(fleet: FleetFile) -> Iterator[tuple[str, str]]:
    if fleet.policy:
        for path, cause in given_policy_faults(fleet.policy):
            yield f"policy.{path}".rstrip("."), cause
    for key in (kind.plural for kind in KINDS):
        for number, report in enumerate(getattr(fleet, key)):
            if found := excess(report, encode_event(report)):
                yield f"{key}[{number}]{found[0]}", found[1]
    yield from fleet_limits.faults(fleet)
