"""One batch's way through Lightning: from the loader to the step, the backward pass and the optimizer."""
