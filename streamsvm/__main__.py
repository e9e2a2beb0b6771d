"""The entry point of `python -m streamsvm`."""

from streamsvm.cli import main

if __name__ == "__main__":
    main(prog_name="streamsvm")
