import pytest


def test_the_body_runs_once_on_every_rank_and_never_in_the_test_process(pytester, write, run):
    write("""
        @pytest.mark.mpc(world_size=3)
        def test_sum(party):
            mine = torch.tensor([float(party.rank + 1)])
            total = sum(crypten.cryptensor(mine, src=rank) for rank in range(party.world_size))
            with open("log", "a") as log:
                log.write(f"{party.rank} {total.get_plain_text().item()}\\n")
    """)
    run().assert_outcomes(passed=1)
    lines = (pytester.path / "log").read_text().splitlines()
    assert sorted(lines) == ["0 6.0", "1 6.0", "2 6.0"]


def test_lists_become_tests_with_readable_ids_beside_parametrize(write, run):
    write("""
        @pytest.mark.mpc(world_size=[1, 2], provider=["TFP", "TTP"])
        @pytest.mark.parametrize("word", ["a"])
        def test_grid(party, word, request):
            size = {1: "1party", 2: "2parties"}[party.world_size]
            assert request.node.name == f"test_grid[{size}-{crypten.cfg.mpc.provider}-{word}]"

        @pytest.mark.mpc(config=[{}, {"encoder.precision_bits": 20}])
        def test_config(request):
            scale = 2**20 if "20" in request.node.name else 2**16
            assert crypten.cryptensor(torch.ones(1)).encoder.scale == scale
    """)
    ids = ["1party-TFP-a", "1party-TTP-a", "2parties-TFP-a", "2parties-TTP-a"]
    names = [f"test_grid[{each}]" for each in ids]
    names += ["test_config[default]", "test_config[precision_bits_20]"]
    assert run().outcomes == dict.fromkeys(names, "passed")


def test_the_closest_marker_wins_option_by_option(write, run):
    write("""
        pytestmark = pytest.mark.mpc(world_size=[1, 3], config={"encoder.precision_bits": 12})

        @pytest.mark.mpc(world_size=2)
        class TestClass:
            def test_inherits(self, party):
                assert (party.world_size, crypten.cfg.encoder.precision_bits) == (2, 12)

            @pytest.mark.mpc(3)
            @pytest.mark.parametrize("size", [3, pytest.param(1, marks=pytest.mark.mpc(1))])
            def test_overrides(self, party, size):
                assert (party.world_size, crypten.cfg.encoder.precision_bits) == (size, 12)
    """)
    run().assert_outcomes(passed=3)


def test_the_marker_configures_parties_and_the_body_stays_here(write, run):
    write("""
        import mpcpack
        HERE = os.getpid()

        @pytest.mark.mpc(world_size=[2, 3], record=True, transport="shm")
        def test_it(parties):
            assert os.getpid() == HERE
            ranks = parties.run(lambda: mpcpack.current_party().rank)
            assert ranks == list(range(parties.world_size))
            parties.run(lambda: crypten.cryptensor(torch.ones(2)).get_plain_text())
            assert parties.cost.rounds == 1 and len(parties.transcript) == parties.world_size

        @pytest.mark.mpc(faults=[mpcpack.Fault("kill", rank=1)], network="lan")
        def test_fault(parties):
            with pytest.raises(mpcpack.PartyError, match="rank 1 was killed"):
                parties.run(lambda: crypten.comm.get().barrier())
    """)
    run().assert_outcomes(passed=3)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("worldsize=2", "Unknown option 'worldsize'. Did you mean 'world_size'?"),
        ("world_size=[2, 17]", "world_size must be from 1 to 16"),
        ("world_size=[]", "world_size is an empty list"),
        ("provider='3PC'", "provider must be 'TTP' or '2PC' or 'TFP'"),
        ("provider='2PC', world_size=3", "is for two parties"),
        ("config={'precision_bits': 20}", "Did you mean 'encoder.precision_bits'?"),
        ("max_rounds=-1", "max_rounds must be a number, 0 or more"),
        ("fresh='yes'", "fresh must be True or False"),
        ("2, 'TTP'", "Name the options"),
    ],
)
def test_a_bad_option_is_an_error_at_collection(write, run, options, complaint):
    write(f"@pytest.mark.mpc({options})\ndef test_it(): pass")
    result = run("--collect-only")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert "on test_it.py::test_it: " in result.stdout.str()
    assert complaint in result.stdout.str()


def test_tests_that_could_not_run_on_ranks_are_refused_at_collection(write, run):
    write("@pytest.mark.mpc\nasync def test_it(): pass", "test_async")
    write("import unittest\n@pytest.mark.mpc\nclass T(unittest.TestCase):\n  def test(_): pass")
    run().stdout.fnmatch_lines(["*async test cannot run*", "*Derive the class from*", "*2 errors*"])


DEFAULTS = """
    def test_unmarked(party):
        assert (party.world_size, crypten.cfg.mpc.provider) == (int(os.environ["SIZE"]), "TTP")

    @pytest.mark.mpc(world_size=2, config={"mpc.provider": "TFP"})
    def test_marked(party):
        assert (party.world_size, crypten.cfg.mpc.provider) == (2, "TFP")

    def test_transport(party):
        from mpcpack.wire.steps import current_steps
        assert any("Shm" in type(v).__name__ for v in current_steps("").mailbox.links.values())
"""


def test_flags_outrank_the_ini_file_and_markers_outrank_both(pytester, monkeypatch, write, run):
    write(DEFAULTS)
    pytester.makeini("[pytest]\nmpc_world_size = 3\nmpc_provider = TTP\nmpc_transport = shm")
    monkeypatch.setenv("SIZE", "3")
    run().assert_outcomes(passed=3)
    monkeypatch.setenv("SIZE", "1")
    run("--mpc-world-size=1", "-k", "marked").assert_outcomes(passed=2, deselected=1)


def test_the_timeout_flag_is_a_default_that_the_marker_can_lift(write, run):
    write("""
        @pytest.mark.mpc(timeout=None)
        def test_patient():
            time.sleep(0.3)

        def test_hangs(party):
            time.sleep(1000)
    """)
    result = run("--mpc-timeout=0.2")
    assert result.outcomes == {"test_patient": "passed", "test_hangs": "failed"}
    assert "did not finish within 0.2 s" in result.reports["test_hangs"].longreprtext


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("--mpc-world-size=0", "--mpc-world-size: world_size must be from 1 to 16"),
        ("--mpc-transport=tcp", "transport must be 'gloo' or 'shm'"),
        ("--mpc-timeout=-1", "timeout must be seconds above 0"),
        ("-ompc_seed=many", "mpc_seed is not valid"),
    ],
)
def test_a_bad_flag_is_a_usage_error(run, argument, complaint):
    result = run(argument)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert complaint in result.stderr.str()


def test_a_projects_own_party_fixture_is_left_alone(write, run):
    write("""
        HERE = os.getpid()

        @pytest.fixture
        def party():
            return "birthday"

        def test_it(party):
            assert (party, os.getpid()) == ("birthday", HERE)
    """)
    run().assert_outcomes(passed=1)


PIDS = """
    import psutil
    seen = {}

    def pids(parties):
        return set(parties.run(os.getpid))

    def alive(name):
        return [pid for pid in seen[name] if psutil.pid_exists(pid)]
"""


def test_ranks_stay_warm_unless_a_test_wants_fresh_ones(write, run):
    write(f"""{PIDS}
    def test_first(parties):
        seen["warm"] = pids(parties)

    @pytest.mark.mpc(fresh=True)
    def test_fresh(parties):
        seen["fresh"] = pids(parties)
        assert not seen["fresh"] & seen["warm"]

    @pytest.mark.mpc(config={{"encoder.precision_bits": 12}}, seed=3)
    def test_warm_again():
        assert os.getpid() in seen["warm"] and not alive("fresh")
    """)
    run().assert_outcomes(passed=3)


def test_the_ranks_idle_longest_end_when_too_many_are_idle(write, run):
    write(f"""{PIDS}
    @pytest.mark.mpc(world_size=[2, 1, 3])
    def test_sizes(parties):
        seen[parties.world_size] = pids(parties)

    def test_who_is_left():
        assert [len(alive(size)) for size in (2, 1, 3)] == [0, 1, 3]
    """)
    run("--mpc-max-idle=5").assert_outcomes(passed=4)


@pytest.mark.parametrize("mode", ["prepend", "append", "importlib"])
def test_every_import_mode_keeps_rewritten_assertions_and_local_classes(pytester, write, run, mode):
    pytester.makepyfile(**{"suite/__init__": "", "suite/helpers": "def double(x): return 2 * x"})
    write(
        """
        import pickle
        from .helpers import double

        class Point:
            x = 3

        def test_passes(party):
            assert double(pickle.loads(pickle.dumps(Point())).x) == 6

        def test_fails(party):
            assert double(party.rank) == 0
        """,
        "suite/test_it",
    )
    result = run(f"--import-mode={mode}")
    assert result.outcomes == {"test_passes": "passed", "test_fails": "failed"}
    result.stdout.fnmatch_lines(["E*where 2 = double(1)"])
