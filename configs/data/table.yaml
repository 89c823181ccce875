_target_: lockstep_examples.data.table.Table
path: ???  # a CSV, TSV, JSON Lines, Parquet or .xlsx file
target: ???  # the column to predict
features: null  # use only these columns
ignore: []  # leave these columns out
numeric: []  # read these as numbers, whatever they look like
categorical: []  # read these as categories, whatever they look like
missing: []  # more words that stand for a missing value
decimal: null  # point or comma, where the file does not show which
encoding: null  # for a file that is not Unicode or Windows-1252
header: null  # for a file without one: a list of names, or false to number the columns from 0
id: null  # the columns to copy into predictions.csv, if not those that look like ids
task: null  # regression, unless it is classification
group: null  # a column, such as the patient, whose rows stay in one split and one fold
time: null  # a column of dates or numbers: the latest rows test, and those before them validate
time_format: null  # its spelling, such as %b-%y, where the file leaves that open
val_fraction: 0.15
test_fraction: 0.15
