"""What `callbacks.pictures.draw` can name. Each takes the module and the first rows of its evaluation outputs."""

from lockstep_examples.pictures.confusion import confusion_matrix
from lockstep_examples.pictures.digits import (
    denoised_digits,
    generated_digits,
    labelled_digits,
    reconstructions_and_samples,
    sample_grid,
)
from lockstep_examples.pictures.feature_map import embedding
from lockstep_examples.pictures.scatter import predicted_against_true

__all__ = [
    "confusion_matrix",
    "denoised_digits",
    "embedding",
    "generated_digits",
    "labelled_digits",
    "predicted_against_true",
    "reconstructions_and_samples",
    "sample_grid",
]
