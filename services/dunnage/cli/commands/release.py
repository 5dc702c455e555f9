"""`release`: takes Dunnage's taints, cordons and finalizers off a Kubernetes cluster."""

from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace
from typer import Option

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import Config, FleetName, Kubeconfig, KubeContext
from dunnage.cli.base.terminal import say
from dunnage.cli.config.kubernetes import tied_cluster, visit
from dunnage.cli.config.settings import read_settings
from dunnage.engine.model.wording import counted
from dunnage.platforms.kubernetes.base.settings import Access

if TYPE_CHECKING:
    from dunnage.platforms.kubernetes.client.api import Api


def release(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    keep_labels: Annotated[
        bool, Option("--keep-labels", help="Leave the assignment labels, which pods may select.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be released.")] = False,
    config: Config = None,
    fleet: FleetName = None,
) -> None:
    """Remove Dunnage's marks from a Kubernetes cluster, and put back detached pods. Stop workers first."""
    access, cluster = Access(), None
    if config:
        settings = read_settings(config)
        entry = settings.served(name := settings.choose(fleet))[name]
        if entry.platform != "kubernetes":
            raise BadInput(f"the fleet {name} is not a Kubernetes cluster: its platform is {entry.platform}")
        access, cluster = entry.kubernetes, tied_cluster(config, name)
    elif fleet:
        raise BadInput("--fleet names a fleet of a settings file; give that with -c, or use --kubeconfig")
    if kubeconfig:
        access = Access(kubeconfig=kubeconfig)

    async def work(api: "Api") -> None:
        from dunnage.platforms.kubernetes.release import release

        done, faults = 0, []
        async for what, fault in release(api, keep_labels=keep_labels, dry_run=dry_run):
            if fault:
                faults.append(f"{what}: {fault}")
            else:
                done += 1
                say(f"{what} {'would be' if dry_run else 'is'} released.")
        if faults:
            raise Failure(f"{counted(len(faults), 'object')} could not be released:", *faults)
        if not done:
            say("Nothing in the cluster is Dunnage's.")

    visit(replace(access, context=context or access.context), work, cluster)
