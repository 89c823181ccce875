_target_: lockstep_examples.data.image_folder.ImageFolder
root: null  # a folder for each class, or train/, val/ and test/ with those inside; null takes 1,000 bundled digits
images: null  # for eval.py: a folder of pictures without labels
size: null  # pictures are scaled to size×size; null takes their usual short side, from 64 to 224
val_fraction: 0.15  # these two are held out where there is no val/
test_fraction: 0.15
crop: 0.875  # evaluation takes the central square of this share of the short side; null scales the picture whole
transforms:  # for training only, on the full picture. No flip, since a mirrored digit or letter is another thing.
  # A _partial_ one is given data.size.
  - {_target_: torchvision.transforms.v2.RandomResizedCrop, _partial_: true, scale: [0.5, 1.0]}
  - {_target_: torchvision.transforms.v2.RandomRotation, degrees: 10}
  - {_target_: torchvision.transforms.v2.ColorJitter, brightness: 0.2, contrast: 0.2}
