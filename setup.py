"""What setup.cfg cannot express: the start-up hook in site-packages, and the C modules."""

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel ignores the build folder and takes what is in the install folder.
        install = self.get_finalized_command("install")
        folder = install.install_lib if self.editable_mode else self.build_lib
        self.copy_file("mpcpack_hook.pth", folder)


# Optional: without a compiler the install goes on, and torch and NumPy do the work more slowly.
LOOPS = [
    Extension(
        name,
        [name.replace(".", "/") + ".c"],
        depends=["mpcpack/compat/fast/_vectors.h", "mpcpack/compat/fast/_amx.h"],
        extra_compile_args=["-O3"],
        optional=True,
    )
    for name in (
        "mpcpack.compat.fast._native",
        "mpcpack.protocols.with_dealer._loops",
        "mpcpack.protocols.two_party._lattice",
        "mpcpack.protocols.two_party._loops",
    )
]

setup(cmdclass={"build_py": BuildWithHook}, ext_modules=LOOPS)
