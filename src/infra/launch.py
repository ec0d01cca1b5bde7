"""`python src/infra/launch.py key=value ...` is `snaplaunch launch key=value ...`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

    from snaplaunch.cli.main import main

    sys.exit(main(["launch", *sys.argv[1:]]))
