"""The pretrained language model under the adapters: its architecture, its layers and its weights."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lockstep import UsageError

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedConfig, PreTrainedModel

ALL_LINEAR = "all-linear"  # peft's word for every linear layer but the output's
CHOOSE_A_MODEL = (
    "Set model.name to a causal language model on the Hugging Face hub, such as HuggingFaceTB/SmolLM2-135M-Instruct, "
    "or to its folder."
)
# A checkpoint may be a stranger's, so its config chooses sizes, and no code, kernel or file.
_UNSAFE_KEYS = ("auto_map", "custom_pipelines", "quantization_config", "transformers_weights", "_name_or_path")


def cause_of(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars and reports. What goes wrong is raised all the same."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def fetch_architecture(name: str) -> str:
    """Return the config of a model on the hub or in a folder, as JSON."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub and the configs' checks share no narrower type
        raise UsageError(f"Cannot get the config of {name} ({cause_of(error)}). {CHOOSE_A_MODEL}") from error
    # transformers also builds BERT as a "causal" model, in which each token sees the one that it should predict.
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"{name} is a {config.model_type} model, which does not continue a text. {CHOOSE_A_MODEL}")
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} is quantized. Set model.name to the model that it was made from.")
    return config.to_json_string(use_diff=False)


def located(name: str, folders: Mapping[str, str]) -> str:
    """Return the folder that `name` meant when the run began, if it is still there, from any working directory."""
    if name in folders and Path(folders[name]).is_dir():
        return folders[name]
    return name


def config_of(architecture: str) -> "PreTrainedConfig":
    from transformers import AutoConfig

    return AutoConfig.for_model(**json.loads(architecture, object_hook=_without_unsafe_keys))


def _without_unsafe_keys(section: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in section.items() if key not in _UNSAFE_KEYS and "implementation" not in key}


def positions_of(architecture: str) -> int | None:
    """Return the most tokens that the model takes, if it has a limit."""
    return getattr(config_of(architecture).get_text_config(), "max_position_embeddings", None)


def build(architecture: str, dtype: torch.dtype) -> "PreTrainedModel":
    """Build the layers with uninitialised weights. Drawing a large model's at random would take minutes."""
    from transformers import AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    with no_init_weights():
        base = AutoModelForCausalLM.from_config(config_of(architecture), dtype=dtype, trust_remote_code=False)
    base.tie_weights()  # which is otherwise a part of drawing them
    return base


def with_adapters(
    base: "PreTrainedModel", rank: int, alpha: float, dropout: float, targets: str | Sequence[str]
) -> "PeftModel":
    """Freeze `base`, and give float32 adapters to the linear layers whose names end in one of `targets`."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    if rank < 1 or alpha <= 0 or not 0 <= dropout < 1:
        raise UsageError("model.rank must be at least 1, model.alpha above 0, and model.dropout from 0 to below 1.")
    output = base.get_output_embeddings()
    linear = {
        f".{path}": layer
        for path, layer in base.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not output
    }
    wanted = [str(target) for target in targets] if isinstance(targets, list | tuple) else [str(targets)]
    is_all = wanted == [ALL_LINEAR]
    # peft objects only if no name at all matches.
    unknown = [target for target in wanted if not any(path.endswith(f".{target}") for path in linear)]
    if not is_all and (unknown or not wanted):
        names = ",".join(dict.fromkeys(path.rpartition(".")[2] for path in linear))
        raise UsageError(
            f"model.targets names {', '.join(unknown) or 'nothing'}, which is no inner linear layer of this model. "
            f"Use model.targets={ALL_LINEAR}, or some of model.targets=[{names}]."
        )
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]  # peft only divides it by the rank
        lora_dropout=dropout,
        target_modules=ALL_LINEAR if is_all else wanted,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),  # GPT-2 stores them transposed
    )
    try:
        return get_peft_model(base, config)
    except ValueError as error:  # some architectures have linear layers that take no adapter
        raise UsageError(f"peft refuses these layers ({cause_of(error)}). Name others in model.targets.") from error


def fill(net: "PeftModel", name: str, architecture: str) -> None:
    """Copy the pretrained weights into `net`. They are read in their file's dtype, so that none is converted twice."""
    from peft import set_base_model_state_dict
    from transformers import AutoModelForCausalLM

    config = config_of(architecture)
    config.dtype = None
    try:
        with quietly():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, config=config, dtype="auto", trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # the hub, safetensors and torch share no narrower type
        raise UsageError(
            f"Cannot get the weights of {name} ({cause_of(error)}). If that model has moved, give its place as "
            "model.name. If its model.safetensors is damaged, copy or download that file again."
        ) from error
    pretrained, report = loaded
    if report["missing_keys"]:  # transformers has drawn these at random
        raise UsageError(f"The weights in {name} lack {min(report['missing_keys'])}. {CHOOSE_A_MODEL}")
    set_base_model_state_dict(net, pretrained.state_dict())
