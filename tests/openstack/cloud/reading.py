"""Has Nova's own functions read flavors and images, in Nova's environment.

It takes `{flavors: [{specs, image}], specs: [[value, spec]]}` on its input, and prints what Nova makes of
each. A flavor has 4 CPUs, 1 GB of memory, and disks of 10 GB, 2 GB and 100 MB.
"""

import json
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

# It keeps this process on loopback, and has to come before Nova.
import_module("service")

from nova import config, exception, objects  # noqa: E402

objects.register_all()
config.parse_args(["reading"], [], configure_db=False, init_rpc=False)

from dunnage_nova import call  # noqa: E402
from nova.compute import api  # noqa: E402
from nova.scheduler import request_filter, utils  # noqa: E402
from nova.scheduler.filters import extra_specs_ops  # noqa: E402
from nova.virt import hardware  # noqa: E402

ALWAYS_ON = ("ephemeral_encryption_filter", "virtio_sound_filter", "tpm_secret_security_filter")


@api.reject_legacy_vtpm_live_migration
@api.reject_mem_enc_instances("live-migration")
def live_migrate(_api, _context, _instance):
    """It has the two decorators with which Nova's own method judges a flavor and an image."""


def is_migratable(flavor, image):
    # Nova looks in its databases only to learn that its compute services are new enough.
    with (
        patch.object(objects.InstanceMapping, "get_by_instance_uuid"),
        patch.object(api.nova_context, "target_cell"),
        patch.object(objects.Service, "get_minimum_version", return_value=1000),
    ):
        try:
            live_migrate(None, None, SimpleNamespace(flavor=flavor, image_meta=image, uuid="s"))
        except exception.NotSupported:
            return False
    return True


def groups(request, root_required):
    found = {
        suffix or "": [group.resources, sorted(group.required_traits), sorted(group.forbidden_traits)]
        for suffix, group in request._rg_by_id.items()
    }
    found[""][1] = sorted({*found[""][1], *root_required})
    return found


def read(specs, image):
    sizes = {"vcpus": 4, "memory_mb": 1024, "root_gb": 10, "ephemeral_gb": 2, "swap": 100}
    flavor = objects.Flavor(name="f", extra_specs=specs, **sizes)
    meta = objects.ImageMeta.from_dict({"name": "i", "properties": image})
    spec = objects.RequestSpec(flavor=flavor, image=meta, is_bfv=False)
    for name in ALWAYS_ON:
        getattr(request_filter, name)(None, spec)
    first, second = (utils.ResourceRequest.from_request_spec(spec, pinning) for pinning in (True, False))
    return {
        "groups": groups(first, spec.root_required),
        "fallback": groups(second, spec.root_required) if first.cpu_pinning_requested else None,
        "migratable": is_migratable(flavor, meta),
        "sent": call._wrapped(meta.properties)["nova_object.data"],
        "pages": hardware._get_numa_pagesize_constraint(flavor, meta),
    }


asked = json.load(sys.stdin)
flavors = [read(**flavor) for flavor in asked["flavors"]]
print(json.dumps({"flavors": flavors, "specs": [extra_specs_ops.match(*pair) for pair in asked["specs"]]}))
