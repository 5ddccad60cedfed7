"""Makes the Makefile's virtual environment, with a Paddle in it."""

import subprocess
import sys
import venv
from pathlib import Path

from . import requirements, toolchain


def create(folder: Path) -> None:
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, symlinks=True, with_pip=True)
    [site_packages] = folder.glob("lib/python*/site-packages")
    if (site_packages / "paddle").exists():
        return

    paddle = toolchain.find_paddle()
    if paddle and not requirements.unusable_paddle(paddle.version):
        print(f"Using Paddle {paddle.version} from {paddle.folder}")
        # Unlike --system-site-packages, this also reaches a Paddle in another virtual environment.
        (site_packages / "installed_paddle.pth").write_text(f"{paddle.folder.parent}\n")
    else:
        wheel = requirements.paddle_wheel(requirements.has_nvidia_gpu())
        if subprocess.run([python, "-m", "pip", "install", *wheel]).returncode:
            sys.exit(f"error: pip could not install {wheel[0]}; install it, then run make again")


if __name__ == "__main__":
    create(Path(sys.argv[1]))
