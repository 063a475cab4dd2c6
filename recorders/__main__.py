"""`python -m recorders`."""

from recorders.cli import main

main(prog_name="recorders")
