# The data sizes the head.
_target_: lockstep_examples.models.image_classifier.ImageClassifier
backbone: small  # trains from scratch, offline. For photographs: torchvision's resnet18, or timm/resnet18.a1_in1k
pretrained: true  # download a named backbone's weights
