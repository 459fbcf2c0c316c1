import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import mpcpack
from mpcpack.cli import main

SCRIPT = """\
import atexit, ctypes, sys, time
import crypten, torch
import neighbour

crypten.init()
rank = crypten.communicator.get().get_rank()
if __name__ == "__main__":
    atexit.register(print, "bye")
    if rank == 1 and sys.argv[1:2] == ["do"]:
        eval(sys.argv[2])
    x = crypten.cryptensor(torch.tensor([neighbour.VALUE]))
    square = round((x * x).get_plain_text().item(), 2)
    print(sys.argv[1:], square, crypten.cfg.encoder.precision_bits)
    print("share", x.share.item(), file=sys.stderr)
crypten.uninit()
"""


@pytest.fixture
def script(tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    (folder / "neighbour.py").write_text("VALUE = 3.0")
    (folder / "job.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"))
    return folder / "job.py"


def invoke(*arguments, **environment):
    return CliRunner().invoke(
        main, list(map(str, arguments)), env=environment, catch_exceptions=False
    )


def test_a_script_runs_on_every_rank_with_its_own_arguments(script, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("encoder:\n  precision_bits: 20\n")
    logs = tmp_path / "logs"
    result = invoke("run", "-n", 3, "--config", config, "--log-dir", logs, script, "-n", "--seed")
    assert result.exit_code == 0
    assert sorted(result.stdout.splitlines()) == [
        f"[rank {rank}] {line}" for rank in range(3) for line in ("['-n', '--seed'] 9.0 20", "bye")
    ]
    assert "dealer" not in result.stderr
    assert "9.0 20\n" in (logs / "rank2.log").read_text()


def test_a_module_runs_with_a_seed_and_a_warning_about_tfp(script, monkeypatch):
    monkeypatch.chdir(script.parent)
    first, again = (invoke("run", "--provider", "tfp", "--seed", 5, "-m", "job", "a") for _ in "12")
    assert "[rank 1] ['a'] 9.0 16" in first.stdout
    assert first.stderr.count("rank 0 is the dealer") == 1
    assert sorted(first.stderr.splitlines()) == sorted(again.stderr.splitlines()) != []


@pytest.mark.parametrize(
    ("action", "code", "message"),
    [
        ("sys.exit(7)", 7, "rank 1 called sys.exit(7)"),
        ("1 / 0", 1, "eval(sys.argv[2])"),
        ("ctypes.string_at(0)", 139, "SIGSEGV"),
        ("sys.exit(0)", 1, "DesyncError"),
        ("time.sleep(600)", 124, "PartyTimeout"),
    ],
)
def test_the_exit_code_is_true(script, action, code, message):
    timeout = 1 if code == 124 else 60
    result = invoke("run", "--timeout", timeout, script, "do", action)
    assert result.exit_code == code
    assert message in result.stderr


def test_a_scripts_threads_finish_and_its_open_files_are_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(
        "import concurrent.futures, threading, time\n"
        "log = open('log.txt', 'w')\n"
        "pool = concurrent.futures.ThreadPoolExecutor()\n"
        "pool.submit(log.write, 'early ').result()\n"
        "threading.Timer(0.3, lambda: log.write('late')).start()\n"
    )
    assert invoke("run", "-n", 1, "job.py").exit_code == 0
    assert (tmp_path / "log.txt").read_text() == "early late"


def test_cost_and_trace(script, tmp_path):
    result = invoke(
        "run", "--cost", "--trace", tmp_path / "trace.json", "--transport", "shm", script
    )
    assert "2 rounds, 32 bytes" in result.stdout
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(event["pid"], event["args"]["line"]) for event in events if "int64" in event["name"]]
    assert spans == [(1, "job.py:12")] * 2 + [(2, "job.py:12")] * 2


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, ["run", "job.py"], "no script job.py"),
        (None, ["run", "-m", "nowhere.job"], "no module"),
        ("print(1)".encode("utf-16"), ["run", "job.py"], "UTF-16"),
        ("# é".encode("latin-1"), ["run", "job.py"], "not UTF-8"),
        (b"", ["run", "-n", "17", "job.py"], "from 1 to 16"),
        (b"encoder: {precision: 3}", ["run", "--config", "job.py", "job.py"], "precision_bits"),
        (b"", ["party", "-n", "2", "job.py"], "--rank"),
        (b"", ["party", "-n", "2", "--rank", "0", "job.py"], "--master-addr"),
    ],
)
def test_bad_input_is_named_before_anything_starts(
    tmp_path, monkeypatch, content, arguments, message
):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "job.py").write_bytes(content)
    result = invoke(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_party_takes_its_place_from_slurm_and_counts_all_hosts(script, free_port, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(script.parent))
    slurm = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_NODELIST": "127.0.0.[1-2]"}

    def rank_zero():
        import runpy

        sys.path.insert(0, str(script.parent))
        runpy.run_path(str(script), run_name="__main__")

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(mpcpack.run_party, rank_zero, 0, 2, "127.0.0.1", free_port, timeout=60)
        result = invoke("party", "--master-port", free_port, "--cost", script, **slurm)
        other.result()
    assert "[rank 1] [] 9.0 16" in result.stdout
    assert "dealer" not in result.output
    assert "step checks: 4 rounds" in result.stdout  # before the opening, and at the end
    total = re.search(r"rounds, ([\d,]+) bytes", result.stdout)[1]
    sent = re.findall(r"^[01] +([\d,]+)", result.stdout, re.MULTILINE)
    assert [int(total.replace(",", "")), 2] == [
        sum(int(s.replace(",", "")) for s in sent),
        len(sent),
    ]


def test_doctor_lists_versions_and_repairs_and_multiplies():
    result = invoke("doctor")
    assert result.exit_code == 0
    for expected in ("crypten          0.4.1", "model-conversion", "6 x 7 = 42"):
        assert expected in result.stdout
