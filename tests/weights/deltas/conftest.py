import pytest

from mpcpack.weights import apply_delta, create_delta


def _contents(root):
    if root.is_file():
        return root.read_bytes()
    return {path.name: _contents(path) for path in root.iterdir()}


def _write(root, contents):
    if isinstance(contents, bytes):
        root.write_bytes(contents)
    else:
        root.mkdir()
        for name, inner in contents.items():
            _write(root / name, inner)
    return root


@pytest.fixture
def contents():
    """Reads a file as bytes and a folder as a dict."""
    return _contents


@pytest.fixture
def write(tmp_path):
    """Writes bytes as a file and a dict as a folder."""
    return lambda name, contents: _write(tmp_path / name, contents)


@pytest.fixture
def round_trip(tmp_path, write):
    """Checks that the delta rebuilds `tuned`, and returns its report."""

    def run(base, tuned):
        delta, out = tmp_path / "delta", tmp_path / "out"
        report = create_delta(write("base", base), write("tuned", tuned), delta)
        apply_delta(tmp_path / "base", delta, out)
        assert _contents(out) == tuned
        assert report.delta_bytes == delta.stat().st_size
        return report

    return run
