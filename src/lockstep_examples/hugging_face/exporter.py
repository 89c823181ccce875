"""Writes the adapters, or the model with the adapters merged in, as a folder that `from_pretrained` loads."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lockstep.run.exporter import FolderExporter
from lockstep_examples.hugging_face.base_model import config_of, positions_of, quietly
from lockstep_examples.hugging_face.chat import Chat

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

CONVERSATION = (
    {"role": "user", "content": "Which of 12, 345 and 6,789 is largest?\n  Say it's so, s'il vous plaît."},
    {"role": "assistant", "content": "The last one."},
)


class LoraExporter(FolderExporter):
    """Works in float32, since bfloat16 would round much of the adapters away as they are merged."""

    def __init__(self, net: "PeftModel", chat: Chat, name: str, architecture: str) -> None:
        self.base_dtype = net.get_input_embeddings().weight.dtype
        self.net = net.float()
        self.tokenizer = chat.tokenizer
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.architecture = architecture

    def outputs(self) -> dict[str, Tensor]:
        return self._outputs(self.net, self.tokenizer)

    def write(self, folder: Path, merge: bool) -> None:
        with quietly():
            self.tokenizer.save_pretrained(folder)
            if merge:
                self.net.merge_and_unload().save_pretrained(folder)
            else:
                self.net.active_peft_config.base_model_name_or_path = self.name
                self.net.save_pretrained(str(folder), save_embedding_layers=False)
                self.net.generation_config.save_pretrained(folder)
                (folder / "README.md").unlink()  # peft's empty form for a model card

    def outputs_of(self, folder: Path, merge: bool) -> dict[str, Tensor]:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM, AutoTokenizer

        with quietly():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if merge:
                return self._outputs(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False), tokenizer)
            base = AutoModelForCausalLM.from_pretrained(
                self.name, config=config_of(self.architecture), dtype=self.base_dtype, trust_remote_code=False
            )
            return self._outputs(PeftModel.from_pretrained(base.float(), folder, torch_device="cpu"), tokenizer)

    def _outputs(self, net: nn.Module, tokenizer: "PreTrainedTokenizerBase") -> dict[str, Tensor]:
        tokens = torch.tensor([tokenizer.apply_chat_template(list(CONVERSATION), return_dict=False)])
        logits = net.eval()(input_ids=tokens[:, : positions_of(self.architecture)]).logits
        return {"tokens": tokens, "logits": logits}
