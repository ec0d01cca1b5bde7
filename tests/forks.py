"""Start commands as forks of a server that has done their imports, which is most of their cost.

With the `COMMAND` server only the command is a fork, and all that it starts is started as usual.
With the `TORCH` server a local run's runner, agent and ranks are forks too. They still are
processes of their own, with their parents, pipes and signals, and import the run's frozen code.
The `FRAMEWORKS` server has imported Lightning and transformers as well.
"""

import atexit
import functools
import gc
import importlib
import itertools
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

COMMAND, TORCH, FRAMEWORKS = "command", "torch", "frameworks"
_FRAMEWORKS = ("lightning", "transformers.trainer", "tensorboard.compat.tensorflow_stub")
_SHOW_EXEC = r'exec() { printf "%s\0" "$@"; exit; }; source "$0" "$@"'


def process_name(key):
    """The name of forks with this key. /proc shows them with the server's environment."""
    return f"fork-{zlib.crc32(os.fsencode(key)):x}"


class Fork:
    """As much of `subprocess.Popen` as tests use, for `python *arguments` or a run's script."""

    def __init__(self, server, key, arguments, cwd, env, stdout, stderr):
        request = [process_name(key), arguments, str(cwd), {k: str(v) for k, v in env.items()}]
        self._replies, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, open(os.devnull) as stdin:
            files = [each.fileno() for each in (theirs, stdin, stdout, stderr)]
            socket.send_fds(_server(server), [json.dumps(request).encode()], files)
        self.pid, self.returncode = int(self._replies.recv(32)), None

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._replies], [], [], timeout)[0]:
            with self._replies:
                self.returncode = int(self._replies.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server(kind):
    """The connection to a server, which ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    kept = {k: v for k, v in os.environ.items() if k in ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH")}
    with theirs:
        server = subprocess.Popen(
            [sys.executable, __file__, kind],
            env=kept | {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"},
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    atexit.register(server.kill)
    return ours


def _serve(kind):
    del sys.path[0]
    gc.disable()
    for module in pkgutil.iter_modules(importlib.import_module("snaplaunch.cli").__path__):
        importlib.import_module(f"snaplaunch.cli.{module.name}")
    warm_up()
    for name in _FRAMEWORKS if kind == FRAMEWORKS else ():
        importlib.import_module(name)
    if kind != COMMAND:
        for name in ("numpy.random", "safetensors.torch", "torch._dynamo"):
            importlib.import_module(name)
        os.execvpe, subprocess.Popen = _exec_in_place, _ForkingPopen
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    while (message := socket.recv_fds(requests, 1 << 20, 4))[0]:
        if not os.fork():
            try:
                _start_and_report(*json.loads(message[0]), *message[1])
            finally:
                os._exit(0)
        for descriptor in message[1]:
            os.close(descriptor)


def warm_up():
    """Do once what every launch would: compile our code, and start Hydra and its two parsers."""
    import hydra
    from omegaconf import OmegaConf

    from snaplaunch.release import own_code
    from snaplaunch.runs.folder import Run

    own_code._compiled = functools.cache(own_code._compiled)
    with tempfile.TemporaryDirectory() as folder:
        own_code.freeze_own_code(Run(Path(folder)))
    with hydra.initialize(version_base=None):
        config = hydra.compose(overrides=["+a.b=1e-3", "+c='x y'", "+d=[x.py,true]", "+e=${a.b}_x"])
    config.c = "${oc.env:NONE,null}/${oc.select:a.b,${e}}"
    OmegaConf.resolve(config)


def _start_and_report(name, arguments, cwd, env, replies, *streams):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return
    os.setsid()
    os.chdir(cwd)
    Path("/proc/self/comm").write_text(name)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    os.write(replies, b"%d" % os.getpid())
    if arguments[0] == "bash":
        _exec_in_place("bash", arguments, env)
    _become_python(arguments, env)


def _exec_in_place(program, command, env):
    """Ask training_cmd.sh what it would execute, and become that."""
    _, script, *options = command
    if "--setup" in Path(script).read_text():  # env.before_train_commands need their shell
        os.execve("/usr/bin/env", ["env", *command], env)
    shown = subprocess.check_output([program, "-c", _SHOW_EXEC, script, *options], env=env)
    _forget_snaplaunch()
    _become_python(os.fsdecode(shown).split("\0")[1:-1], env)


class _ForkingPopen(subprocess.Popen):
    """Runs a file or a module of this interpreter in the forked child, in place of the exec."""

    def __init__(self, args, **options):
        is_run = args[0] == "bash" and args[1].endswith("/training_cmd.sh")
        if is_run or (_is_this_python(args[0]) and "-c" not in args):
            prepare, env = options.get("preexec_fn"), options.get("env") or os.environ

            def become():
                if prepare:
                    prepare()
                if is_run:
                    _exec_in_place(args[0], args, env)
                _forget_snaplaunch()
                _take_prefix_of(args[0])
                _become_python(list(map(str, args[1:])), env, options.get("pass_fds", ()))

            options["preexec_fn"] = become
        super().__init__(args, **options)


def _is_this_python(program):
    """True for its clone too. No test changes this environment, so the two hold the same."""
    name, clone = Path(sys.prefix).name.lstrip("."), Path(program).parent.parent
    is_clone = clone.parent.name == ".snaplaunch-packages" and clone.name.startswith(f"{name}-")
    return program == sys.executable or (is_clone and (clone / "bin/pytest").exists())


def _take_prefix_of(python):
    old, prefix = sys.prefix, str(Path(python).parent.parent)
    _FIRST_PATH[:] = [each.replace(f"{old}/", f"{prefix}/") for each in _FIRST_PATH]
    sys.executable, sys.prefix = python, prefix
    for module in list(sys.modules.values()):  # for the parts that a package imports later
        if isinstance(path := getattr(module, "__dict__", {}).get("__path__"), list):
            path[:] = [each.replace(f"{old}/", f"{prefix}/") for each in path]


def _forget_snaplaunch():
    for name in [name for name in sys.modules if name.partition(".")[0] == "snaplaunch"]:
        del sys.modules[name]


def _become_python(arguments, env, kept_descriptors=()):
    """Undo what an exec would undo, run `python *arguments`, and exit as that would."""
    status = 1
    try:
        _reset(dict(env), kept_descriptors)
        _run(arguments)
        status = 0
    except SystemExit as leaving:
        if isinstance(leaving.code, int | None):
            status = leaving.code or 0
        else:
            print(leaving.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def _reset(env, kept_descriptors):
    gc.freeze()  # or an object that is collected could close a descriptor that is used anew
    gc.enable()
    bounds = [2, *sorted(kept_descriptors), max(map(int, os.listdir("/proc/self/fd"))) + 1]
    for low, high in itertools.pairwise(bounds):
        os.closerange(low + 1, high)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    os.environ.clear()
    os.environ.update(env)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    sys.stdout.reconfigure(write_through="PYTHONUNBUFFERED" in env)
    sys.path[:] = _FIRST_PATH
    if torch := sys.modules.get("torch"):  # a missing seed must not go unnoticed
        torch.default_generator.seed()
        sys.modules["numpy"].random.seed()
        torch.set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))


def _run(arguments):
    is_isolated = "-I" in arguments[:2]
    first, *rest = arguments[2:] if is_isolated else arguments  # -I -S
    if not is_isolated:
        if "PYTHONPATH" in os.environ:
            sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
            sys.modules.pop("sitecustomize", None)
            importlib.import_module("sitecustomize")
        sys.path.insert(
            0, os.getcwd() if first == "-m" else os.path.dirname(os.path.abspath(first))
        )
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


_FIRST_PATH = sys.path[1:]

if __name__ == "__main__":
    _serve(sys.argv[1])
