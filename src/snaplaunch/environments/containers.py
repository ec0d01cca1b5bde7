"""`env.container`: running a command inside an image, with Apptainer or Singularity."""

import csv
import hashlib
import io
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import hostname
from snaplaunch.environments.listing import Listing
from snaplaunch.environments.packages import Packages
from snaplaunch.runs.spec import Container

PROGRAMS = ("apptainer", "singularity")  # they take the same options, and the first is preferred
# Search the PATH only when the command runs, since a module may have added the program to it.
_START = 'exec "$(command -v {} || echo {})" "$@"'.format(*PROGRAMS)
STATUS_FILE = "_SNAPLAUNCH_BOARD_FILE"
STATUS_DESCRIPTOR = 9
_HEADER = 1 << 16  # bytes of a SIF file, which hold the build's id and the place of each part
_OUR_PATH = "_SNAPLAUNCH_PYTHONPATH"
# The image may have a PYTHONPATH of its own. And a wrapper around Apptainer may close descriptors.
_ENTRY = (
    f'export PYTHONPATH="${_OUR_PATH}${{PYTHONPATH:+:$PYTHONPATH}}"; '
    f'[ -z "${STATUS_FILE}" ] || exec {STATUS_DESCRIPTOR}<>"${STATUS_FILE}"; exec "$@"'
)


def state_of(image: str) -> Packages:
    """Describe an image as a run's only package, with a version that changes on a rebuild."""
    try:
        if os.path.isdir(image):
            version = Listing(Path(image)).digest()
        else:
            with open(image, "rb") as file:
                header = file.read(_HEADER)
                version = hashlib.sha256(b"%d %b" % (file.seek(0, 2), header)).hexdigest()[:12]
    except OSError as error:
        raise Refusal(
            f"Cannot read the image {image}: {error.strerror}.",
            "env.container is the path of a SIF file or a sandbox folder. For an image of a "
            f"registry, first make one: {_installed(os.environ) or PROGRAMS[0]} pull image.sif "
            "docker://NAME",
        ) from error
    return Packages(image, {"image": version}, {}, is_image=True)


def _installed(environment: Mapping[str, str]) -> str | None:
    return next(
        (name for name in PROGRAMS if shutil.which(name, path=environment.get("PATH"))), None
    )


def check_installed(environment: Mapping[str, str], *, at_launch: bool = False) -> None:
    if not _installed(environment):
        raise Refusal(
            f"env.container needs {' or '.join(PROGRAMS)}, which is not on the PATH of "
            f"{hostname()}.",
            "If it is a module, load it "
            + (
                "before you launch, since the application composes its config in the image."
                if at_launch
                else "in env.before_train_commands."
            ),
        )


def entering(
    container: Container, folders: Iterable[Path | str], cwd: Path, *, gpus: bool = False
) -> list[str]:
    """Return the prefix that runs a command in the image, with `folders` bound at their paths."""
    places = {form(folder) for folder in folders for form in (os.path.abspath, os.path.realpath)}
    shown: list[str] = []
    for place in sorted(filter(os.path.exists, places)):
        if not any(map(Path(place).is_relative_to, shown)):
            shown.append(place)
    options = ["--no-eval", "--pwd", str(cwd), *(f"--mount={_mount(path)}" for path in shown)]
    if gpus:
        is_amd = os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")
        options.append("--rocm" if is_amd else "--nv")
    entry = [container.image, "/bin/sh", "-c", _ENTRY, "sh"]
    return [
        "/bin/sh",
        "-c",
        _START,
        "sh",
        "--quiet",
        "exec",
        *options,
        *container.arguments,
        *entry,
    ]


def _mount(path: str) -> str:
    """Format a bind for `--mount`, as CSV. Unlike `--bind`, it allows commas and colons."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(["type=bind", f"src={path}", f"dst={path}"])
    return line.getvalue()


def outer_environment(outer: Mapping[str, str], inner: Mapping[str, str]) -> dict[str, str]:
    """Return Apptainer's environment, set so that `inner` overrides the image and `--cleanenv`."""
    given = {"PYTHONNOUSERSITE": "1", **inner}  # home is mounted, with pip's user packages
    given[_OUR_PATH] = given.pop("PYTHONPATH", "")
    kept = {name: value for name, value in outer.items() if name not in given}
    for name in ("PYTHONPATH", "PYTHONHOME"):
        kept.pop(name, None)
    kept |= {name: outer[name] for name in ("PATH", "LD_LIBRARY_PATH", "HOME") if name in outer}
    prefix = (_installed(outer) or PROGRAMS[0]).upper()
    return kept | {f"{prefix}ENV_{name}": value for name, value in given.items()}
