import tracemalloc

from mpcpack.runtime.processes.console import Console


def test_a_long_line_is_not_copied_again_for_each_piece(capsys):
    console, piece = Console(), "x" * 1000
    for _ in range(1000):
        console.write(0, "stdout", piece)
    tracemalloc.start()
    console.write(0, "stdout", piece)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
    console.write(1, "stdout", "other\n")
    console.write(0, "stdout", "end\nnext")
    assert capsys.readouterr().out == f"other\n{piece * 1001}end\n"
    console.flush()
    assert capsys.readouterr().out == "next"
