"""Which Paddle the package needs, and the commands that install it. The build uses this too."""

import re
import shlex
import shutil
import subprocess
import sys

PADDLE_VERSION = "3.3.1"
OLDEST_PADDLE = (3, 3)
GPU_INDEX = "https://www.paddlepaddle.org.cn/packages/stable/cu126/"


def pip(*arguments: str) -> str:
    """A shell command that runs this interpreter's pip."""
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(
        tool and subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")
    )


def paddle_wheel(gpu: bool, version: str = PADDLE_VERSION) -> list[str]:
    """The arguments with which `pip install` gets that wheel of Paddle."""
    if gpu:
        return [f"paddlepaddle-gpu=={version}", "--index-url", GPU_INDEX]
    return [f"paddlepaddle=={version}"]


def replace_paddle(gpu: bool, version: str = PADDLE_VERSION) -> str:
    """Both wheels install the same folder, so the old one has to go first."""
    remove = pip("uninstall", "-y", "paddlepaddle", "paddlepaddle-gpu")
    return f"{remove} && {pip('install', *paddle_wheel(gpu, version))}"


def unusable_paddle(version: str | None) -> str | None:
    """If the package cannot be built for this Paddle, or there is none, a message with the fix."""
    if version is None:
        command = pip("install", *paddle_wheel(has_nvidia_gpu()))
        return f"Paddle is not installed. Run:\n  {command}"
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    # A build of Paddle's development branch calls itself 0.0.0.
    if (0, 0) < release < OLDEST_PADDLE:
        command = replace_paddle(has_nvidia_gpu())
        return f"paddle-qgemm needs Paddle 3.3 or later, got {version}. Run:\n  {command}"
    return None
