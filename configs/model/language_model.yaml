_target_: lockstep_examples.models.language_model.LanguageModel
width: 96
layers: 2
heads: 4
