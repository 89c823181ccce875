"""`hparams_search=optuna`: Optuna proposes the trials. Its study, in the sweep's folder, is the search's memory."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from omegaconf import open_dict
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BruteForceSampler, GridSampler
from optuna.trial import FrozenTrial, TrialState

from lockstep.config import objects, options, settings
from lockstep.config.options import key_of
from lockstep.config.settings import Config
from lockstep.config.space import Space, combinations
from lockstep.messages import UsageError, notice
from lockstep.run import resuming
from lockstep.run.sweeps import study
from lockstep.run.sweeps.trials import STUDY, Job, folder_name
from lockstep.run_folder import migration, summary
from lockstep.run_folder.secrets import redacted, redacted_overrides


class _Study(optuna.Study):
    def stop(self) -> None:
        """A sampler calls this when it has no more points. Optuna's own works only inside `optimize`."""
        self.set_user_attr("exhausted", True)


def _open_study(storage: Any, mode: str, sampler: Any) -> _Study:
    direction: Any = "minimize" if mode == "min" else "maximize"
    optuna.create_study(study_name=study.NAME, storage=storage, direction=direction, load_if_exists=True)
    return _Study(study.NAME, storage, sampler)


class Search:
    """A trial of the study is one setting. With several seeds or folds it has a run for each, and scores their mean.

    A trial that was interrupted or failed stays open in the study, so a resumed search runs it again.
    """

    def __init__(self, space: Space, search: Config, checked: list[Config], path: Path) -> None:
        self.space, self.search, self.path = space, search, path
        searched = [each for each in space.swept if key_of(each) not in summary.REPEATS]
        self.repeats = combinations([each for each in space.swept if each not in searched])
        self.distributions = {each.partition("=")[0]: _distribution(each) for each in searched}
        # The study holds each choice without its secrets.
        typed = {value for each in searched for value in options.values_of(each)}
        self.typed = {redacted_overrides([value])[0]: value for value in typed}
        if len(self.typed) < len(typed):
            raise UsageError("Some choices differ only in a secret, which a search does not store. Use plain -m.")
        self.logarithmic = [key_of(key) for key, each in self.distributions.items() if getattr(each, "log", False)]
        self.monitor = checked[0]["monitor"]
        self._check(checked)
        self.sampler = self._sampler()
        study.drop_joined_lines(path / STUDY)
        self.study = _open_study(study.storage(path / STUDY), self.monitor["mode"], self.sampler)
        self._check_unchanged(settings.stored_form(space.compose([])))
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
        flat = settings.flatten(config)
        own = {key: repr(each) for key, each in self.distributions.items()} | {"repeats": self.repeats}
        own = redacted(own | {key: flat.get(key) for key in (*resuming.LIMITS, "ckpt_path")})
        if not self.study.trials:
            self.study.set_user_attr("began with", [own, config])
        first_own, first_config = self.study.user_attrs["began with"]
        if changed := settings.differences(redacted(first_own), own):
            raise UsageError(f"The search in {self.path} had other settings: {changed}. Repeat them, or start anew.")
        migration.upgrade_config(first_config)
        resuming.check_unchanged(self.path, first_config, config, None)

    def _sampler(self) -> Any:
        config = dict(self.search.get("sampler") or {"_target_": "optuna.samplers.TPESampler", "seed": 0})
        if objects.locate("hparams_search.sampler", config["_target_"]) is GridSampler:
            given = config.get("search_space") or {}
            config["search_space"] = {
                key: _points(key, each, given.get(key_of(key), given.get(key)))
                for key, each in self.distributions.items()
            }
        return objects.instantiate("hparams_search.sampler", config)

    def _replay(self) -> None:
        """Takes the sampler through the earlier trials, or a resumed search would draw its first ones again."""
        scratch = _open_study(optuna.storages.InMemoryStorage(), self.monitor["mode"], self.sampler)
        for earlier in self._begun():
            trial = scratch.ask(self.distributions)
            for step, value in earlier.intermediate_values.items():
                trial.report(value, step)
            if earlier.state.is_finished():
                scratch.tell(trial, earlier.value if earlier.state == TrialState.COMPLETE else None, earlier.state)

    def _begun(self) -> list[FrozenTrial]:
        return [trial for trial in self.study.trials if "chosen" in trial.user_attrs]

    def jobs(self) -> Iterator[Job]:
        for trial in self._begun():
            if trial.state == TrialState.RUNNING:
                yield from self._runs(trial.number, trial.user_attrs["chosen"])
        while len(self._begun()) < self.search["n_trials"] and (asked := self._ask()):
            chosen = [f"{key}={_short(asked.params[key], each)}" for key, each in self.distributions.items()]
            asked.set_user_attr("chosen", chosen)
            yield from self._runs(asked.number, chosen)

    def _ask(self) -> optuna.Trial | None:
        """None once a sampler that goes through all points has given each of them."""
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
            name = f"trial-{number + 1:03}" + (f"_{folder_name(repeat)}" if repeat else "")
            job = Job(number, self.path / name, [*chosen, *repeat], self.space.compose([*chosen, *repeat]))
            if self.search.get("pruner") and not repeat:  # one seed's curve does not speak for the others
                with open_dict(job.config):
                    journal = str((self.path / STUDY).resolve())
                    job.config.search = {"study": journal, "trial": number, "pruner": self.search["pruner"]}
            notice(f"\nTrial {number + 1} of {self.search['n_trials']}: {' '.join(job.chosen)}")
            yield job

    def _open(self, number: int) -> optuna.Trial:
        return optuna.Trial(self.study, number)  # in a journal with one study, a trial's id is its number

    def record(self, job: Job, status: int) -> None:
        trial, result = self._open(job.number), job.result(status)
        if result.status == "finished" and trial.user_attrs.get("pruned"):
            result = result._replace(status="pruned")
        runs = trial.user_attrs["runs"] | {result.name: list(result)}
        trial.set_user_attr("runs", runs)
        results = [summary.Trial(*each) for each in runs.values()]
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
    def trials(self) -> list[summary.Trial]:
        return [summary.Trial(*each) for trial in self._begun() for each in trial.user_attrs.get("runs", {}).values()]


def _distribution(override: str) -> Any:
    parsed: Any = options.parsed(override)
    sweep = parsed.value()
    try:
        if parsed.is_interval_sweep():
            kind = IntDistribution if isinstance(sweep.start, int) else FloatDistribution
            return kind(sweep.start, sweep.end, log="log" in sweep.tags)
        if parsed.is_range_sweep() and not sweep.shuffle and isinstance(sweep.step, int) and sweep.step > 0:
            values = list(sweep.range())
            return IntDistribution(values[0], values[-1], step=sweep.step, log="log" in sweep.tags)
    except ValueError as error:
        raise UsageError(f"Cannot search {override}: {error}") from error
    choices = {redacted_overrides([each])[0].partition("=")[2] for each in options.values_of(override)}
    return CategoricalDistribution(sorted(choices))


def _points(key: str, distribution: Any, given: list[Any] | None) -> list[Any]:
    """The values of one key for GridSampler: those in its `search_space`, or else all."""
    if isinstance(distribution, CategoricalDistribution):
        typed = {str(options.value_of(f"{key}={each}")): each for each in distribution.choices}
        return [typed.get(str(each), each) for each in given] if given else list(distribution.choices)
    if given:
        return given
    if isinstance(distribution, FloatDistribution):
        raise UsageError(f"GridSampler needs a list of values for {key_of(key)}, not an interval.")
    return list(range(distribution.low, distribution.high + 1, distribution.step))


def _short(value: Any, distribution: Any) -> Any:
    """Four digits of the range, so that the table and the best command are both readable and exact."""
    if not isinstance(distribution, FloatDistribution):
        return value
    scale = value if distribution.log else distribution.high - distribution.low
    return min(max(round(value, 3 - math.floor(math.log10(scale))), distribution.low), distribution.high)
