# The data sizes the head.
_target_: lockstep_examples.models.text_classifier.TextClassifier
encoder: sentence-transformers/all-MiniLM-L6-v2  # on the Hugging Face hub, or a folder
dropout: 0.1
