"""Reads a set of manifests from files or from a cluster's objects, and reads files again as they change."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dunnage.files.errors import BadFile, BadValue, Place, Route, describe, format_route, normalize
from dunnage.files.syntax import Document, parse_documents
from dunnage.platforms.openstack.cortex import manifests
from dunnage.platforms.openstack.cortex.manifests import KIND, Manifest, name_of
from dunnage.platforms.openstack.cortex.tenancy import why_needs_hypervisors

_SUFFIXES = (".yaml", ".yml", ".json")
_API_VERSION = f"{KIND.group}/{KIND.version}"
_POLL_SECONDS = 0.5


@dataclass
class Reading:
    """What was read from one source of manifests."""

    manifests: list[Manifest] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # A fault is filed under its pipeline's name or, where that cannot be read, under its place in a file.
    faults: dict[str, str] = field(default_factory=dict)
    # Unless this holds, a fault may hide any pipeline, and not just the one that it is filed under.
    complete: bool = True
    # The tenant filters that each manifest was meant to have, by name. It is only filled for a faulty one.
    fences: dict[str, set[str]] = field(default_factory=dict)

    def without_hypervisors(self) -> "Reading":
        """Returns a copy in which every manifest that needs `Hypervisor` objects is a fault."""
        reading = replace(self, manifests=[], faults=dict(self.faults), fences=dict(self.fences))
        for manifest in self.manifests:
            if cause := why_needs_hypervisors(manifest.pipeline.filters if manifest.pipeline else ()):
                reading.faults[manifest.name] = f"{manifest.name}: {cause}"
                reading.fences[manifest.name] = manifest.fences()
            else:
                reading.manifests.append(manifest)
        return reading


# Yields all manifests of one place, at first and after each change.
Source = Callable[[], AsyncGenerator[Reading, None]]


def read_objects(objects: Iterable[dict[str, Any]]) -> Reading:
    reading = Reading()
    for tree in objects:
        name = name_of(tree)

        def warn(route: Route, cause: str, name: str = name) -> None:
            reading.warnings.append(_message(name, route, cause))

        try:
            reading.manifests += filter(None, [manifests.read_manifest(tree, warn)])
        except BadValue as fault:
            reading.faults[name] = _message(name, fault.route, fault.cause)
            reading.fences[name] = manifests.intended_fences(tree)
    return reading


def _message(name: str, route: Route, cause: str) -> str:
    return ": ".join(filter(None, (name, format_route(route), cause)))


def read_files(paths: Sequence[Path]) -> Reading:
    reading, places = Reading(), dict[str, str]()
    for path in _files(paths):
        try:
            found = list(_pipelines(path))
        except BadFile as fault:
            reading.faults[str(path)], reading.complete = str(fault), False
            continue
        for document, route, tree in found:
            name, where = name_of(tree), describe(path, Place(document.line(route)), "")
            try:
                manifest = _read(document, route, tree, reading)
            except BadFile as fault:
                reading.faults[name or where] = str(fault)
                reading.fences[name or where] = manifests.intended_fences(tree)
                reading.complete &= bool(name)
                continue
            if manifest and name in places:
                reading.faults[name] = f"{where}: {name} is also at {places[name]}"
                reading.fences.setdefault(name, set()).update(manifest.fences())
            elif manifest:
                places[name] = where
                reading.manifests.append(manifest)
    for manifest in reading.manifests:
        if manifest.name in reading.faults:
            reading.fences.setdefault(manifest.name, set()).update(manifest.fences())
    reading.manifests = [manifest for manifest in reading.manifests if manifest.name not in reading.faults]
    return reading


def _read(document: Document, route: Route, tree: Any, reading: Reading) -> Manifest | None:
    def warn(inner: Route, cause: str) -> None:
        reading.warnings.append(describe(document.path, document.place((*route, *inner)), cause))

    try:
        if tree.get("apiVersion") != _API_VERSION or tree.get("kind") != "Pipeline":
            raise BadValue(f"expected apiVersion: {_API_VERSION} and kind: Pipeline")
        return manifests.read_manifest(tree, warn)
    except BadValue as fault:
        place = Place(document.line((*route, *fault.full_route)), format_route((*route, *fault.route)))
        raise BadFile(document.path, place, fault.cause) from None


def _pipelines(path: Path) -> Iterator[tuple[Document, Route, dict[str, Any]]]:
    """Yields what is meant as a Pipeline. Other objects, as in a whole rendered chart, are skipped."""
    if path.is_dir():
        raise BadFile(path, "", f"holds no file that ends in {', '.join(_SUFFIXES)}")
    found = False
    for document in parse_documents(path):
        trees: list[tuple[Route, Any]] = [((), document.tree)]
        if isinstance(document.tree, dict) and isinstance(items := document.tree.get("items"), list):
            trees = [(("items", number), item) for number, item in enumerate(items)]
        for route, tree in trees:
            if not isinstance(tree, dict) or not tree.get("kind"):
                raise BadFile(path, document.place(route), "this is not a manifest, since it has no kind")
            spec = tree.get("spec")
            has_steps = isinstance(spec, dict) and spec.keys() & {"filters", "weighers", "detectors"}
            misnamed = has_steps and tree.get("apiVersion") == _API_VERSION
            if misnamed or normalize(str(tree["kind"])) == "pipeline":
                found = True
                yield document, route, tree
    if not found:
        raise BadFile(path, "", "holds no Pipeline")


def _files(paths: Sequence[Path]) -> list[Path]:
    """Expands folders. One that has no manifests or cannot be listed is kept, so that reading it fails."""
    files: list[Path] = []
    for path in paths:
        try:
            visible = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
        except OSError:
            visible = []
        files += sorted(entry for entry in visible if entry.suffix.lower() in _SUFFIXES) or [path]
    return list(dict.fromkeys(files))


def _stamp(paths: Sequence[Path]) -> list[tuple[object, ...]]:
    stamps: list[tuple[object, ...]] = []
    for path in _files(paths):
        try:
            found = path.stat()
            stamps.append((path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        except OSError as error:
            stamps.append((path, error.errno))
    return stamps


async def follow_files(paths: Sequence[Path]) -> AsyncGenerator[Reading, None]:
    """A change is read once it has stood for a moment, so that a file is not caught half written."""
    read, earlier = None, await asyncio.to_thread(_stamp, paths)
    while True:
        stamp = await asyncio.to_thread(_stamp, paths)
        if stamp == earlier != read:
            reading = await asyncio.to_thread(read_files, paths)
            if stamp == await asyncio.to_thread(_stamp, paths):
                read = stamp
                yield reading
        earlier = stamp
        await asyncio.sleep(_POLL_SECONDS)
