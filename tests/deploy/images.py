"""What deploy/Dockerfile says of an image, and its build as far as that goes without a container engine."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
import tomllib
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.deploy.tools import DEPLOY, output
from tests.support.serving import ROOT

PREFIX = "/opt/logparity"


@dataclass(frozen=True)
class Stage:
    env: dict = field(default_factory=dict)
    user: str = "root"
    entrypoint: tuple = ()
    cmd: tuple = ()
    healthcheck: tuple = ()
    last_run: str = ""


def stages():
    found = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        changes = {}
        match instruction:
            case "FROM":
                parent, _, name = rest.split()
                found[name] = found.get(parent, Stage())
            case "ENV":
                changes = {"env": found[name].env | dict(pair.split("=", 1) for pair in shlex.split(rest))}
            case "USER":
                changes = {"user": rest}
            case "RUN":
                changes = {"last_run": rest}
            case "ENTRYPOINT" | "CMD" | "HEALTHCHECK":
                changes = {instruction.lower(): tuple(json.loads(rest[rest.index("[") :]))}
        if changes:
            found[name] = replace(found[name], **changes)
    return found


def build_proxy(folder):
    """Runs the build stage's own command on what .dockerignore lets through, and returns what stands for PREFIX."""
    context, prefix = folder / "context", folder / "prefix"
    context.mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            source = ROOT / line[1:]
            (shutil.copytree if source.is_dir() else shutil.copy)(source, context / source.name)
    # pip keeps its settings, but must not take this checkout for an installed copy.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    _copy_dependencies(prefix)
    output("sh", "-c", stages()["proxy-build"].last_run.replace(PREFIX, str(prefix)), cwd=context, env=variables)
    shutil.rmtree(context)
    return prefix


def _copy_dependencies(prefix):
    """pip then finds them installed, which saves most of a minute. It still fetches whatever is missing."""
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted, seen = list(map(Requirement, declared)), set()
    while wanted:
        requirement = wanted.pop()
        if (identity := (requirement.name, *requirement.extras)) in seen:
            continue
        seen.add(identity)
        package = metadata.distribution(requirement.name)
        for file in package.files:
            if file.suffix != ".pyc":
                target = (site / file).resolve()
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), target)
        for further in map(Requirement, package.requires or ()):
            if not further.marker or any(further.marker.evaluate({"extra": x}) for x in ("", *requirement.extras)):
                wanted.append(further)
