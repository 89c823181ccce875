# torchvision's fasterrcnn_resnet50_fpn. The data sizes the head.
_target_: lockstep_examples.models.faster_rcnn.FasterRCNN
weights: coco  # or a backbone on the Hugging Face hub (timm/resnet50.a1_in1k), a file, or null
backbone: resnet50
trainable_layers: 3  # of the backbone's 5, from the top; with weights=null all of them train
anchor_sizes: [32, 64, 128, 256, 512]
min_size: 800  # pictures are scaled until the short side reaches this, or the long side max_size
max_size: 1333
# Arguments of torchvision's FasterRCNN. Add any other with a plus: +model.options.box_nms_thresh=0.6
options:
  box_batch_size_per_image: 512  # regions trained on
  rpn_post_nms_top_n_test: 1000  # regions classified in evaluation
  box_detections_per_img: 100
  box_score_thresh: 0.05
