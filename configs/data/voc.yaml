_target_: lockstep_examples.data.voc.VOC
root: null
# Paths one by one, in place of those under root: a folder of XML files or a .txt list of their names, and the pictures' folder.
train: {annotations: null, images: null}
val: {annotations: null, images: null}
test: {annotations: null, images: null}
val_fraction: 0.15  # held out of train when there is no validation split
images: null  # for eval.py: a folder of pictures without labels
transforms:  # for training only; the model resizes and normalises
  - _target_: torchvision.transforms.v2.RandomHorizontalFlip
