"""The command's entry point. It takes over Ctrl-C before anything slow is imported."""

from . import interrupts


def main() -> None:
    interrupts.take_over()

    from .main import app

    app(prog_name="paddle-qgemm")


if __name__ == "__main__":
    main()
