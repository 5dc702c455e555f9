"""Stands in for Glance and Neutron: two images, and no networks."""

import json
from urllib.parse import urlsplit

PLAIN = "11111111-1111-4111-8111-111111111111"
# This one needs a host with a trait.
PICKY = "22222222-2222-4222-8222-222222222222"
_PROPERTIES = {
    PLAIN: {"os_type": "linux"},
    PICKY: {"os_type": "windows", "trait:CUSTOM_LICENSED": "required"},
}


def _image(image_id):
    return {
        "id": image_id,
        "name": "image",
        "status": "active",
        "visibility": "public",
        "disk_format": "raw",
        "container_format": "bare",
        "size": 1024,
        "min_ram": 0,
        "min_disk": 0,
        "created_at": "2026-01-01T00:00:00Z",
        "updated_at": "2026-01-01T00:00:00Z",
        **_PROPERTIES[image_id],
    }


def _answer(path, origin):
    *_, last = path.split("/")
    if last in ("", "v2", "v2.0"):
        links = [{"rel": "self", "href": f"{origin}/v2/"}]
        return {"versions": [{"id": "v2.9", "status": "CURRENT", "links": links}]}
    if path == "/v2/schemas/image":
        fields = _image(PLAIN).keys() - _PROPERTIES[PLAIN].keys()
        return {"name": "image", "properties": {name: {} for name in fields}, "additionalProperties": {}}
    if path.startswith("/v2/images/"):
        return _image(last) if last in _PROPERTIES else None
    return {last.replace("-", "_"): []}


def application(environment, respond):
    path = urlsplit(environment["PATH_INFO"]).path.rstrip("/").removesuffix(".json")
    answer = _answer(path, f"http://{environment['HTTP_HOST']}")
    respond("200 OK" if answer else "404 Not Found", [("Content-Type", "application/json")])
    return [json.dumps(answer or {}).encode()]
