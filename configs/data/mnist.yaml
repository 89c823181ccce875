_target_: lockstep_examples.data.mnist.MNIST
root: data  # holds the four files, packed or not; else they are downloaded into it
