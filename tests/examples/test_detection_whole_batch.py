import pytest
import torch
import torchvision
from harness import assert_same, on
from torch.utils.data import DataLoader
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign

import lockstep
from lockstep.batches.randomness import host_state
from lockstep_examples.detection.roi_align import RoIAlign
from lockstep_examples.detection.whole_batch import Sampler
from lockstep_examples.models.faster_rcnn import FasterRCNN

# So that pictures differ in how many anchors and regions they have, and some have more objects than are taken.
UNEVEN = {
    "rpn_batch_size_per_image": 3000,
    "rpn_positive_fraction": 0.001,
    "rpn_post_nms_top_n_train": 6,
    "rpn_post_nms_top_n_test": 4,
    "box_batch_size_per_image": 12,
}


def detector(min_size=(32, 48, 64), **options):
    torch.manual_seed(0)
    return FasterRCNN(
        ["background", "a", "b"], [-1, 1, 2], None, "resnet18", 3, [8, 16, 32, 48, 64], min_size, 96, options
    )


def samples():
    """Pictures of different shapes, with no to five objects."""
    generator, made = torch.Generator().manual_seed(0), []
    for at, (height, width, objects) in enumerate([(40, 90, 5), (50, 50, 0), (80, 45, 1), (44, 48, 3), (60, 41, 2)]):
        corners = torch.rand(objects, 2, generator=generator) * 20
        boxes = torch.cat([corners, corners + 8 + torch.rand(objects, 2, generator=generator) * 12], dim=1)
        target = {"boxes": boxes, "labels": torch.arange(objects) % 2 + 1, "image_id": at, "file_name": str(at)}
        made.append((torch.rand(3, height, width, generator=generator), target))
    return made


def collate(rows):
    return [image for image, _ in rows], [target for _, target in rows]


def train_and_predict(make_trainer):
    model, loader = detector(**UNEVEN), DataLoader(samples(), batch_size=3, collate_fn=lockstep.per_shard(collate))
    model.make_optimizer = lambda parameters: torch.optim.SGD(parameters, lr=1e-3)
    trainer = make_trainer(max_epochs=1, limit_val_batches=0, strategy_options={"strict": True})
    trainer.fit(model, loader)
    losses = dict(trainer.callback_metrics)
    rows = [row for batch in trainer.predict(model, loader) or [] for row in batch]
    found = torch.tensor([[one["image_id"], *one["bbox"], one["score"]] for row in rows for one in row], dtype=float)
    # Every layer, but not every weight of the large ones: they would be sent back from each rank.
    return {name: value.flatten()[:2000].clone() for name, value in model.state_dict().items()}, losses, found


@pytest.fixture(scope="module")
def uncut():
    return on("single1", train_and_predict)[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp2", "ddp3"])
def test_one_shard_per_device_gives_the_uncut_batchs_answer_on_pictures_of_different_sizes(layout, uncut):
    assert len(uncut[1]) == 5 and len(uncut[2]) > 5
    assert_same(on(layout, train_and_predict)[0], uncut)


def test_the_losses_are_torchvisions_when_nothing_is_left_to_chance():
    everything = {"rpn_batch_size_per_image": 10**5, "box_batch_size_per_image": 10**3, "rpn_post_nms_top_n_train": 6}
    net, batch = detector(48, **everything).net, collate(samples()[:3])
    with torch.no_grad():
        ours = net(*batch)
        net.__class__, net.rpn.__class__ = torchvision.models.detection.FasterRCNN, RegionProposalNetwork
        net.roi_heads.__class__ = RoIHeads
        for part in (net.rpn, net.roi_heads):
            part.fg_bg_sampler = BalancedPositiveNegativeSampler(10**5, 0.5)
        torch.testing.assert_close(ours, net(*batch))


def test_a_step_leaves_the_shared_generators_alone_and_draws_new_sizes_each_time():
    model, drew, shapes = detector(**UNEVEN), [], set()
    step = model.training_step

    def watched(batch, batch_idx):
        before = host_state()
        step(batch, batch_idx)
        drew.append(host_state() != before)

    model.training_step = watched
    model.net.rpn.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].image_sizes[0]))
    loader = DataLoader(samples()[1:2] * 2, batch_size=2, collate_fn=collate)
    on("single1", lambda make: make(max_epochs=8, limit_val_batches=0, precision="32-true").fit(model, loader))
    assert drew == [False] * 8
    assert shapes == {(32, 32), (48, 48), (64, 64)}


def test_the_sampler_keeps_to_its_quota_and_favours_no_place():
    torch.manual_seed(0)
    labels = torch.tensor([2, 1, 1, 1, -1, 0, 0, 0, 0, 0, 0])
    positives, negatives = (torch.stack(masks).double() for masks in Sampler(4, 0.25)([labels] * 2000))
    assert positives.sum(1).eq(1).all() and negatives.sum(1).eq(3).all()
    assert_same(positives.mean(0), (labels > 0).double() / 4, 0.04)
    assert_same(negatives.mean(0), (labels == 0).double() / 2, 0.04)


@pytest.mark.parametrize("regions", [(40, 0, 25), (0, 0, 0)])
def test_deterministic_pooling_has_the_values_and_gradients_of_torchvisions_kernel(regions):
    torch.manual_seed(0)
    maps = {str(at): torch.randn(3, 2, 160 >> at, 128 >> at).double().requires_grad_() for at in range(4)}
    limit, boxes = torch.tensor([512.0, 640]), []
    for count in regions:  # from below a pixel to the whole picture, and cut at its edges
        centre, half = torch.rand(count, 2).double() * limit, 600 ** (torch.rand(count, 1) * 1.2 - 0.2)
        boxes.append(torch.cat([(centre - half).clamp(min=0), (centre + half).minimum(limit)], dim=1))
    boxes[0][:2] = torch.tensor([[511.5, 639.5, 512, 640], [0, 0, 512, 640]])[: len(boxes[0])]
    expected = MultiScaleRoIAlign(list(maps), 7, 2)(maps, boxes, [(640, 512)] * 3)
    torch.use_deterministic_algorithms(True)
    found, weights = RoIAlign()(maps, boxes, [(640, 512)] * 3), torch.randn_like(expected)
    assert_same(found, expected)
    assert_same(*(torch.autograd.grad(each, list(maps.values()), weights) for each in (found, expected)))
