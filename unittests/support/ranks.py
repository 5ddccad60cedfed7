"""Runs a script as two ranks, over gloo on the loopback address."""

import contextlib
import os
import socket
import subprocess
import sys


def run_two_ranks(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        endpoints = [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]
    shared = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_MASTER": endpoints[0],
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": endpoints[0].split(":")[1],
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank, endpoint in enumerate(endpoints):
            own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
            command = [sys.executable, script, *arguments]
            ranks.append(subprocess.Popen(command, env=os.environ | shared | own))
            cleanup.callback(ranks[-1].kill)
        assert [process.wait(timeout=600) for process in ranks] == [0, 0]
