defaults:
  - faster_rcnn
  - _self_

weights: timm/resnet18.a1_in1k
backbone: resnet18
anchor_sizes: [16, 32, 64, 128, 256]
min_size: 240
max_size: 320
options:
  box_batch_size_per_image: 128
  rpn_post_nms_top_n_test: 500
