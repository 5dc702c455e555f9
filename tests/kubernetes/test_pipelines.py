"""Cortex's Pipeline objects and their webhook, on a real API server and with the shipped manifests."""

import base64
import json
from pathlib import Path

import pytest
import yaml

from dunnage.cli.local.servers import free_port
from tests.support.api import served
from tests.support.certificates import self_signed
from tests.support.cortex import GENERAL, KVM, binpack, hosts, manifest, server, step
from tests.support.kubernetes.api import ApiError
from tests.support.live import EXAMPLES, eventually

INFRA = Path(__file__).parents[2] / "infra" / "cortex"
PIPELINES = "/apis/cortex.cloud/v1alpha1/pipelines"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
BAD = manifest(filters=[step("filter_corect_az")])


@pytest.fixture
async def cluster(cluster):
    await cluster.kubectl("apply", f"--filename={INFRA}/crd.yaml", f"--filename={INFRA}/rbac.yaml")
    await cluster.kubectl("wait", "--for=condition=Established", "crd/pipelines.cortex.cloud")
    yield cluster
    await cluster.call("DELETE", WEBHOOKS)
    await cluster.call("DELETE", PIPELINES)


async def test_objects_are_followed_and_a_bad_one_leaves_the_last_good_one_in_force(cluster, live):
    await cluster.kubectl("apply", f"--filename={EXAMPLES}/cortex")
    cortex = {"cluster": {"kubeconfig": await cluster.kubeconfig(roles=["dunnage-pipelines"])}}
    async with served(live, cortex=cortex) as api:
        await live.publish(hosts("a b"), server("x", "a"))
        await api.comes_to("b a", "a b", specs=KVM)
        assert (await live.state()).policy.steal.above == 20

        await cluster.apply(json.dumps(BAD))
        await cluster.call("DELETE", f"{PIPELINES}/kvm-report-capacity")
        state = await live.until(lambda state: state.notes and len(state.policy.pipelines) == 4)
        assert "did you mean 'filter_correct_az'" in state.notes[f"api/obstacle/pipeline/{GENERAL}"].text
        await api.comes_to("b a", "a b", specs=KVM)

        # That account may read nothing but pipelines.
        live.configure(cortex=cortex, platform="kubernetes", kubernetes=cortex["cluster"])
        checked = (await live.cli("check", "--live", "--url", api.base_url, status=1)).stdout.splitlines()
        forbidden, faulty = [line for line in checked if line.startswith("failed")]
        assert "nodes is forbidden" in forbidden
        assert f"{GENERAL}: spec.filters[0]" in faulty

        await cluster.apply(json.dumps(manifest(weighers=[binpack(1)])))
        await api.comes_to("a b", "b a", specs=KVM)
        await live.until(lambda state: not state.notes)


async def test_webhook_refuses_a_bad_pipeline_and_warns_of_what_is_skipped(cluster, live, tmp_path):
    async def refusal():
        try:
            await cluster.call("POST", PIPELINES, BAD, params={"dryRun": "All"})
        except ApiError as error:
            return str(error)

    access = self_signed(tmp_path) | {"https": f"127.0.0.1:{free_port()}", "token": "only-for-nova"}
    configuration = yaml.safe_load((INFRA / "webhook.yaml").read_text())
    await cluster.call("POST", WEBHOOKS, configuration, params={"dryRun": "All"})
    # There are no Services here, so it is reached by its address.
    client = configuration["webhooks"][0]["clientConfig"]
    client["url"] = f"https://{access['https']}{client.pop('service')['path']}"
    client["caBundle"] = base64.b64encode(Path(access["certFile"]).read_bytes()).decode()
    async with served(live, api=access):
        await cluster.call("POST", WEBHOOKS, configuration)
        assert "there is no filter named 'filter_corect_az'" in await eventually(refusal)

        await cluster.kubectl("apply", "--warnings-as-errors", f"--filename={EXAMPLES}/cortex")
        doubtful = manifest("doubtful", createHistory=False, weighers=[step("kvm_other")])
        response = await cluster.http.post(PIPELINES, json=doubtful)
        assert response.status_code == 201
        assert "spec.createHistory: this field is unknown" in response.headers["Warning"]
        assert "so it is skipped" in response.headers["Warning"]
