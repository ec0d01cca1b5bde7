"""`snaplaunch fork`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.backends.launching import carry_out
from snaplaunch.common.errors import Refusal
from snaplaunch.config.masking import callers_secrets
from snaplaunch.launcher.planning import make_plan
from snaplaunch.launcher.request import read_request


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "snaplaunch fork RUN [-m] [--detach] [key=value ...] [-- ARGS]"
    parser.add_argument("name", metavar="RUN", help="a run, a trial or a sweep")
    text = "and `-- ARGS`: what is to differ from that run"
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=text)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep, as for launch")
    parser.add_argument("--detach", action="store_true", help="leave a local run going, and return")


def run(arguments: Namespace) -> int:
    lines, words = arguments.overrides, arguments.words
    try:
        request = read_request(lines, arguments.multirun, words=words, fork=arguments.name)
        return carry_out(make_plan(request), arguments.terminal, detachment=arguments.detachment)
    except Refusal as refusal:
        raise Refusal(callers_secrets().text(str(refusal))) from refusal
