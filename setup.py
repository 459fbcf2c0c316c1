"""Puts the start-up hook at the top of site-packages, which setup.cfg cannot express."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel ignores the build folder and takes what is in the install folder.
        install = self.get_finalized_command("install")
        folder = install.install_lib if self.editable_mode else self.build_lib
        self.copy_file("mpcpack_hook.pth", folder)


setup(cmdclass={"build_py": BuildWithHook})
