"""What `ckpt_path=` takes from a checkpoint."""

import pytest
import torch

from lockstep import UsageError
from lockstep.config import build
from lockstep_examples.models.faster_rcnn import FasterRCNN

# The hidden layer is as wide as there are classes, so a tensor's shape does not show whether it is the head.
TABLE = {"_target_": "lockstep_examples.models.table_classifier.TableClassifier", "hidden": 3, "dropout": 0}
DETECTOR = {"_target_": "lockstep_examples.models.faster_rcnn.FasterRCNN", "weights": None, "backbone": "resnet18"}


@pytest.fixture
def fine_tune(tmp_path):
    def fine_tune(model, old, new, **changes):
        """The state of the trained model, and that of the new one before and after it takes the weights."""
        config = {"model": model, "seed": 0, "trainer": {"precision": "32-true"}, "ckpt_path": tmp_path / "old.ckpt"}
        old, new = ({"numbers": 2, "categories": 0, "category_ids": [], "classes": list(each)} for each in (old, new))
        trained = build.model(config, old).state_dict()
        record = {"format": 1, "config": {"model": model}, "model_args": old}
        torch.save({"state_dict": trained, "lockstep": record}, config["ckpt_path"])
        config |= {"seed": 1, "model": model | changes}
        module = build.model(config, new)
        fresh = {key: value.clone() for key, value in module.state_dict().items()}
        build.load_starting_weights(module, config, new)
        return trained, fresh, module.state_dict()

    return fine_tune


@pytest.mark.parametrize("new", ["bcz", "bcxy"])
def test_classes_keep_their_rows_by_name_and_the_others_start_afresh(fine_tune, new):
    trained, fresh, loaded = fine_tune(TABLE, "abc", new)
    for key, value in loaded.items():
        is_head = key.startswith("head.4")
        assert torch.equal(value, torch.cat([trained[key][1:], fresh[key][2:]]) if is_head else trained[key])


def test_a_detectors_boxes_go_with_their_class_by_either_option(fine_tune, tmp_path):
    trained, _, loaded = fine_tune(DETECTOR, "_ab", "_ba")
    by_weights = FasterRCNN("_ba", [], str(tmp_path / "old.ckpt"), "resnet18")
    by_weights.load_pretrained()
    key = "net.roi_heads.box_predictor.bbox_pred.weight"
    for state in (loaded, by_weights.state_dict()):
        assert torch.equal(state[key].view(3, 4, -1), trained[key].view(3, 4, -1)[[0, 2, 1]])


def test_a_checkpoint_of_which_little_fits_is_refused(fine_tune):
    with pytest.raises(UsageError, match="Only 1 of the 7 tensors"):
        fine_tune(TABLE, "abc", "abc", hidden=5)
