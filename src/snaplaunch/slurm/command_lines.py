"""Read the options of sbatch and srun as they do. This file must stay valid for Python 3.8."""

from __future__ import annotations

import re
from collections.abc import Sequence

OF_THE_STEP = r"container[\w-]*|multi-prog|het-group"  # srun's options that no task can follow
_SHORT = (
    "A=account B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir d=dependency "
    "E=preserve-env e=error F=nodefile G=gpus H=hold I=immediate i=input J=job-name "
    "K=kill-on-bad-exit k=no-kill L=licenses l=label M=clusters m=distribution N=nodes n=ntasks "
    "O=overcommit o=output p=partition Q=quiet q=qos r=relative S=core-spec s=oversubscribe "
    "T=threads t=time u=unbuffered v=verbose W=wait w=nodelist X=disable-status x=exclude "
    "Z=no-allocate a=array"
)
_WITHOUT_VALUE = (  # some of these may have one after `=`
    "bcast compress contiguous disable-status exact exclusive get-user-env hold ignore-pbs "
    "immediate kill-on-bad-exit label multi-prog nice no-allocate no-kill no-requeue overcommit "
    "overlap oversubscribe parsable preserve-env propagate pty quiet quit-on-interrupt reboot "
    "requeue spread-job test-only unbuffered use-min-nodes verbose x11"
)
_WITH_VALUE = (  # enough to tell what an abbreviation means, where that matters to us
    "account array chdir constraint cpus-per-gpu cpus-per-task dependency error export "
    "export-file gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags input job-name "
    "mail-type mail-user mem mem-per-cpu mem-per-gpu nodelist nodes ntasks ntasks-per-core "
    "ntasks-per-gpu ntasks-per-node open-mode output partition signal tasks-per-node time "
    "time-min wait wait-all-nodes wrap"
)
_LONG_NAMES = dict(pair.split("=") for pair in _SHORT.split())
_KNOWN = (*_WITHOUT_VALUE.split(), *_WITH_VALUE.split())
_ALIASES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir"}


def options_in(words: Sequence[str], program: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the leading options by their long names, and the words after them.

    A flag has an empty value. Raise ValueError for what the program would refuse.
    """
    flags = {*_WITHOUT_VALUE.split(), *(["wait"] if program == "sbatch" else [])}
    rest, options = list(words), []
    while rest and re.match(r"-.", rest[0]) and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            name = _written_out(name)
        elif word[1] in _LONG_NAMES:
            name, has_value, value = _LONG_NAMES[word[1]], word[2:], word[2:]
            if name in flags and value[:1].isalpha():  # as in -lu
                rest.insert(0, f"-{value}")
                value = ""
        else:
            raise ValueError(f"{program} has no option {word[:2]}")
        if not has_value and name not in flags:
            is_known = name in _KNOWN or name in _LONG_NAMES.values()
            if rest and (is_known or not rest[0].startswith("-")):
                value = rest.pop(0)
            elif is_known:
                raise ValueError(f"{word} needs a value")
        options.append((name, value))
    return options, rest


def _written_out(name: str) -> str:
    longer = [known for known in _KNOWN if known.startswith(name)]
    name = longer[0] if len(longer) == 1 else name
    return _ALIASES.get(name, name)
