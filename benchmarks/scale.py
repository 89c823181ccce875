"""What a step costs one rank of 8 and of 64, beside stock ddp. It counts on a simulated GPU, and times nothing.

python benchmarks/scale.py [WORD ...]

The other ranks are stand-ins. It needs transformers and diffusers. Exits with 1 if a count is past its limit.
"""

import gc
import math
import os
import sys
import warnings
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import simulated_gpu.launch

if not simulated_gpu.is_active():
    os.execve(sys.executable, [sys.executable, *sys.argv], simulated_gpu.launch.environment())

import diffusers
import torch
import torchvision
import transformers as hf
from simulated_gpu import counting, kernels
from stand_ins import Program, under_lockstep, under_stock_ddp
from torch import nn
from torch.nn import functional as F
from torchvision.models import detection

from lockstep.tables import table

RANKS = (8, 64)
LIMITS = {"flops": 1.15, "drawn": 1.3, "memory": 1.3, "kernels": math.inf}  # times stock's


def language_model(kind, config, rows, length, is_padded=False):
    ids = torch.randint(3, config.vocab_size, (rows, length))
    mask = torch.arange(length) < torch.linspace(length // 2 if is_padded else length, length, rows)[:, None]
    loss = lambda net, ids, mask: net(input_ids=ids, attention_mask=mask, labels=ids).loss  # noqa: E731
    return Program(kind(config), (ids, mask.long()), loss, torch.bfloat16)


def mixtral():
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = hf.MixtralConfig(vocab_size=4000, num_hidden_layers=2, **sizes)
    return language_model(hf.MixtralForCausalLM, config, 4, 256)


def classifier(make, rows, dtype=None):
    batch = (torch.rand(rows, 3, 224, 224), torch.randint(1000, (rows,)))
    return Program(make(), batch, lambda net, x, y: F.cross_entropy(net(x), y), dtype)


def unet():
    def loss(net, x):
        noise = torch.randn_like(x)
        times = torch.randint(1000, (len(x),), device=x.device)
        return F.mse_loss(net(x + noise, times).sample, noise)

    net = diffusers.UNet2DModel(block_out_channels=(32, 64, 64, 64), layers_per_block=1, dropout=0.1)
    return Program(net, (torch.rand(32, 3, 64, 64),), loss)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(80, 256, 3, batch_first=True, dropout=0.2, bidirectional=True)
        self.head = nn.Linear(512, 500)

    def forward(self, x):
        return self.head(self.lstm(x)[0]).log_softmax(-1).transpose(0, 1)


def speech():
    batch = (torch.randn(64, 100, 80), torch.randint(1, 500, (64, 20)), torch.full((64,), 100), torch.full((64,), 20))
    return Program(Speech(), batch, lambda net, x, *targets: F.ctc_loss(net(x), *targets))


def detector(make, has_masks=False):
    """With pictures of 400 pixels, where torchvision's default is 800. That makes the counts quicker, and no kinder."""
    boxes = torch.tensor([[40.0, 40, 200, 240], [150, 100, 380, 300]])
    target = {"boxes": boxes, "labels": torch.tensor([1, 2])}
    if has_masks:
        target["masks"] = torch.ones(2, 400, 400, dtype=torch.uint8)
    net = make(weights=None, weights_backbone=None, min_size=400, max_size=400)
    batch = (list(torch.rand(2, 3, 400, 400)), [target, target])
    return Program(net, batch, lambda net, pictures, targets: sum(net(pictures, targets).values()))


PROGRAMS = {
    "BERT-base": partial(language_model, hf.BertForMaskedLM, hf.BertConfig(), 8, 512, is_padded=True),
    "GPT-2": partial(language_model, hf.GPT2LMHeadModel, hf.GPT2Config(), 4, 1024),
    "ViT-B/16": partial(classifier, torchvision.models.vit_b_16, 16, torch.bfloat16),
    "ResNet-50": partial(classifier, torchvision.models.resnet50, 8),
    "UNet": unet,
    "LSTM with CTC": speech,
    "Mixtral": mixtral,
}
DETECTORS = {
    "Faster R-CNN": partial(detector, detection.fasterrcnn_resnet50_fpn),
    "Mask R-CNN": partial(detector, detection.maskrcnn_resnet50_fpn, has_masks=True),
    "RetinaNet": partial(detector, detection.retinanet_resnet50_fpn),
}


def skip_values():
    """Dropout and attention are slow to simulate, and no count depends on their values. So they give zeros."""

    def zeros(drawn, launch, *args, **kwargs):
        counting.add("drawn", launch.device.index, drawn(*args))
        for result in launch.results:
            if isinstance(result, torch.Tensor) and result.ndim:
                result.zero_()
        return []

    def scores(at):
        return lambda query, key, *rest: query.shape[:3].numel() * key.shape[2] * bool(rest[at:] and rest[at])

    aten = torch.ops.aten
    drawn = {
        aten.native_dropout: lambda x, *_: x.numel(),
        aten._scaled_dot_product_flash_attention: scores(1),
        aten._scaled_dot_product_efficient_attention: scores(3),
        aten._scaled_dot_product_flash_attention_backward: lambda *_: 0,
        aten._scaled_dot_product_efficient_attention_backward: lambda *_: 0,
    }
    kernels.FILLED.update({operator.default: partial(zeros, count) for operator, count in drawn.items()})


def skip_products(skips):
    """The same for matrix products, unless the model chooses rows by their values."""

    def zeros(_device, *factors, **_):
        return factors[-1].new_zeros(len(factors[-2]), factors[-1].shape[1])

    for operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
        kernels.BORROWED.pop(operator, None)
        if skips:
            kernels.BORROWED[operator] = zeros


def counted(side, make, *arguments):
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    return side(make(), *arguments)


def limit(name, count, ranks):
    if name in DETECTORS:
        return 1.5 if (count, ranks) == ("memory", 8) else math.inf
    return 1.2 if (name, count) == ("ResNet-50", "kernels") else LIMITS[count]


def main(words):
    rows = [["", "stock's GB", "its operators", "ranks", "arithmetic", "drawn", "peak memory", "operators"]]
    misses = []
    for name, make in (PROGRAMS | DETECTORS).items():
        if words and not any(word in name for word in words):
            continue
        skip_products(name != "Mixtral" and name not in DETECTORS)
        stock = counted(under_stock_ddp, make, RANKS[0], name == "ResNet-50")  # which gets SyncBatchNorm
        for ranks in RANKS:
            ours = counted(under_lockstep, make, ranks)
            ratios = {count: ours[count] / stock[count] for count in LIMITS if stock[count]}
            cells = [f"{ratios[count]:.2f}" if count in ratios else "" for count in LIMITS]
            rows.append([name, f"{stock['memory'] / 1e9:.2f}", stock["kernels"], ranks, *cells])
            misses += [f"{name}, {ranks} ranks: {each}" for each in ratios if ratios[each] > limit(name, each, ranks)]
            print(*rows[-1], file=sys.stderr)
    print(table(rows), *misses, sep="\n")
    return bool(misses)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    skip_values()
    sys.exit(main(sys.argv[1:]))
