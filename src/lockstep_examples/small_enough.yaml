# By example: options that make a large model quick enough for a test on the CPU in float64.
# `lockstep new` writes them into a project's tests/test_experiments.py, each item on a line.
faster_rcnn: &tiny_detector
  - model.weights=null model.backbone=resnet18 model.min_size=64 model.max_size=64
  - model.options.box_batch_size_per_image=8 model.options.rpn_post_nms_top_n_test=8
  - data.train_size=5 data.val_size=3 data.test_size=0 data.batch_size=3 data.shards=2
faster_rcnn_small: *tiny_detector
lora:
  - model.max_new_tokens=2 model.targets=[v_proj] data.batch_size=3
