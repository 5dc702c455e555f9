"""The Helm chart, and a stand-in for the kubelet that runs its pods as processes."""

import asyncio
import base64
import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from dunnage.cli.local.servers import free_port
from tests.support.containers import ROOT, image_entrypoint, installed, launch, translated
from tests.support.live import Process

CHART = ROOT / "infra" / "helm" / "dunnage"
# The tests name it in the settings, since they cannot write to the usual folder.
ACCOUNT_FOLDER = "/etc/dunnage/account"


def helm(folder, *arguments, values=None, kubeconfig=None):
    """With no kubeconfig, it has no cluster."""
    command = [installed("helm", "helm", "e2e-kubernetes"), *map(str, arguments)]
    if values is not None:
        (folder / "values.json").write_text(json.dumps(values))
        command += ["--values", str(folder / "values.json")]
    variables = {"HOME": str(folder), "KUBECONFIG": str(kubeconfig or folder / "none")}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=100)


async def secret(cluster, namespace, name):
    found = await cluster.call("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}")
    return {key: base64.b64decode(value).decode() for key, value in found["data"].items()}


async def run_pod(cluster, pod, folder, stack):
    """Its container's own arguments, variables and files, under its own account."""
    spec, namespace, port = pod["spec"], pod["metadata"]["namespace"], free_port()
    (container,) = spec["containers"]
    places = {
        "/etc/dunnage": folder / "etc/dunnage",
        f":{container['ports'][0]['containerPort']}": f":{port}",
    }
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    for mount in container["volumeMounts"]:
        volume, files = volumes[mount["name"]], {}
        if "secret" in volume:
            files = await secret(cluster, namespace, volume["secret"]["secretName"])
        elif "configMap" in volume:
            data = (await cluster.get("ConfigMap", f"{namespace}/{volume['configMap']['name']}"))["data"]
            files = {name: translated(text, places) for name, text in data.items()}
        _write(folder, mount["mountPath"], files)
    if spec["automountServiceAccountToken"]:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{spec['serviceAccountName']}/token"
        token = (await cluster.call("POST", path, {"spec": {}}))["status"]["token"]
        shutil.copy(cluster.plane.certificate, _write(folder, ACCOUNT_FOLDER, {"token": token}) / "ca.crt")

    server = urlsplit(cluster.plane.url)
    variables = {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": str(server.port)}
    # The kubeconfig of whoever runs the tests would win over the service account.
    variables["HOME"] = str(folder)
    for source in container.get("envFrom", ()):
        variables |= await secret(cluster, namespace, source["secretRef"]["name"])
    variables |= {one["name"]: one["value"] for one in container.get("env", ())}
    command = [translated(word, places) for word in (*image_entrypoint(), *container["args"])]
    return Process(launch(stack, command, variables, folder / "output"), port, folder / "output")


async def probed(pod, process, probe):
    """Whether a probe passes now."""
    (container,) = pod["spec"]["containers"]
    request = container[f"{probe}Probe"]["httpGet"]
    assert request["port"] == container["ports"][0]["name"]
    if not (passed := await process.answers(request["path"], 200)):
        await asyncio.sleep(0.2)
    return passed


def _write(root, mount, files):
    folder = root / Path(mount).relative_to("/")
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder
