"""Work on a mesh gives what one device gives. The checks themselves are in `sharded.py`."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxordinal as jo


def run(*commands):
    script = Path(__file__).with_name("sharded.py")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, script, *map(str, command)], **options) for command in commands]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=400)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("checks", ["fits,designs,mixed,crossed,streams", "sweeps,estimates,compositions"])
def test_four_devices(checks, tmp_path):
    run((checks, tmp_path))


def test_two_hosts_on_loopback(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    run(*(("fits,designs,mixed,streams,sweeps", tmp_path, port, host) for host in range(2)))


def test_a_mesh_must_be_one(wine):
    with pytest.raises(jo.DataError, match="make_mesh"):
        jo.fit("rating ~ temp", wine, mesh=4)
