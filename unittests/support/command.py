"""Runs `paddle-qgemm` in this process. An error that the command does not report is raised."""

import json

from typer.testing import CliRunner

from paddle_qgemm.cli.main import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def succeed(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result


def report_of(*arguments):
    return json.loads(succeed(*arguments, "--json").stdout)
