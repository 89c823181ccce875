_target_: lockstep_examples.data.digits.Digits
