from tests.chaos.failovers import _are_paired
from tests.support.clusters import redis_server


async def test_redis_nodes_that_refuse_to_answer_are_not_yet_paired(tmp_path):
    node = redis_server(tmp_path / "redis", "requirepass unknown")
    node.start()
    try:
        assert not await _are_paired([node, node])
    finally:
        node.kill()
