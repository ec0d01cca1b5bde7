"""Turn `sbatch_args` and `srun_args` into options, and refuse those that cannot work."""

import re
from collections.abc import Mapping

from snaplaunch.common.errors import Refusal

Value = str | int | float | bool | None

_LAYOUT = "Use num_nodes, num_gpus and procs_per_node; Slurm starts one task on each node."
_LOGS = "Each link logs to slurm_N.log in the run folder."
_OURS = "snaplaunch needs to set it."
_CLASHES = {
    **dict.fromkeys(
        ("nodes", "ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"), _LAYOUT
    ),
    **dict.fromkeys(("gpus", "gpus-per-task", "gpus-per-socket"), _LAYOUT),
    **dict.fromkeys(("output", "error", "open-mode"), _LOGS),
    **dict.fromkeys(("chdir", "parsable", "hold", "wrap", "wait", "test-only", "quiet"), _OURS),
    "kill-on-bad-exit": _OURS,
    "signal": "Use signal_lead_seconds, and script_signal for a script.",
    "dependency": "Use job_sequence_length for a chain, and wait_for to follow another run.",
    "array": "Use a sweep (-m).",
    "export": "Jobs inherit your environment. Add to it with env.variables.",
}
RIVALS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"cpus-per-task", "cpus-per-gpu"})
_WARNING_JITTER = 60  # Slurm may send its warning this much too early
_DEFAULT_LEAD = 120


def chosen(section: str, given: Mapping[str, Value], defaults: Mapping[str, str]) -> dict[str, str]:
    """The user's options over our defaults: `true` is a bare flag, and `null` removes."""
    options = dict(defaults)
    for key, value in given.items():
        name = key.replace("_", "-")
        if value is None or value is False or value == "":
            options.pop(name, None)
            continue
        if len(name) == 1:
            raise Refusal(f"{section}.{key}: use the option's long name.")
        for ours, way_out in _CLASHES.items():
            if ours.startswith(name):  # Slurm takes abbreviations
                raise Refusal(
                    f"{section}.{key} clashes with how snaplaunch handles --{ours}.", way_out
                )
        options[name] = "" if value is True else str(value)
    return options


def sbatch_options(
    given: Mapping[str, Value], *, name: str, nodes: int, gpus: int, cpus: int
) -> dict[str, str]:
    typed = chosen("sbatch_args", given, {})
    defaults = {"job-name": name, "nodes": str(nodes), "ntasks-per-node": "1"}
    if not typed.keys() & {"cpus-per-gpu", "exclusive", "mincpus"}:
        defaults["cpus-per-task"] = str(cpus)
    if gpus and "gpus-per-node" not in typed:
        defaults["gres"] = f"gpu:{gpus}"
    options = chosen("sbatch_args", given, defaults)
    options |= {"nodes": str(nodes), "ntasks-per-node": "1"}

    if "gpus-per-node" in typed:
        options["gpus-per-node"] = _with_count("gpus_per_node", typed["gpus-per-node"], gpus)
    if "gres" in typed:
        items = typed["gres"].split(",")
        if "gres" in defaults and not any(re.match(r"gpu(:|$)", item) for item in items):
            items.append("gpu")
        options["gres"] = ",".join(
            _with_count("gres", item, gpus) if re.match(r"gpu(:|$)", item) else item
            for item in items
        )
    for rivals in RIVALS:
        if len(both := sorted(rivals & options.keys())) > 1:
            raise Refusal(
                f"Slurm takes only one of --{' and --'.join(both)}. Set the other to null."
            )
    if "time" in options:
        seconds(options["time"])
    return options


def for_slots(options: Mapping[str, str], slots: int, gpus: int, per_gpu: int) -> dict[str, str]:
    """Turn one trial's options into those of a job with `gpus` GPUs that runs `slots` at a time."""
    factors = dict.fromkeys(("cpus-per-task", "mincpus", "mem", "tmp"), slots)
    factors |= dict.fromkeys(("cpus-per-gpu", "mem-per-gpu"), per_gpu)
    scaled = dict(options)
    for name in factors.keys() & options.keys():
        if size := re.fullmatch(r"(\d+)(\D*)", options[name]):  # Slurm refuses any other
            scaled[name] = f"{int(size[1]) * factors[name]}{size[2]}"
    if "gpus-per-node" in options:
        scaled["gpus-per-node"] = re.sub(r"\d+$", str(gpus), options["gpus-per-node"])
    if "gres" in options:
        scaled["gres"] = re.sub(r"(?<![^,])(gpu:(?:[^,]*:)?)\d+", rf"\g<1>{gpus}", options["gres"])
    return scaled


def _with_count(key: str, request: str, gpus: int) -> str:
    """Complete `gpu:a100` with the number of GPUs, or check the number that it has."""
    count = request.rpartition(":")[2]
    if not gpus or (count.isdigit() and int(count) != gpus):
        raise Refusal(
            f"sbatch_args.{key} asks for {request}, but num_gpus={gpus}.", "Make them agree."
        )
    return request if count.isdigit() else f"{request}:{gpus}"


def seconds(limit: str) -> int | None:
    """A Slurm time, rounded up to minutes as Slurm does. None is unlimited."""
    if limit.upper() in ("UNLIMITED", "INFINITE", "NONE", "-1"):
        return None
    try:
        return -(-exact_seconds(limit) // 60) * 60 or None
    except ValueError:
        raise Refusal(
            f"sbatch_args.time={limit} is not a Slurm time.",
            'Write minutes, "HH:MM:SS" or "D-HH:MM:SS".',
        ) from None


def exact_seconds(time: str) -> int:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", time)
    if not match:
        raise ValueError(f"{time} is not a Slurm time")
    days, *parts = match.groups()
    numbers = [int(part) for part in parts if part]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(numbers, units, strict=False))


def lead_of(options: Mapping[str, str]) -> int:
    """The seconds before its limit at which a job with these options is warned."""
    return int(options["signal"].rpartition("@")[2])


def warning_lead(asked: int | None, limit: int | None) -> int:
    """How long before the time limit the ranks are asked to save."""
    if asked is None:
        return (
            _DEFAULT_LEAD
            if limit is None
            else max(5, min(_DEFAULT_LEAD, (limit - _WARNING_JITTER) // 2))
        )
    if asked > 65535:
        raise Refusal(f"signal_lead_seconds={asked} is over Slurm's limit of 65535.")
    if limit is not None and asked + _WARNING_JITTER >= limit:
        raise Refusal(
            f"signal_lead_seconds={asked} does not fit a time limit of {limit} s: Slurm may warn "
            f"{_WARNING_JITTER} s early, which leaves no time to train.",
            "Raise sbatch_args.time, or lower the lead or leave it null.",
        )
    return asked
