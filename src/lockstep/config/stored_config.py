"""The config of eval.py and `lockstep export`: the command's own, with the model and the data of a checkpoint."""

from omegaconf import OmegaConf

from lockstep import UsageError
from lockstep.config import settings, validation
from lockstep.config.overrides import key_of, value_of
from lockstep.config.request import Request
from lockstep.config.settings import SHARED_DATA_KEYS
from lockstep.run_folder import trust
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import refuse_redacted


def merged(own: Config, trained: Config, request: Request) -> Config:
    """Return `own` with the model, the data, the seed and the precision of `trained`, and the overrides for those.

    Nothing else comes from the checkpoint, and these only once they are checked, since it may be a stranger's.
    """
    if not all(isinstance(trained.get(key), dict) for key in ("model", "data")):
        raise UsageError(f"The config in {own['ckpt_path']} has no model or no data. The file is damaged.")
    taken = {
        "model": trained["model"],
        "data": dict.fromkeys(SHARED_DATA_KEYS) | trained["data"],
        "seed": trained.get("seed"),
    }
    trust.check_harmless(taken, own["trust"])
    taken = _overridden(taken, request.on_stored_config)
    refuse_redacted(flatten(taken), given=[key_of(each) for each in request.on_stored_config])

    config = own | taken
    if not config["trainer"]["precision"]:
        config["trainer"]["precision"] = flatten(trained).get("trainer.precision")
    _take_pictures(config, flatten(trained), request)
    validation.check(config)
    return config


def _overridden(taken: Config, overrides: list[str]) -> Config:
    node = OmegaConf.create(taken)
    # A choice from a group comes first, since it replaces the section that the others change.
    for override in sorted(overrides, key=lambda each: "." in key_of(each)):
        key = key_of(override)
        if key in ("data", "model"):
            section = settings.unresolved(Request("train", [override]).compose())[key]
            if key == "data":
                section |= {name: node.data[name] for name in SHARED_DATA_KEYS}
            node[key] = section
        else:
            OmegaConf.update(node, key, value_of(override), merge=False)
    resolved = settings.resolve(node)
    return {key: resolved[key] for key in taken}


def _take_pictures(config: Config, trained: Config, request: Request) -> None:
    """Have the callback for pictures draw what it drew in training. `trained` is flat."""
    pictures = config.get("callbacks", {}).get("pictures")
    draw = trained.get("callbacks.pictures.draw._target_")
    if pictures and "draw" not in pictures and trust.is_trusted(draw, config["trust"]):
        pictures["draw"] = {"_target_": draw, "_partial_": True}
        if "callbacks.pictures.rows" not in map(key_of, request.overrides):
            pictures["rows"] = trained.get("callbacks.pictures.rows")
