"""Runs benchmarks one after another, each in a process of its own, and redraws the plot."""

import argparse
import subprocess
import sys

NAMES = """
    attention mimi nemotron convolutions kernels interfaces steps wide command_line seats pool
    tensor silero conversion soak
""".split()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; default: all")
    parser.add_argument("--out", help="folder for the JSON files, which leaves the plot as it is")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that they run")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if options.quick and not options.out:
        parser.error("--quick needs --out, so that it does not overwrite the recorded figures")
    flags = [*["--out", options.out] * bool(options.out), *["--quick"] * options.quick]
    run = lambda name, *flags: subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags]).returncode
    failed = [name for name in options.names or NAMES if run(name, *flags)]
    if not options.out:
        run("plots")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
