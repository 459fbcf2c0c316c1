import crypten
import pytest

import mpcpack
from mpcpack.runtime.options import flat_overrides


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"world_size": 0}, ValueError, "from 1 to 16"),
        ({"world_size": 17}, ValueError, "from 1 to 16"),
        ({"world_size": "2"}, TypeError, "integer"),
        ({"timout": 3}, TypeError, "Did you mean 'timeout'"),
        ({"timeout": 0}, ValueError, "above 0"),
        ({"seed": 1.5}, TypeError, "integer"),
        ({"provider": "HE"}, ValueError, "'TTP' or '2PC' or 'TFP'"),
        ({"provider": "TFP", "config": {"mpc.provider": "TTP"}}, ValueError, "config says"),
        ({"transport": "nccl"}, ValueError, "'gloo' or 'shm'"),
        ({"checks": "no"}, TypeError, "True or False"),
        ({"config": {"precision_bits": 20}}, ValueError, "'encoder.precision_bits'"),
        ({"config": {"encoder.precision_bits": "20"}}, ValueError, "of type int"),
        ({"network": "5g"}, ValueError, '"lan", "wan"'),
        ({"network": (-1, 1)}, ValueError, "latency"),
        ({"faults": "kill"}, TypeError, "Fault"),
        ({"faults": {"kind": "kill", "rank": 2}}, ValueError, "names a rank"),
        ({"faults": [{"kind": "melt", "rank": 0}]}, ValueError, "kind"),
    ],
)
def test_a_bad_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        mpcpack.launch(print, **options)


def test_calling_the_function_too_early_shows_the_right_call():
    with pytest.raises(TypeError, match=r"launch\(fn, x\)"):
        mpcpack.launch(42)
    with pytest.raises(TypeError, match="needs a world size"):
        mpcpack.run_multiprocess(print)


def test_closed_parties_say_so():
    with mpcpack.Parties(1) as parties:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        parties.run(print)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_partial_config_file_is_read_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "réglages de test.yaml"
    text = "# précis\nencoder:\n  precision_bits: 20\ndebug:\nfunctions.sqrt_nr_initial: 1e-3\n"
    path.write_text(text, encoding, newline="\r\n")
    assert flat_overrides(path) == {"encoder.precision_bits": 20, "functions.sqrt_nr_initial": 1e-3}


@pytest.mark.parametrize("text", ["encoder:\n\tprecision_bits: 20", "- a list", "\xe9: 1"])
def test_a_file_that_is_no_config_is_named(tmp_path, text):
    path = tmp_path / "bad.yaml"
    path.write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=r"bad\.yaml"):
        flat_overrides(path)


def test_a_programs_own_section_reaches_the_ranks_and_a_misspelt_one_is_refused(tmp_path, warm):
    def epochs():
        return crypten.cfg.training.epochs

    path = tmp_path / "own.yaml"
    path.write_text("training: {epochs: 3}")
    assert warm(config=flat_overrides(path)).run(epochs) == [3, 3]
    assert mpcpack.simulate(epochs, config=path) == 3
    with pytest.raises(ValueError, match=r"Did you mean 'encoder\.precision_bits'"):
        flat_overrides({"encodr": {"precision_bits": 20}})
