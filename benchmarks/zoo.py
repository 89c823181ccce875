"""Real architectures at a tiny size, on two shards: is each step one device's, and does it gather an activation?

python benchmarks/zoo.py [WORD]

It needs timm and transformers. Exits with 1 if a model differs or gathers.
"""

import copy
import sys
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import partial

import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional as F

from lockstep.sharding import splitting, steps
from lockstep.sharding.communication import transport
from lockstep.sharding.mesh import Mesh

ROWS, LENGTH, WORDS = 4, 12, 64
LARGEST = 8 * ROWS * LENGTH  # elements of a gather that count as labels, masks or one value for each sample
INNER = ("/lockstep/", "/torch/")


def pictures(make, size=32):
    def loss(net, x, y):
        out = net(x)
        out = out["out"].mean((2, 3)) if isinstance(out, dict) else getattr(out, "logits", out)
        return F.cross_entropy(out, y)

    return lambda: (make(), loss, (torch.randn(ROWS, 3, size, size), torch.randint(10, (ROWS,))))


def text(kind, name, **sizes):
    def make():
        small = dict(vocab_size=WORDS, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
        ids = torch.randint(3, WORDS, (ROWS, LENGTH))
        mask = (torch.arange(LENGTH) < torch.randint(5, LENGTH + 1, (ROWS, 1))).long()
        labels = torch.randint(2, (ROWS,)) if "Classif" in kind else ids.masked_fill(mask == 0, -100)
        config = hf.AutoConfig.for_model(name, pad_token_id=0, decoder_start_token_id=0, **small | sizes)
        net = getattr(hf, f"AutoModelFor{kind}").from_config(config)
        return net, lambda net, x, mask, y: net(input_ids=x, attention_mask=mask, labels=y).loss, (ids, mask, labels)

    return make


def layer(make, shape, call=lambda net, x: net(x)):
    def loss(net, x):
        out = call(net, x)
        return (out[0] if isinstance(out, tuple) else out).sin().mean()

    return lambda: (make(), loss, (torch.randn(ROWS, *shape),))


def criterion(make, *targets):
    return lambda: (
        nn.Linear(200, 200),
        lambda net, x, *y: make()(net(x).sigmoid(), *y),
        (torch.randn(ROWS, 200), *(each() for each in targets)),
    )


def packed(net, x):
    lengths = torch.tensor([LENGTH, 5, 9, 7])
    out, _ = net(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return nn.utils.rnn.pad_packed_sequence(out, batch_first=True)


TIMM = """test_resnet test_efficientnet test_efficientnet_gn test_byobnet test_nfnet test_convnext test_vit test_vit3
    test_mambaout mobilenetv3_small_050 regnetx_002 lcnet_035 edgenext_xx_small mobilevit_xxs"""
TORCHVISION = "resnet18 squeezenet1_1 shufflenet_v2_x0_5 mobilenet_v2 mnasnet0_5 regnet_y_400mf efficientnet_b0"
SEQ2SEQ = dict(d_model=16, decoder_layers=1, decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32)
REAL, CLASS, SIGN = partial(torch.rand, ROWS, 200), partial(torch.randint, 200, (ROWS,)), partial(torch.ones, ROWS)
ZOO = {
    **{
        f"timm {name}": pictures(
            partial(timm.create_model, name, num_classes=10, drop_rate=0.1, drop_path_rate=0.1),
            160 if "_vit" in name else 64,
        )
        for name in TIMM.split()
    },
    **{
        f"torchvision {name}": pictures(partial(torchvision.models.get_model, name, num_classes=10), 64)
        for name in TORCHVISION.split()
    },
    "torchvision vit": pictures(partial(torchvision.models.VisionTransformer, 32, 8, 1, 2, 16, 32, 0.1, 0.1, 10)),
    "torchvision swin": pictures(
        partial(torchvision.models.SwinTransformer, [4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=10)
    ),
    "torchvision lraspp": pictures(
        partial(torchvision.models.segmentation.lraspp_mobilenet_v3_large, weights_backbone=None, num_classes=10), 64
    ),
    **{
        f"transformers {name}": text("CausalLM", name, num_key_value_heads=2, head_dim=8)
        for name in ("llama", "mistral", "qwen2", "qwen3", "gemma", "phi", "gpt2", "gpt_neox")
    },
    "transformers opt": text("CausalLM", "opt", ffn_dim=32, word_embed_proj_dim=16),
    "transformers bloom": text("CausalLM", "bloom"),
    **{f"transformers {name}": text("MaskedLM", name) for name in ("bert", "roberta", "albert", "deberta-v2")},
    **{f"transformers {name}": text("SequenceClassification", name) for name in ("distilbert", "electra")},
    "transformers t5": text("Seq2SeqLM", "t5", d_kv=8, d_ff=32),
    "transformers bart": text("Seq2SeqLM", "bart", **SEQ2SEQ),
    **{
        f"torch {kind.__name__}": layer(partial(kind, 16, 16, 2, batch_first=True, bidirectional=True), (LENGTH, 16))
        for kind in (nn.LSTM, nn.GRU, nn.RNN)
    },
    "torch LSTM with dropout": layer(partial(nn.LSTM, 16, 16, 2, batch_first=True, dropout=0.2), (LENGTH, 16)),
    "torch LSTM, packed": layer(partial(nn.LSTM, 16, 16, batch_first=True), (LENGTH, 16), packed),
    "torch LSTMCell": layer(partial(nn.LSTMCell, 200, 200), (200,)),
    "torch Transformer": layer(
        partial(nn.Transformer, 16, 2, 1, 1, 32, batch_first=True), (LENGTH, 16), lambda net, x: net(x, x)
    ),
    "torch MultiheadAttention": layer(
        partial(nn.MultiheadAttention, 16, 2, 0.1), (LENGTH, 16), lambda net, x: net(*[x.transpose(0, 1)] * 3)
    ),
    "torch 1-D layers": layer(
        lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.MaxPool1d(2), nn.ConvTranspose1d(8, 4, 3)),
        (4, 64),
    ),
    "torch 3-D layers": layer(
        lambda: nn.Sequential(
            nn.Conv3d(2, 4, 3), nn.InstanceNorm3d(4), nn.Dropout3d(), nn.Upsample(8), nn.AvgPool3d(2)
        ),
        (2, 8, 8, 8),
    ),
    **{
        f"torch {kind.__name__}": criterion(kind, REAL)
        for kind in (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.KLDivLoss)
    },
    **{f"torch {kind.__name__}": criterion(kind, CLASS) for kind in (nn.CrossEntropyLoss, nn.MultiMarginLoss)},
    "torch CosineEmbeddingLoss": criterion(nn.CosineEmbeddingLoss, REAL, SIGN),
    "torch TripletMarginLoss": criterion(nn.TripletMarginLoss, REAL, REAL),
}


def results(net, loss, batch):
    """Of a training step and a validation step."""
    torch.manual_seed(1)
    trained = loss(net.train(), *batch)
    gradients = torch.autograd.grad(trained, list(net.parameters()), materialize_grads=True)
    with torch.no_grad():
        return trained.detach(), gradients, loss(net.eval(), *batch)


def check(make):
    torch.manual_seed(0)
    net, loss, batch = make()
    start, gathered, collect = (
        copy.deepcopy(net.state_dict()),
        Counter(),
        transport.all_gather,
    )
    wanted = results(net, loss, batch)
    net.load_state_dict(start)

    def counting(*args, **kwargs):
        wholes = collect(*args, **kwargs)
        # BatchNorm's statistics have a row for each shard, and are no activation.
        if (size := sum(each.numel() for each in wholes if each.shape[:2] != (2, 2) or each.ndim != 3)) > LARGEST:
            *_, caller = (each for each in traceback.extract_stack()[:-1] if not any(s in each.filename for s in INNER))
            gathered[f"{caller.filename.rpartition('site-packages/')[2]}:{caller.lineno}"] += size
        return wholes

    mesh = Mesh(2, [torch.device("cpu")])
    mesh.batch.rows = ROWS
    with ExitStack() as undo, steps.stepping(mesh):
        undo.enter_context(splitting.splitting_at(splitting.layers_of(net)))
        undo.callback(setattr, transport, "all_gather", collect)
        transport.all_gather = counting
        found = results(net, loss, [splitting.split(mesh, each) for each in batch])
    try:
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)  # some models go through float32
    except AssertionError:
        return "DIFFERS"
    return "gathers at " + ", ".join(gathered) if gathered else ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_default_dtype(torch.float64)
    chosen, short = [name for name in ZOO if "".join(sys.argv[1:]) in name], 0
    for name in chosen:
        short += bool(problem := check(ZOO[name]))
        print(f"{name:36}{problem or 'split'}", flush=True)
    print(f"{len(chosen) - short} of {len(chosen)} give one device's step and gather no activation")
    sys.exit(bool(short))
