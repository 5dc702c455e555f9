"""Finds out whether an optional dependency is installed, and says how to install it if not."""

import json
import re
import shlex
import sys
from importlib.metadata import Distribution, distribution, distributions
from pathlib import Path
from urllib.parse import unquote, urlsplit


def missing_extra(extra: str, user: str) -> str | None:
    """Return advice on installing an extra that the feature `user` needs, or None if it is installed."""
    project = distribution("dunnage")
    marked = (line.partition(";") for line in project.requires or ())
    needs = [need for need, _, marker in marked if marker.strip() == f"extra == {extra!r}"]
    if all(any(distributions(name=re.split(r"[^\w.-]", need)[0])) for need in needs):
        return None
    command = [sys.executable, "-m", "pip", "install", *(_from_origin(project, extra) or needs)]
    return f"{user} needs the extra `{extra}`: {shlex.join(command)}"


def _from_origin(project: Distribution, extra: str) -> list[str] | None:
    """Return pip's arguments to install the extra from where the project came from, if that still exists.

    The project is in no index, so its bare name would be somebody else's package.
    """
    origin = json.loads(project.read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    folder = unquote(urlsplit(url).path)
    if not url or (url.startswith("file:") and not Path(folder).exists()):
        return None
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", f"{folder}[{extra}]"]
    if versioned := origin.get("vcs_info"):
        url = f"{versioned['vcs']}+{url}@{versioned['commit_id']}"
    return [f"dunnage[{extra}] @ {url}"]
