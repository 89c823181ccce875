_target_: lockstep_examples.data.scenes.Scenes
train_size: 200
val_size: 40
test_size: 40
height: 240
width: 320
images: null  # for eval.py: a folder of pictures without labels
transforms: []  # no flips: a mirrored digit is not that digit
