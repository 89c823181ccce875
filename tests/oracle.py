"""One training, written twice: for Lockstep, and as a plain PyTorch loop that shares no code with it."""

import torch
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep

EPOCHS, CLIP = 2, 0.5
HALVES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def batches():
    x = torch.randn(30, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True).sin()), 7)


class Net(lockstep.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def loss(self, x, y):
        return nn.functional.mse_loss(self.net(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def fit(precision, accumulate, make=Net):
    def run(make_trainer):
        model, options = make(), {"precision": precision}
        if precision == "16-mixed":
            kind = make_trainer().strategy.root_device.type
            options = {"precision": None, "plugins": [MixedPrecision(precision, kind)]}
        trainer = make_trainer(max_epochs=EPOCHS, accumulate_grad_batches=accumulate, gradient_clip_val=CLIP, **options)
        trainer.fit(model, batches())
        return model.state_dict()

    return run


def plain_loop(precision, accumulate, shards=1, make=Net, device="cpu"):
    dtype = torch.float64 if precision == "64-true" else torch.float32
    model = make().to(device, dtype)
    optimizer, scaler = model.configure_optimizers(), torch.amp.GradScaler(device, enabled=precision == "16-mixed")
    for _ in range(EPOCHS):
        for at, (x, y) in enumerate(batches(), 1):
            for part_x, part_y in zip(x.tensor_split(shards), y.tensor_split(shards), strict=True):
                with torch.autocast(device, HALVES.get(precision), enabled=precision in HALVES):
                    loss = model.loss(part_x.to(device, dtype), part_y.to(device, dtype))
                scaler.scale(loss * (len(part_x) / len(x) / accumulate)).backward()
            if at % accumulate == 0 or at == len(batches()):
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return model.state_dict()
