import pytest

import mpcpack
from mpcpack.runtime.scripts import Script

OWN_PARTIES = {
    "launch": "import mpcpack\nmpcpack.launch(print)",
    "decorator": "import crypten\ncrypten.mpc.run_multiprocess(2)(print)()",
    "forks by hand": """
import multiprocessing, os, crypten
def party(rank):
    os.environ.update(RANK=str(rank), RENDEZVOUS="file://" + __file__ + ".store")
    crypten.init()
child = multiprocessing.get_context("fork").Process(target=party, args=[0])
child.start()
child.join()
""",
}


@pytest.mark.parametrize("way", OWN_PARTIES)
def test_a_script_that_starts_its_own_parties_is_refused(tmp_path, way):
    (script := tmp_path / "script.py").write_text(OWN_PARTIES[way])
    with pytest.raises(mpcpack.PartyError, match=r"(?s)starts parties of its own.*plain python"):
        mpcpack.launch(Script(str(script), (), is_module=False), timeout=120)


@pytest.mark.slow
def test_so_is_one_that_starts_them_in_new_interpreters(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'import crypten; crypten.init()'])"
    )
    with pytest.raises(mpcpack.PartyError, match="starts parties of its own"):
        mpcpack.launch(Script(str(script), (), is_module=False), timeout=120)
