# `pre-commit install` lints each commit. Add `--hook-type pre-push` to run all of CI before each push.
# The hooks call the Makefile, so the tools have the versions in requirements-dev.txt.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-commit]
      - id: ci
        name: .ci/run
        # Git sets these for its hooks, and they would turn the tests' git commands on this repository.
        entry: env -u GIT_DIR -u GIT_INDEX_FILE -u GIT_WORK_TREE .ci/run
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
