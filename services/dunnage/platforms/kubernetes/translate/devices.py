"""Which of a node's extended resources count GPUs, or accelerators like them."""

import re
from collections.abc import Mapping

from dunnage_schemas.quantities import WHOLE

# A vendor says GPU in its domain or in the resource's name, or else has a word of its own.
_GPU = re.compile(
    r"[^/]*gpu[^/]*/.+|[^/]+/.*gpu.*|nvidia\.com/.+|amd\.com/[cdqst]px_nps\d"
    r"|google\.com/tpu|habana\.ai/gaudi|aws\.amazon\.com/neuron(device)?|huawei\.com/ascend.+",
    re.IGNORECASE,
)
# These measure a part of a GPU, or give access to one that others use. No workload leaves them idle.
_MEASURE = re.compile(r"mem|core|tiles|monitoring|percent|ratio|priority|hostdev", re.IGNORECASE)
# The most that a node may have of one kind of device.
_MAX_DEVICES = 1024


def devices_among(allocatable: Mapping[str, int]) -> dict[str, int]:
    """Count the devices of each kind. The kubelet chooses which ones a pod gets, so only counts are real."""
    return {
        name: amount // WHOLE
        for name, amount in allocatable.items()
        if _GPU.fullmatch(name)
        and not _MEASURE.search(name.partition("/")[2])
        and amount % WHOLE == 0
        and amount <= _MAX_DEVICES * WHOLE
    }
