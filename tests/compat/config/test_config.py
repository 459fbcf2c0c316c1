import copy
import pickle

import pytest
from crypten.config import cfg
from crypten.config.config import CrypTenConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, ReadonlyConfigError

import mpcpack
from mpcpack.compat.fast.config import setting


@pytest.fixture(autouse=True)
def default_config():
    before = cfg.config
    cfg.load_config(None)
    yield
    cfg.set_config(before)


def iterations():
    """The setting, which must be the same by every way of reading it."""
    expected = OmegaConf.to_container(cfg.config, resolve=True)["functions"]["exp_iterations"]
    assert cfg.functions.exp_iterations == expected
    assert cfg["functions.exp_iterations"] == expected
    assert setting("functions", "exp_iterations") == expected
    return expected


@pytest.mark.parametrize(
    "statement",
    [
        "cfg.functions.exp_iterations = 3",
        "cfg['functions.exp_iterations'] = 3",
        "cfg['functions']['exp_iterations'] = 3",
        "cfg.config.functions.exp_iterations = 3",
        "cfg.config.functions = {'exp_iterations': 3}",
        "held.exp_iterations = 3",
        "held.merge_with({'exp_iterations': 3})",
        "OmegaConf.update(cfg.config, 'functions.exp_iterations', 3)",
        "held.log_order = 3; held.exp_iterations = '${functions.log_order}'",
        "other.functions.exp_iterations = 3; cfg.set_config(other)",
        "cfg.set_config(other.config); other.functions.exp_iterations = 3",
    ],
)
def test_every_way_of_assigning_is_seen(statement):
    names = {"cfg": cfg, "held": cfg.functions, "other": CrypTenConfig(), "OmegaConf": OmegaConf}
    assert iterations() == 8
    exec(statement, names)
    assert iterations() == 3


def test_loading_the_defaults_forgets_assignments():
    cfg.functions.exp_iterations = 3
    cfg.load_config(None)
    assert iterations() == 8


def test_overrides_nest_and_end_even_on_an_error():
    with pytest.raises(KeyError), cfg.temp_override({"functions.exp_iterations": 3}):
        with cfg.temp_override({"functions.exp_iterations": "4"}):
            assert iterations() == 4
        assert iterations() == 3
        raise KeyError
    assert iterations() == 8


def test_assignments_inside_an_override_end_with_it():
    for _ in range(2):
        with cfg.temp_override({"debug.debug_mode": False}):
            assert iterations() == 8
            cfg.functions.exp_iterations = 3
            with cfg.temp_override({"debug.debug_mode": False}):
                assert iterations() == 3
        assert iterations() == 8


@pytest.mark.parametrize("values", [(8, 3), (1, True), (1, 1.0)])
def test_a_repeated_override_sees_what_changed_outside_it(values):
    for value in values:
        cfg.functions.exp_iterations = value
        with cfg.temp_override({"debug.debug_mode": True}):
            assert repr(iterations()) == repr(value)


def test_omegaconf_still_reports_missing_and_read_only_settings():
    assert not hasattr(cfg, "nothing")
    assert not hasattr(cfg.functions, "nothing")
    cfg.functions.exp_iterations = "???"
    with pytest.raises(MissingMandatoryValue):
        setting("functions", "exp_iterations")
    OmegaConf.set_readonly(cfg.config, True)
    with pytest.raises(ReadonlyConfigError):
        cfg.functions.exp_iterations = 3


def test_a_config_that_was_read_is_copied_and_pickled_as_omegaconfs_own():
    assert iterations() == 8
    for duplicate in copy.deepcopy(cfg.config), pickle.loads(pickle.dumps(cfg.config)):
        assert duplicate == cfg.config
        assert type(duplicate.functions) is DictConfig


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["# précis\r\nfunctions:\r\n  exp_iterations: 3\r\nmpc:\r\n", "functions.exp_iterations: 3"],
)
def test_a_partial_file_changes_only_its_own_settings(tmp_path, text, encoding):
    expected = OmegaConf.to_container(cfg.config)
    expected["functions"]["exp_iterations"] = 3
    (tmp_path / "my réglages.yaml").write_bytes(text.encode(encoding))
    cfg.functions.log_order = 1
    cfg.load_config(tmp_path / "my réglages.yaml")
    assert OmegaConf.to_container(cfg.config) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("- 1", r"bad\.yaml must hold settings"), ("encoder: 20", "'encoder' in .*precision_bits")],
)
def test_a_file_of_the_wrong_shape_is_refused_and_changes_nothing(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    cfg.functions.exp_iterations = 3
    with pytest.raises(ValueError, match=message):
        cfg.load_config(tmp_path / "bad.yaml")
    assert iterations() == 3


@pytest.mark.parametrize("load", [cfg.load_config, lambda path: mpcpack.Parties(config=path)])
@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("mpc: {provider: TTP}\nmpc: {protocol: beaver}", "duplicate key mpc"),
        ("mpc: {provider: TTP}\nmpc.provider: TFP", "mpc.provider twice"),
        ("MPC: {provider: TTP}", "'MPC.provider'.*'mpc.provider'"),
        ("MPC: {protocol: replicated}", "'MPC.protocol'.*'mpc'"),
        ("encoding: {precision_bits: 20}", "'encoding.precision_bits'.*'encoder.precision_bits'"),
        ("encoder: {precison_bits: 20}", "'encoder.precison_bits'.*'encoder.precision_bits'"),
        ("encoder: {precision: 20}", "'encoder.precision'.*'encoder.precision_bits'"),
        ("mpc:\nprovider: TTP", "'provider'.*'mpc.provider'"),
        ("mpc: {precision_bits: 20}", "'mpc.precision_bits'.*'encoder.precision_bits'"),
        ("debug: {debug_mode: 'false'}", "debug.debug_mode must be of type bool"),
        ("mpc: {provider: dealer}", "mpc.provider must be"),
    ],
)
def test_a_mistake_in_a_file_is_an_error_with_its_key(tmp_path, load, text, key):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=key):
        load(tmp_path / "bad.yaml")


def test_a_file_may_have_settings_of_the_programs_own(tmp_path):
    text = "mpc: {provider: ttp}\nepochs: 3\nlogging: {verbose: true}\ncloud: {provider: ours}"
    (tmp_path / "own.yaml").write_text(text)
    cfg.load_config(tmp_path / "own.yaml")
    assert (cfg.mpc.provider, cfg.epochs, cfg.cloud.provider) == ("TTP", 3, "ours")
    assert cfg.logging.verbose and not cfg.communicator.verbose


def test_the_engine_is_a_setting(warm):
    def chosen():
        return cfg.mpc.engine, cfg.mpc.provider

    assert warm().run(chosen)[0] == ("native", "TTP")
    assert warm(engine="crypten").run(chosen)[0] == ("crypten", "TFP")
    cfg.set_config(OmegaConf.create({"mpc": {"provider": "TFP"}}))
    assert cfg.mpc.engine == "native"


def test_cfg_travels_by_name_and_other_configs_by_value():
    assert pickle.loads(pickle.dumps(cfg)) is cfg
    other = copy.copy(cfg)
    other.functions.exp_iterations = 3
    assert pickle.loads(pickle.dumps(other)).functions.exp_iterations == 3
    assert iterations() == 8
