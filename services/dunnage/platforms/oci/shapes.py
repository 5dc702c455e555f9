"""Works out the hardware that a pool launches, from its instance configuration and its shape."""

from typing import Any

from dunnage.platforms.oci.model import Denied, Hardware


def launch_details(configuration: Any) -> Any:
    details = configuration.instance_details
    choices = getattr(details, "options", None) or [details]
    launches = [getattr(choice, "launch_details", None) for choice in choices]
    if len(launches) > 1:
        raise Denied(f"its instance configuration {configuration.id} has several shapes, and one is needed")
    if launches[0] is None or not launches[0].shape:
        raise Denied(f"its instance configuration {configuration.id} names no shape")
    return launches[0]


def is_complete(launch: Any) -> bool:
    """Whether the configuration says all about the hardware. Only the list of shapes tells of GPUs."""
    config = launch.shape_config
    return bool(
        config and (config.ocpus or config.vcpus) and config.memory_in_gbs and "GPU" not in launch.shape
    )


def hardware_of(launch: Any, shape: Any | None) -> Hardware:
    """Return the hardware. What `shapeConfig` leaves out comes from the listed `shape`, if there is one."""

    def given(source: Any, name: str) -> Any:
        return getattr(source, name, None)

    threads = 1 if ".A1." in launch.shape else 2
    chosen = given(launch.shape_config, "ocpus") or (given(launch.shape_config, "vcpus") or 0) / threads
    ocpus = chosen or given(shape, "ocpus")
    memory = given(launch.shape_config, "memory_in_gbs")
    if not memory and chosen and (shape is None or shape.is_flexible):
        memory = chosen * (given(given(shape, "memory_options"), "default_per_ocpu_in_g_bs") or 1)
    memory = memory or given(shape, "memory_in_gbs")
    if not (ocpus and memory):
        raise Denied(f"its shape {launch.shape} is not among the shapes that its compartment may use")
    gpus = given(shape, "gpus") or 0
    return Hardware(
        launch.shape, ocpus * threads, memory, gpus, given(shape, "gpu_description") if gpus else None
    )
