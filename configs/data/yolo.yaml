_target_: lockstep_examples.data.yolo.YOLO
root: null  # data.yaml, or its folder
val_fraction: 0.15  # held out of train when there is no validation split
images: null  # for eval.py: a folder of pictures without labels
transforms:  # for training only; the model resizes and normalises
  - _target_: torchvision.transforms.v2.RandomHorizontalFlip
