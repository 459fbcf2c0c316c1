from mpcpack.cli import main

main(prog_name="mpcpack")
