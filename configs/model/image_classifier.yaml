# The data sizes the head.
_target_: lockstep_examples.models.image_classifier.ImageClassifier
backbone: small  # trains from scratch, offline. For photographs: torchvision's resnet18, or timm/resnet18.a1_in1k
pretrained: true  # download a named backbone's weights
freeze: false  # true trains the last layer alone
label_smoothing: 0.1
mixup: 0.0  # the alpha of mixup, such as 0.2; 0 is off
cutmix: 0.0  # the alpha of CutMix, such as 1.0. With both, each batch gets one of the two.
class_weights: null  # balanced gives each class the same weight in the loss
