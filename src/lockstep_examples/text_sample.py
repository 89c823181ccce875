"""Lets a language model write."""

from pathlib import Path

import torch
from torch import nn

from lockstep import notice
from lockstep.files import write_atomically
from lockstep.lightning_api import pl


@torch.no_grad()
def generate(
    model: nn.Module, prompt: str = "", size: int = 400, context: int = 128, temperature: float = 0.7, seed: int = 0
) -> str:
    """Return the prompt, and `size` more bytes drawn one by one. The model sees the last `context` of them."""
    text = list(prompt.encode())
    generator = torch.Generator().manual_seed(seed)
    device = next(model.parameters()).device
    for _ in range(size):
        # The last place is the one to fill. Its own value plays no part.
        window = torch.tensor([[*text, 0][-context:]], device=device)
        logits = model(window)[0, -1].double().cpu()
        probabilities = (logits / temperature).softmax(0)
        text.append(int(torch.multinomial(probabilities, 1, generator=generator)))
    return bytes(text).decode(errors="replace")


class TextSample(pl.Callback):
    """Writes sample.txt after the test, and so with the best weights."""

    def __init__(self, dirpath: str, prompt: str = "", size: int = 400, context: int = 128) -> None:
        self.path = Path(dirpath, "sample.txt")
        self.prompt = str(prompt)
        self.size = size
        self.context = context

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        text = generate(pl_module, self.prompt, self.size, self.context)  # on all ranks: each may hold some weights
        if trainer.is_global_zero:
            write_atomically(self.path, text)
            notice(f"Wrote a sample to {self.path}.")
