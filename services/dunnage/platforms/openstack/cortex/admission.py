"""Answers a Kubernetes API server that asks whether a `Pipeline` object is valid."""

from typing import Any

import msgspec
from msgspec import Struct

from dunnage.platforms.openstack.cortex.request import Malformed, check_depth
from dunnage.platforms.openstack.cortex.sources import read_objects
from dunnage_schemas.codec import decode


class _Request(Struct):
    uid: str
    # A deletion has none.
    object: dict[str, Any] | None = None


class _Review(Struct):
    request: _Request


def review(body: bytes) -> dict[str, Any]:
    """Raises `Malformed`."""
    check_depth(body)
    try:
        request = decode(body, _Review).request
    except msgspec.DecodeError as error:
        raise Malformed("", f"this is not an AdmissionReview: {error}") from None
    reading = read_objects([] if request.object is None else [request.object])
    response = {"uid": request.uid, "allowed": not reading.faults, "warnings": reading.warnings}
    if reading.faults:
        response["status"] = {"code": 403, "message": "; ".join(reading.faults.values())}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
