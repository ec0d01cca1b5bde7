"""The commands: parse, call, print. Each is a module here, named in `COMMANDS`."""

COMMANDS = {
    "launch": "compose a config, freeze the code and train",
    "rehearse": "test, in a few steps, whether a launch would resume exactly",
    "fork": "go on from a run's checkpoint, on today's code or with other settings",
    "status": "show all runs, a sweep's trials, or one run's attempts",
    "logs": "print a run's logs, across links",
    "cancel": "save and stop runs or sweeps",
    "exec": "run a command on a run's frozen code, interpreter and variables",
    "verify": "check a run's release, checkpoints and packages",
    "diff": "show how two runs, or a run and the checkout, differ",
    "compare": "rank runs by a metric",
    "report": "write an HTML page about runs",
    "note": "attach a line of text to a run",
    "export": "write a run's newest weights in a form that other tools load",
    "delete": "move runs to the trash",
    "gc": "list old checkpoints and leftovers, and delete them if you agree",
    "remote": "name a cluster, for --on",
    "fetch": "with --on, copy runs' records, metrics and logs to this machine",
    "init": "write a minimal project here, overwriting nothing",
    "completion": "print a script that makes Tab complete commands and runs in bash",
}
