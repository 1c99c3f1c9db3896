"""A worker file for the tests of `WorkerProcess`. It also runs in Paddle's environment."""

import os
import socket
import subprocess
import sys
import threading

abort_process = os.abort
exit_process = sys.exit
get_process_id = os.getpid
parse_integer = int


def get_import_path():
    return sys.path


def use_standard_streams():
    print("text on stdout", flush=True)
    os.write(2, b"text on stderr")
    return sys.stdin.read()


def block_forever():
    threading.Event().wait()


def start_blocked_child():
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid


def connect_and_block(port):
    """Never return. The connection tells the test when the call starts and the process ends."""
    with socket.create_connection(("127.0.0.1", port)):
        threading.Event().wait()
