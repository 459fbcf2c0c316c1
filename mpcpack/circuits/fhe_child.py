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


def main() -> None:
    _die_with_parent()
    connection = Connection(int(sys.argv[1]))
    try:
        graph = connection.recv()
        from mpcpack.circuits.fhe_evaluator import compile_graph  # its failure is an answer too

        run = compile_graph(graph)
        connection.send((True, None))
        while True:
            connection.send((True, run(connection.recv())))
    except Exception as error:
        connection.send((False, "".join(traceback.format_exception_only(error))))


if __name__ == "__main__":
    main()
