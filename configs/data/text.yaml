_target_: lockstep_examples.data.text.Text
path: null  # a text file, packed or not; null is the help text that Python ships
length: 128  # the most bytes in a sample
shuffle_buffer: 10000  # how many training samples are held in memory and mixed
encoding: null  # for a file that is not Unicode or Windows-1252
val_fraction: 0.05
test_fraction: 0.05
