"""The guide's own commands, on the real control plane."""

import asyncio

from tests.support.guides import follow
from tests.support.kubernetes.objects import node
from tests.support.kubernetes.plane import program


async def test_the_guide_works_word_for_word(cluster, tmp_path):
    await cluster.create(node("n1"), node("n2"))
    (tools := tmp_path / "bin").mkdir()
    (tools / "kubectl").symlink_to(program("kubectl"))
    variables = {"KUBECONFIG": str(cluster.plane.kubeconfig), "KUBECACHEDIR": str(tmp_path / "cache")}
    await asyncio.to_thread(follow, "kubernetes.md", tmp_path, tools, **variables)
