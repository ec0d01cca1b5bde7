"""`snaplaunch launch`."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from snaplaunch.backends.launching import carry_out
from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import say
from snaplaunch.config.files import to_yaml
from snaplaunch.config.masking import callers_secrets
from snaplaunch.config.overrides import CONFIG_DIRS, CONFIG_NAME, Override
from snaplaunch.config.schema import defaults
from snaplaunch.config.tree import merged
from snaplaunch.launcher.planning import make_plan
from snaplaunch.launcher.request import Project, Request, read_request

_HELP = """\
usage: snaplaunch launch [-m] [--detach] [-cn NAME] [-cd DIR] [--cfg job] [key=value ...] [-- ARGS]

Compose a config, freeze the code into a run folder, and train.

  training.lr=3e-4 num_gpus=4        override any key
  print_only=true                    show the plan and touch nothing
  resume=latest                      continue the newest run of this experiment
  slurm=true job_sequence_length=4   train as a chain of Slurm jobs
  script=train.py -- --epochs 3      run your own program in place of the built-in loop
  script=job.sbatch slurm=true       submit your sbatch file, with its header's resources
  hydra_app=train.py -- model=big    run a Hydra application, with its own overrides
  code_from=RUN training.seed=1      launch again on that run's frozen code and config
  after_run=RUN                      start once that run has finished
  -m training.lr=1e-3,3e-4           sweep; sweep.prune=halving stops poor trials early
  script=train.py -m -- --lr 1,2     sweep a script's own flags
  --detach                           leave a local run going, and return
  -cn, --config-name NAME            start from configs/NAME.yaml, not from config.yaml
  -cd, --config-dir DIR              look for configs there too
  --cfg job                          print every key; --resolve fills in ${...}

Config groups (group=option):"""


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--detach", action="store_true")
    parser.add_argument("--resolve", action="store_true")


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="and `-- ARGS`, as for launch"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help=SUPPRESS)
    parser.add_argument("-cn", "--config-name")
    parser.add_argument("-cd", "--config-dir", action="append")


def flags_of(arguments: Namespace) -> list[Override]:
    given = {CONFIG_NAME: arguments.config_name, CONFIG_DIRS: arguments.config_dir}
    return [Override(key, value) for key, value in given.items() if value]


def run(arguments: Namespace) -> int:
    flags = flags_of(arguments)
    if arguments.help:
        groups = Project.here().composer.groups(flags)
        say(_HELP, *(f"  {name}: {', '.join(groups.options(name))}" for name in groups.names()))
        return 0
    hide = callers_secrets().text
    try:
        request = read_request(arguments.overrides, arguments.multirun, flags, arguments.words)
        if not arguments.cfg:
            return carry_out(
                make_plan(request), arguments.terminal, detachment=arguments.detachment
            )
        say(hide(_config_text(request, arguments.resolve)))
        return 0
    except Refusal as refusal:
        raise Refusal(hide(str(refusal))) from refusal


def _config_text(request: Request, resolve: bool) -> str:
    if request.composition is None:
        raise Refusal("A resumed run keeps its config, which is in its experiment_config.yaml.")
    composition = request.composition
    tree = composition.config().tree if resolve else merged(defaults(), composition.recipe.raw)
    return to_yaml(tree).rstrip()
