"""Every metric in torchmetrics' catalogue that needs no download, against one update for each whole batch."""

import copy
import inspect
import warnings
from contextlib import ExitStack
from importlib import import_module

import pytest
import torch
import torchmetrics as tm
from harness import CPU

from lockstep.sharding import lifetime, splitting, steps
from lockstep.sharding.mesh import Mesh
from lockstep.trainer import metrics

ROWS, BATCH = 30, 12
DOMAINS = (
    "aggregation",
    "audio",
    "classification",
    "clustering",
    "image",
    "nominal",
    "regression",
    "retrieval",
    "segmentation",
    "shape",
    "text",
)
ARGUMENTS = {
    **dict.fromkeys(("num_classes", "num_labels"), 3),
    **dict.fromkeys(("min_precision", "min_recall", "min_sensitivity", "min_specificity", "beta"), 0.5),
    **{"num_groups": 2, "data_range": 1.0, "p": 2, "threshold": 0.5, "keep_sequence_dim": None},
}
NEED_MODELS = ("BERT", "InfoLM", "Inception", "Perceptual", "DeepImage", "ARNIQA", "DeepNoise", "NonIntrusive", "ROUGE")


def inputs():
    """For each kind of metric something that it accepts. A metric gets the first that it takes."""
    generator = torch.Generator().manual_seed(0)

    def real(*shape):
        return torch.rand(ROWS, *shape, generator=generator, dtype=torch.float64)

    def whole(top, *shape):
        return torch.randint(top, (ROWS, *shape), generator=generator)

    words = [" ".join("abcd"[at] for at in row) for row in whole(4, 6).tolist()]
    logits = real() * 0.9 + (torch.arange(ROWS) % BATCH == 0) * 3  # one shard's look like logits, the others' do not
    return {
        "aggregation": [(real(),)],
        "audio": [(real(2, 600), real(2, 600)), (real(1, 9, 5, 2), real(1, 9, 5, 2))],
        "classification": [
            (logits, whole(2)),
            (real(3) * 4, whole(3)),
            (real(3), whole(2, 3)),
            (logits, whole(2), torch.arange(ROWS) % 2),
        ],
        "clustering": [(whole(3), whole(3)), (real(2), whole(3))],
        "image": [(real(3, 44, 44), real(3, 44, 44)), (real(1, 16, 16), real(1, 16, 16)), (real(3, 8, 8),)],
        "nominal": [(whole(3), whole(3)), (whole(5, 3),)],
        "regression": [(real(), real()), (real(3), real(3))],
        "retrieval": [(real(), whole(2), whole(4))],
        "segmentation": [(whole(2, 3, 6, 6), whole(2, 3, 6, 6))],
        "shape": [(real(5, 2), real(5, 2))],
        "text": [(words, words[::-1]), (words, [[each] for each in words[::-1]]), (real(4, 5), whole(5, 4))],
    }


def on_whole_batches(metric, arguments, method):
    for start in range(0, ROWS, BATCH):
        getattr(metric, method)(*(each[start : start + BATCH] for each in arguments))
    return metric.compute()


def catalogue(domain):
    """Each metric that can be built and fed, with its input."""
    module, candidates = import_module(f"torchmetrics.{domain}"), inputs()[domain]
    for name, kind in vars(module).items():
        if inspect.isclass(kind) and issubclass(kind, tm.Metric) and not any(word in name for word in NEED_MODELS):
            needed = [
                key
                for key, each in inspect.signature(kind).parameters.items()
                if each.default is each.empty or key == "num_classes"
            ]
            for arguments in candidates:
                try:
                    metric = kind(**{key: ARGUMENTS[key] for key in needed if key != "kwargs"})
                    doubled(metric)
                    on_whole_batches(copy.deepcopy(metric), arguments, "update")
                except Exception:  # not for this input, or a dispatcher such as Accuracy(task=...)
                    continue
                yield name, metric, arguments
                break


def on_shards(metric, arguments, method):
    mesh = Mesh(3, [CPU])
    for start in range(0, ROWS, BATCH):
        with steps.stepping(mesh):
            getattr(metric, method)(*(splitting.split(mesh, each[start : start + BATCH]) for each in arguments))
        survivors = lifetime.alive(mesh)
        lifetime.end_batch(mesh, survivors, [])
    return metric.compute()


def doubled(metric):
    with ExitStack() as undo:
        metrics.prepare(metric, True, undo)
    return metric


def check(name, metric, arguments, method):
    wanted = on_whole_batches(copy.deepcopy(metric), arguments, method)
    found = on_shards(copy.deepcopy(metric), arguments, method)
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-9, equal_nan=True, msg=lambda text: f"{name}: {text}")


LEAST = {
    "aggregation": 7,
    "classification": 75,
    "regression": 20,
    "image": 10,
    "text": 10,
    "retrieval": 10,
    "clustering": 10,
}


@pytest.mark.parametrize("domain", DOMAINS)
def test_the_catalogue_gives_the_values_of_whole_batches(domain):
    with warnings.catch_warnings(action="ignore"):
        found = list(catalogue(domain))
        assert len(found) >= LEAST.get(domain, 1), len(found)
        for at, each in enumerate(found):
            check(*each, "forward" if at % 2 and domain not in ("clustering", "nominal") else "update")


def test_a_metric_that_looks_at_its_inputs_range_sees_the_whole_batch():
    scores = torch.full((ROWS,), 0.3, dtype=torch.float64)
    scores[-1] = 3  # makes logits of its whole batch
    check("BinaryAccuracy", tm.classification.BinaryAccuracy(), (scores, torch.ones(ROWS, dtype=torch.long)), "update")


def mse():
    return tm.MeanSquaredError()


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tm.wrappers.MinMaxMetric(mse()),
        lambda: tm.wrappers.Running(mse(), 2),
        lambda: tm.wrappers.MultioutputWrapper(mse(), 3),
        lambda: tm.wrappers.ClasswiseWrapper(tm.MeanSquaredError(num_outputs=3)),
        lambda: tm.wrappers.LambdaInputTransformer(mse(), torch.sin),
        lambda: tm.wrappers.BinaryTargetTransformer(mse(), 0.5),
        lambda: tm.MetricCollection([mse(), tm.MeanAbsoluteError()]),
        lambda: mse() ** 0.5 + tm.MeanAbsoluteError(),
    ],
)
def test_wrappers_give_the_values_of_whole_batches(make, method):
    metric = doubled(make())
    check(type(metric).__name__, metric, inputs()["regression"][1], method)
