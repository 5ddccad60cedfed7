"""Builds paddle-qgemm's kernels and operators against the installed Paddle.

Only what has changed is compiled again. Set NVCC to choose a CUDA compiler, or to "none" for a
CPU-only build. LINEINFO=1 keeps the kernels' source lines, for profilers and compute-sanitizer.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from build_support import libraries, toolchain


def pip_install(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "install", *arguments]).returncode:
        raise toolchain.BuildError(f"pip could not install {' '.join(arguments)}")


def is_installed_from_here() -> bool:
    site_packages = [sysconfig.get_path("platlib")]
    for package in metadata.distributions(name="paddle-qgemm", path=site_packages):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        return origin == {"url": libraries.ROOT.as_uri(), "dir_info": {"editable": True}}
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("install", help="build in this checkout, and install it as editable")
    build = commands.add_parser("build", help="build the libraries only")
    build.add_argument("--into", type=Path, default=libraries.IN_TREE, help="where to put them")
    options = parser.parse_args()

    libraries.require_paddle()
    if toolchain.find_cuda() and not toolchain.find_cutlass():
        target = f"--target={toolchain.CUTLASS_DOWNLOAD}"
        pip_install("--no-deps", target, toolchain.CUTLASS_REQUIREMENT)
    libraries.build(options.into if options.command == "build" else libraries.IN_TREE)
    if options.command == "install" and not is_installed_from_here():
        pip_install("--editable", str(libraries.ROOT))


if __name__ == "__main__":
    try:
        main()
    except toolchain.BuildError as error:
        sys.exit(f"error: {error}")
