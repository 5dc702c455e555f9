"""Builders of kubeconfigs and of exec plug-ins."""

import json

EXEC_V1 = "client.authentication.k8s.io/v1"


def kubeconfig(cluster, user, name="main"):
    return {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    }


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return str(path)


def script(path, body):
    write(path, f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def plugin(command, **fields):
    """A user's entry."""
    return {"exec": {"command": command, "apiVersion": EXEC_V1, "interactiveMode": "Never", **fields}}


def answer(version=EXEC_V1, **status):
    return json.dumps({"kind": "ExecCredential", "apiVersion": version, "status": status})
