"""A trial that only waits, and reports the sphere function of its flags."""

import argparse
import time

parser = argparse.ArgumentParser()
for name in ("seconds", *"wxyz"):
    parser.add_argument(f"--{name}", type=float, default=0)
flags = vars(parser.parse_args())
time.sleep(flags.pop("seconds"))
print(f"step 1 loss {sum(value**2 for value in flags.values())}")
