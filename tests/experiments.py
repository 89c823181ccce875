"""The shipped experiments, and options that make each small enough for a test."""

import tiny_decoder
import tiny_encoder
from harness import ROOT

EXPERIMENTS = sorted(path.stem for path in (ROOT / "configs" / "experiment").glob("*.yaml"))
TINY_DETECTOR = (
    *("model.weights=null", "model.min_size=64", "model.max_size=64", "model.options.box_batch_size_per_image=8"),
    *("model.options.rpn_post_nms_top_n_test=8", "data.height=64", "data.width=64", "data.train_size=6"),
    *("data.val_size=5", "data.test_size=2", "optimizer=sgd", "optimizer.lr=1e-5"),
)


def made_small(name, folder):
    if name == "lora":
        return f"model.name={tiny_decoder.save(folder)}", "data.max_length=56", "model.max_new_tokens=3"
    if name == "text_classifier":
        return f"model.encoder={tiny_encoder.save(folder)}", "data.max_length=16"
    return ("model.channels=4", "model.steps=3") if name == "diffusion" else TINY_DETECTOR * name.startswith("faster")
