"""`hparams_search=optuna`: Optuna proposes the trials. Its study, in the sweep's folder, is the search's memory."""

import math
from collections.abc import Iterator
from pathlib import Path

import optuna
from omegaconf import open_dict
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from lockstep import UsageError, notice
from lockstep.config import objects, settings
from lockstep.config.overrides import key_of, values_of
from lockstep.run import same_settings
from lockstep.run.sweeps import distributions, study, summary
from lockstep.run.sweeps.jobs import STUDY, Job, folder_name
from lockstep.run.sweeps.space import Space, combinations
from lockstep.run.sweeps.summary import Trial
from lockstep.run_folder import migration
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import redacted, redacted_overrides


class _Study(optuna.Study):
    def stop(self) -> None:
        """A sampler calls this when it has no more points. Optuna's own works only inside `optimize`."""
        self.set_user_attr("exhausted", True)


def _open_study(storage: BaseStorage, mode: str, sampler: BaseSampler) -> _Study:
    direction = StudyDirection.MINIMIZE if mode == "min" else StudyDirection.MAXIMIZE
    optuna.create_study(study_name=study.NAME, storage=storage, direction=direction, load_if_exists=True)
    return _Study(study.NAME, storage, sampler)


class Search:
    """A trial of the study is one setting. With several seeds or folds it has a run for each, and scores their mean.

    A trial that was interrupted or failed stays open in the study, so a resumed search runs it again.
    `search` is the config's `hparams_search`, and `checked` has the resolved configs of the space's extremes.
    """

    def __init__(self, space: Space, search: Config, checked: list[Config], path: Path) -> None:
        self.space = space
        self.search = search
        self.path = path
        searched = [each for each in space.swept if key_of(each) not in summary.REPEATS]
        self.repeats = combinations([each for each in space.swept if each not in searched])
        self.distributions = {each.partition("=")[0]: distributions.of(each) for each in searched}
        # The study holds each choice without its secrets.
        typed = {value for each in searched for value in values_of(each)}
        self.typed = {redacted_overrides([value])[0]: value for value in typed}
        if len(self.typed) < len(typed):
            raise UsageError("Some choices differ only in a secret, which a search does not store. Use plain -m.")
        self.logarithmic = [key_of(key) for key, each in self.distributions.items() if getattr(each, "log", False)]
        self.monitor = checked[0]["monitor"]
        self._check(checked)
        self.sampler = self._sampler()
        study.drop_joined_lines(path / STUDY)
        self.study = _open_study(study.storage(path / STUDY), self.monitor["mode"], self.sampler)
        self._check_unchanged(settings.stored_form(checked[0]))
        self._replay()

    def _check(self, checked: list[Config]) -> None:
        count = self.search.get("n_trials")
        if type(count) is not int or count < 1:
            raise UsageError(f"hparams_search.n_trials={count} is not valid. It must be a whole number from 1.")
        for key in self.search.keys() - {"n_trials", "sampler", "pruner"}:
            raise UsageError(f"There is no option hparams_search.{key}. There are n_trials, sampler and pruner.")
        if not self.distributions:
            raise UsageError("Seeds and folds repeat a setting and are not searched. Add a range, or use plain -m.")
        if any(config["monitor"] != self.monitor for config in checked):
            raise UsageError("A search compares its trials, so they must all have the same monitor.key and mode.")
        if self.monitor["key"].startswith("test"):
            raise UsageError("A search must not see the test data. Set monitor.key to a validation value.")
        if not (self.path / STUDY).exists() and (self.path / "trials.csv").exists():
            raise UsageError(f"{self.path} holds a sweep that is no search. Choose another output_dir.")
        if (self.path / STUDY).exists() and not checked[0]["resume"]:
            raise UsageError(f"{self.path} already holds a search. Add resume=true, or choose another output_dir.")
        if self.search.get("pruner"):
            objects.instantiate("hparams_search.pruner", self.search["pruner"])

    def _check_unchanged(self, config: Config) -> None:
        """Scores from other data, another space or another length of training cannot be compared."""
        flat = flatten(config)
        ranges = {key: repr(each) for key, each in self.distributions.items()}
        length = {key: flat.get(key) for key in (*same_settings.LIMITS, "ckpt_path")}
        own = redacted({**ranges, "repeats": self.repeats, **length})
        if not self.study.trials:
            self.study.set_user_attr("began with", [own, config])
        first_own, first_config = self.study.user_attrs["began with"]
        changed = settings.differences(redacted(first_own), own)
        if changed:
            raise UsageError(f"The search in {self.path} had other settings: {changed}. Repeat them, or start anew.")
        migration.upgrade_config(first_config)
        same_settings.check(self.path, first_config, config, None)

    def _sampler(self) -> BaseSampler:
        config = dict(self.search.get("sampler") or {"_target_": "optuna.samplers.TPESampler", "seed": 0})
        if objects.locate("hparams_search.sampler", config["_target_"]) is GridSampler:
            given = config.get("search_space") or {}
            config["search_space"] = {
                key: distributions.grid_points(key, each, given.get(key_of(key), given.get(key)))
                for key, each in self.distributions.items()
            }
        return objects.instantiate("hparams_search.sampler", config)

    def _replay(self) -> None:
        """Take the sampler through the earlier trials, or a resumed search would draw its first ones again."""
        scratch = _open_study(optuna.storages.InMemoryStorage(), self.monitor["mode"], self.sampler)
        for earlier in self._begun():
            trial = scratch.ask(self.distributions)
            for step, value in earlier.intermediate_values.items():
                trial.report(value, step)
            if earlier.state == TrialState.COMPLETE:
                scratch.tell(trial, earlier.value)
            elif earlier.state.is_finished():
                scratch.tell(trial, state=earlier.state)

    def _begun(self) -> list[FrozenTrial]:
        return [trial for trial in self.study.trials if "chosen" in trial.user_attrs]

    def jobs(self) -> Iterator[Job]:
        """Yield the runs of the trials that are still open, and then of new ones. Each is proposed when it is due."""
        for trial in self._begun():
            if trial.state == TrialState.RUNNING:
                yield from self._runs(trial.number, trial.user_attrs["chosen"])
        while len(self._begun()) < self.search["n_trials"]:
            asked = self._ask()
            if asked is None:
                return
            chosen = []
            for key, distribution in self.distributions.items():
                chosen.append(f"{key}={distributions.shortened(asked.params[key], distribution)}")
            asked.set_user_attr("chosen", chosen)
            yield from self._runs(asked.number, chosen)

    def _ask(self) -> optuna.Trial | None:
        """Return the next trial, or None once a sampler that goes through all points has given each of them."""
        if self.study.user_attrs.get("exhausted"):
            return None
        try:
            asked = self.study.ask(self.distributions)
        except ValueError as error:
            raise UsageError(f"{type(self.sampler).__name__} cannot search these values: {error}") from error
        # These stop only when every point has a score, and until then offer those that are still open again.
        is_exhaustive = isinstance(self.sampler, GridSampler | BruteForceSampler)
        if is_exhaustive and any(trial.params == asked.params for trial in self._begun()):
            self.study.tell(asked, state=TrialState.FAIL)
            return None
        return asked

    def _runs(self, number: int, chosen: list[str]) -> Iterator[Job]:
        self._open(number).set_user_attr("runs", {})
        chosen = [self.typed.get(each, each) for each in chosen]
        for repeat in self.repeats:
            name = f"trial-{number + 1:03}"
            if repeat:
                name += f"_{folder_name(repeat)}"
            job = Job(number, self.path / name, [*chosen, *repeat], self.space.compose([*chosen, *repeat]))
            if self.search.get("pruner") and not repeat:  # one seed's curve does not speak for the others
                with open_dict(job.composed):
                    journal = str((self.path / STUDY).resolve())
                    job.composed.search = {"study": journal, "trial": number, "pruner": self.search["pruner"]}
            notice(f"\nTrial {number + 1} of {self.search['n_trials']}: {' '.join(job.chosen)}")
            yield job

    def _open(self, number: int) -> optuna.Trial:
        return optuna.Trial(self.study, number)  # in a journal with one study, a trial's id is its number

    def record(self, job: Job, status: int) -> None:
        """Note a run's result in the study, and close its trial if that was the trial's last run."""
        trial = self._open(job.number)
        result = job.result(status)
        if result.status == "finished" and trial.user_attrs.get("pruned"):
            result = result._replace(status="pruned")
        runs = trial.user_attrs["runs"] | {result.name: list(result)}
        trial.set_user_attr("runs", runs)
        results = [Trial(*each) for each in runs.values()]
        if result.status == "finished" and result.monitor not in result.metrics:
            raise UsageError(f"A search needs a validation that logs {result.monitor}, and {job.path} has none.")
        if len(results) < len(self.repeats) or any(each.status == "failed" for each in results):
            return
        if result.status == "pruned":
            self.study.tell(trial, state=TrialState.PRUNED)
            return
        # A diverged trial counts as the worst. Left out, it would teach the sampler nothing.
        score = sum(each.metrics.get(each.monitor, math.nan) for each in results) / len(results)
        worst = math.inf if self.monitor["mode"] == "min" else -math.inf
        self.study.tell(trial, score if math.isfinite(score) else worst)

    @property
    def trials(self) -> list[Trial]:
        results = []
        for trial in self._begun():
            results += [Trial(*fields) for fields in trial.user_attrs.get("runs", {}).values()]
        return results
