import copy
import pickle

import pytest
from crypten.config import cfg
from crypten.config.config import CrypTenConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, ReadonlyConfigError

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
