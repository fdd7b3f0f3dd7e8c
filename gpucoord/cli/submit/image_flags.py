"""The flags that put a job in a container. They are part of its command, so the coordinator never sees them."""

import argparse
import re

from gpucoord.common.errors import BadRequest
from gpucoord.node_programs.containers.engines import is_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import JobContainer


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("in a container")
    about = "Run the command in this image, with the node's Docker, Podman or Apptainer. It may be a .sif file."
    group.add_argument("--image", help=about)
    about = "Let the container see this folder of the node, besides your home and project. You may repeat the flag."
    group.add_argument("--mount", metavar="PATH", action="append", default=[], help=about)


def read_container(args: argparse.Namespace) -> "JobContainer | None":
    if args.image is None:
        if args.mount:
            raise BadRequest("--mount is for a container: add --image, or leave out --mount")
        return None
    if not (is_file(args.image) or re.fullmatch(r"[A-Za-z0-9{][\w.:/@+{}-]*", args.image, re.ASCII)):
        raise BadRequest(f"--image {args.image!r} is not an image: write it like pytorch/pytorch:latest or ./my.sif")
    for path in args.mount:
        if not path or re.search(r":(/|r[ow]$)|^type=", path):
            raise BadRequest(
                f"--mount {path!r} is not a path: write --mount /data. It has the same path in the container"
            )
    return {"image": args.image, "mounts": args.mount}
