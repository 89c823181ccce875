from lockstep.trainer.installed import runner_of as runner_of  # MOVED
from lockstep.trainer.loops.stopping import ResumableCheckpoint as ResumableCheckpoint  # MOVED
