_target_: lockstep_examples.data.image_folder.ImageFolder
root: null  # a folder for each class, or train/, val/ and test/ with those inside; null takes 1,000 bundled digits
images: null  # for eval.py: a folder of pictures without labels
size: null  # pictures are scaled to size×size; null takes their usual short side, from 64 to 224
val_fraction: 0.15  # these two are held out where there is no val/
test_fraction: 0.15
transforms:  # for training only. No flip, since a mirrored digit or letter is another thing.
  - {_target_: torchvision.transforms.v2.RandomAffine, degrees: 10, translate: [0.1, 0.1], scale: [0.9, 1.2]}
  - {_target_: torchvision.transforms.v2.ColorJitter, brightness: 0.2, contrast: 0.2}
