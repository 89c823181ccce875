_target_: lockstep_examples.models.table_classifier.TableClassifier
hidden: 128
dropout: 0.1
