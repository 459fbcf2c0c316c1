"""The process that holds concrete-python and the keys. It is sent a graph, then inputs."""

import fcntl
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection


def _die_with_parent() -> None:
    """Has the kernel end this process when standard input closes, even inside key generation."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)


if __name__ == "__main__":
    _die_with_parent()
    try:
        from mpcpack.circuits.fhe_evaluator import compile_graph

        connection = Connection(int(sys.argv[1]))
        run = compile_graph(connection.recv())
        connection.send(None)
        while True:
            connection.send(run(connection.recv()))
    except Exception as error:
        print(*traceback.format_exception_only(error), flush=True)
        os._exit(1)  # past concrete's exit handler
