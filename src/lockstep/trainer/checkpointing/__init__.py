"""Writing and reading checkpoints, and the state that a resumed run needs beyond Lightning's."""
