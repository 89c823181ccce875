_target_: lockstep_examples.data.text_table.TextTable
path: null  # a CSV, TSV, JSON Lines, Parquet or .xlsx file; null takes docstrings from four of Python's packages
text: text  # the column of the texts
target: label  # the column of their classes
encoder: ${oc.select:model.encoder,null}  # whose tokenizer to use
max_length: 128  # tokens; a longer text is cut
# These are as in table.yaml.
missing: []
encoding: null
header: null
id: null
group: null
time: null
time_format: null
val_fraction: 0.15
test_fraction: 0.15
