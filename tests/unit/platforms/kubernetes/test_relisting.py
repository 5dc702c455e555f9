"""What a later listing of a cluster lacks goes through the sweep, where the brake can hold it."""

from dunnage.platforms.kubernetes.base.kinds import NODES, WATCHED
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.client.informer import Listed
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage.platforms.kubernetes.watch.watcher import _SyncTracker
from dunnage_schemas.codec import encode
from tests.support.fleets import Fleet
from tests.support.kubernetes import objects


def test_an_empty_listing_after_a_broken_watch_is_held_and_a_right_one_restores_all():
    def listed(version, nodes):
        return progress.events([(NODES, Listed(objects=nodes, version=version))], beat=False)

    written = [objects.node(f"n{number}") for number in range(20)]
    for node in written:
        node["metadata"] |= {"uid": node["metadata"]["name"], "resourceVersion": "1"}
    nodes = [NODES.decode(encode(node)) for node in written]
    progress = _SyncTracker(ClusterState(ClusterOptions(), print), "cluster")
    fleet = Fleet(progress.events([(kind, Listed(objects=[], version="1")) for kind in WATCHED], beat=False))
    fleet.see(listed("2", nodes), listed("3", []))
    assert (len(fleet.state.nodes), len(fleet.state.removals)) == (20, 20)
    fleet.see(listed("4", nodes))
    assert (len(fleet.state.nodes), fleet.state.braked, fleet.state.undecidable) == (20, None, None)
