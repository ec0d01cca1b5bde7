"""Write a checkpoint's weights for other tools. It needs torch, so `export` starts it."""

import shutil
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from snaplaunch.checkpoints import single_file, untrusted, weights
from snaplaunch.checkpoints.manifest import (
    HAND_WRITTEN,
    MANIFEST_FILE,
    SHARDED,
    STATE_FILE,
    Manifest,
    is_checkpoint,
)
from snaplaunch.checkpoints.models import Model, described, unwrapped
from snaplaunch.checkpoints.restoring import copy_of
from snaplaunch.checkpoints.shards import Saved
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import publishing, read_record
from snaplaunch.common.wording import count, os_error, say, some
from snaplaunch.runs.failures import SetupError
from snaplaunch.runs.output import Output

Weights = dict[str, Any]

_USUAL = ("model", "state_dict", "model_state_dict", "model_state", "net", "network")
_OF_TRAINING = (
    *("optimizer*", "scheduler*", "scaler*", "rng_state*", "random_states*", "sampler*"),
    *("trainer_state.json", "training_args.bin", "global_step*"),
)


def export(origin: Path, output: Output, target: Path, wanted: str) -> None:
    """`wanted` names one of several models, or is empty."""
    is_file = target.suffix == ".safetensors"
    is_published = origin.is_dir() and any(origin.glob("*config.json"))
    if is_published and not is_checkpoint(origin) and not is_file:
        with publishing(target) as partial:
            shutil.copytree(origin, partial, ignore=shutil.ignore_patterns(*_OF_TRAINING))
        return say(f"Wrote {target}, the model in {origin}.")
    known = described(output)
    models = _of_a_checkpoint(origin, known) if is_checkpoint(origin) else _of_a_script(origin)
    name = _choose(models, wanted)
    model = known.get(name, Model({})) if is_checkpoint(origin) else Model({})
    tensors = _complete(models[name], model, is_published=bool(model.published) and not is_file)
    with publishing(target) as partial:
        if not is_file:
            partial.mkdir()
            for other in (output.models / model.folder).iterdir() if model.folder else ():
                (shutil.copytree if other.is_dir() else shutil.copyfile)(
                    other, partial / other.name
                )
        file = "adapter_model.safetensors" if model.is_adapter else "model.safetensors"
        safetensors.torch.save_file(
            tensors, partial if is_file else partial / file, {"format": "pt"}
        )
    say(f"Wrote {target}: {count(len(tensors), 'tensor')} of {name or 'the model'} in {origin}.")
    if others := [other for other in models if other != name]:
        say(f"For {some(others)}, add --model NAME.")
    if not (is_file or model.folder):
        say("It has no config.json, since the run does not describe a model of transformers.")
    return None


def _of_a_checkpoint(path: Path, known: Mapping[str, Model]) -> dict[str, Weights]:
    manifest = read_record(path / MANIFEST_FILE, Manifest)
    if manifest.format == SHARDED:
        from snaplaunch.checkpoints import sharded

        if manifest.fit:
            return {"": sharded.read_adapted_weights(path)}
        state = sharded.read(path)
    elif manifest.fit:
        state = untrusted.read(path / STATE_FILE)
        found = state["model" if "model" in state else "state_dict"]
        if manifest.fit.framework != HAND_WRITTEN or not known:
            return {"": found}
        parts = {name: _below(name, found, model) for name, model in known.items()}
        return {name: part for name, part in parts.items() if part}
    else:
        state = single_file.read(path)
    return {
        name: part for name, part in state["shared"].items() if name in known or _are_weights(part)
    }


def _below(name: str, found: Weights, model: Model) -> Weights:
    return {key: found[f"{name}.{key}"] for key in model.weights if f"{name}.{key}" in found}


def _of_a_script(path: Path) -> dict[str, Weights]:
    if (adapter := path / "adapter_model.safetensors").is_file():
        path = adapter
    if not (path.is_file() and zipfile.is_zipfile(path)):
        try:
            return {"": weights.read(path)}
        except Exception as error:  # torch raises many kinds for a file that is not its own
            raise Refusal(f"{path} holds no weights that torch or safetensors wrote.") from error
    state, found = untrusted.read(path), {}
    for key in state:
        with suppress(SetupError):  # such as the script's arguments
            found[key] = state[key]
    models = {name: part for name, part in found.items() if _are_weights(part)}
    return models or ({"": found} if _are_weights(found) else {})


def _are_weights(part: object) -> bool:
    return (
        isinstance(part, dict) and bool(part) and all(isinstance(v, Saved) for v in part.values())
    )


def _choose(models: Mapping[str, Weights], wanted: str) -> str:
    if not models:
        raise Refusal("The newest checkpoint holds no state dict of a model.")
    for name in [wanted] if wanted else _USUAL:
        fits = [own for own in models if name in (own, own.rpartition(".")[2])]
        if len(fits) == 1:
            return fits[0]
    if wanted or len(models) > 1:
        raise Refusal(f"Choose with --model among: {', '.join(filter(None, models)) or 'none'}.")
    return next(iter(models))


def _complete(saved: Weights, model: Model, *, is_published: bool) -> dict[str, torch.Tensor]:
    """Return whole tensors under the names to write, with tied weights under each of theirs."""
    found = {unwrapped(key): value for key, value in saved.items() if isinstance(value, Saved)}
    for name, first in model.weights.items():
        found |= {first: found[name]} if name in found else {}
    found |= {name: found[first] for name, first in model.weights.items() if first in found}
    names = model.published if is_published or model.is_adapter else model.weights
    missing = [name for name in names if name not in found]
    if missing and is_published and not model.is_adapter:
        raise Refusal(
            f"The checkpoint lacks weights that did not train, such as {missing[0]}.",
            "Export the others to a file that ends in .safetensors, and load it with strict=False.",
        )
    if missing and not model.is_adapter:
        say(f"It lacks {some(missing, 2)}, which did not train. Load it with strict=False.")
    if is_published or model.is_adapter:
        found = {names[name]: found[name] for name in names if name in found}
    return {name: copy_of(value, None, None).contiguous() for name, value in found.items()}


if __name__ == "__main__":
    try:
        export(Path(sys.argv[1]), Output(Path(sys.argv[2])), Path(sys.argv[3]), sys.argv[4])
    except (Refusal, SetupError, OSError) as error:
        say(os_error(error) if isinstance(error, OSError) else str(error), to_stderr=True)
        sys.exit(2)
