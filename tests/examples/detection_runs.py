"""Runs that the strategy tests compare. Each takes `make_trainer`, as `harness.on` gives it."""

import torch
from examples.detection_files import coco_eval_samples
from torchvision.models.detection import fasterrcnn_resnet50_fpn

import lockstep
from lockstep.distributed.threads import use_cores
from lockstep_examples.data.scenes import Scenes
from lockstep_examples.detection.average_precision import AveragePrecision
from lockstep_examples.models.faster_rcnn import FasterRCNN

TINY = {"min_size": 64, "max_size": 64, "box_batch_size_per_image": 8, "rpn_post_nms_top_n_test": 8}


def train(make_trainer):
    """Validate, train, validate, train and validate, noting what torchvision's own detector returns."""
    torch.manual_seed(0)
    data = Scenes(train_size=2, val_size=2, test_size=0, height=64, width=64, batch_size=2)
    data.setup("fit")
    model = FasterRCNN(**data.model_args(), weights=None, options=TINY)
    model.net = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=11, **TINY).eval()  # arrives in eval mode
    frozen = model.net.backbone.body.bn1.requires_grad_(False)
    trainer = make_trainer()
    steps = {}

    def note(net, inputs, output):
        keys = sorted(output if isinstance(output, dict) else output[0])
        steps.setdefault(id(net), []).append(("train" if len(inputs) == 2 else "val", keys))

    model.net.register_forward_hook(note)
    model.make_optimizer = lambda parameters: torch.optim.SGD(parameters, lr=1e-4)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    cores = torch.get_num_threads()
    use_cores(1)  # kernels round by their number of threads, and BatchNorm over four values amplifies that
    try:
        trainer.fit(model, data)
    finally:
        use_cores(cores)
    return {
        "steps": list(steps.values()),
        "changes": {name: value - start[name] for name, value in model.state_dict().items()},
        "frozen_batches": int(frozen.num_batches_tracked),
        "logged": sorted(trainer.callback_metrics),
    }


class Replay(lockstep.Module):
    """Its samples are ready-made predictions and targets."""

    def __init__(self, classes):
        super().__init__()
        self.metric = AveragePrecision(classes)

    def evaluation_step(self, batch, stage):
        self.metric.update([found for found, _ in batch], [true for _, true in batch])

    def on_test_epoch_end(self):
        self.log_dict(self.metric.compute())


def score(make_trainer):
    classes, samples = coco_eval_samples()
    loader = torch.utils.data.DataLoader(samples, batch_size=7, collate_fn=list)  # the last batch leaves a shard empty
    return make_trainer(precision="32-true").test(Replay(classes), loader, verbose=False)[0]
