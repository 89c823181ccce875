_target_: lockstep_examples.data.prompt_table.PromptTable
path: null  # a JSON Lines, CSV, TSV, Parquet or .xlsx file; null makes up orders, to be answered in JSON
prompt: prompt  # the key or column of the prompts
answer: answer  # the same for their answers
model: ${oc.select:model.name,null}  # whose tokenizer and chat template to use
max_length: 512  # tokens of a prompt and its answer together; a longer row's answer is cut
# These are as in table.yaml.
encoding: null
header: null
id: null
group: null
time: null
time_format: null
val_fraction: 0.15
test_fraction: 0.15
