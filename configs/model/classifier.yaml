_target_: lockstep_examples.models.classifier.Classifier
hidden: 128
