"""The stages that eval.py is made of."""

from collections.abc import Callable, Sequence

from omegaconf import DictConfig

from lockstep import DataModule, Module, checkpoints, evaluating, notice
from lockstep.callbacks import Mistakes, PredictionPictures
from lockstep.checkpoints import Checkpoint
from lockstep.config import build, settings, stored_config
from lockstep.config.request import Request
from lockstep.evaluating import Data
from lockstep.launch import WorkerSpec
from lockstep.lightning_api import is_overridden, pl
from lockstep.run import base, changed_data, opening, workers
from lockstep.run.scripts import Stages
from lockstep.run_folder import checkpoint_format, folder, predictions, provenance
from lockstep.run_folder.plain import Config
from lockstep.run_folder.secrets import redacted
from lockstep.trainer import shard_count

__all__ = ["Evaluation"]


class Evaluation(base.Run):
    """What the `stages` function of eval.py is given. Its config has the model and the data of the checkpoint."""

    def __init__(self, own: Config, request: Request, spec: WorkerSpec) -> None:
        checkpoint = checkpoint_format.read(own["ckpt_path"], output_dir=own["output_dir"])
        trained = checkpoint_format.record_in(checkpoint)["config"]
        super().__init__(stored_config.merged(own, trained, request), spec)
        self._request = request
        self._held_checkpoint: Checkpoint | None = checkpoint
        self._data: Data = None
        self._model: pl.LightningModule | None = None
        self._is_recorded = False

    def load_data(self) -> Data:
        """Return the data module, with what it had fitted in training. It scores no sample that it trained on."""
        state = checkpoint_format.data_state(self._checkpoint)
        split_record = checkpoint_format.record_in(self._checkpoint)["split_record"]
        data, self._model_args = base.load_data(self.config, self._spec, state, split_record)
        self._data = changed_data.without_training_samples(data, self.config, self._checkpoint, self._spec)
        if not changed_data.is_asked_for(self._request):
            changed_data.leave_unscored_if_split_anew(self._data, self._checkpoint)
        return self._data

    def load_model(self) -> pl.LightningModule:
        """Return the model with the checkpoint's weights. Load the data first, since it may take arguments from it."""
        path = self.config["ckpt_path"]
        model = build.model(self.config, self._model_args, self._spec)
        if self.is_global_zero:
            checkpoints.load_base(model, self._checkpoint, path)
        checkpoints.make_missing_layers(model, self._checkpoint)
        if self.config["trainer"]["precision"] == "64-true":
            model.double()  # first, or the weights are rounded
        checkpoints.load_weights(model, self._checkpoint, path, self.is_global_zero)
        self._held_checkpoint = None  # it may be large
        notice(f"Evaluating {type(model).__name__} from {path}: {self._spec}.")
        self._model = model
        return model

    def build_callbacks(self) -> list[pl.Callback]:
        """Return the config's callbacks, and those that draw the loaded model's mistakes and predictions."""
        callbacks = super().build_callbacks()
        if self._draws_predictions:
            callbacks.append(PredictionPictures(self.folder / "predictions"))
        if is_overridden("mistakes", self._model, Module):
            callbacks.append(Mistakes(self.folder, names=_file_names(self._data)))
        return callbacks

    def build_trainer(
        self, callbacks: Sequence[pl.Callback] = (), loggers: Sequence[pl.loggers.Logger] = (), **options: object
    ) -> pl.Trainer:
        """Return a Trainer. `options`, such as `limit_test_batches=2`, replace those under `trainer`."""
        shards = shard_count.for_evaluation(self.config["data"]["shards"], self._device_count)
        return self._trainer(callbacks, loggers, shards, options)

    def predict(self, trainer: pl.Trainer, model: pl.LightningModule, data: Data) -> list[object]:
        """Predict, write predictions.csv or predictions.json, and return what `predict_step` gave for each batch."""
        self._write_results()  # first, so that a failed prediction loses no metric
        batches = evaluating.predict(trainer, model, data)
        if not (batches and self.is_global_zero):
            return batches
        if isinstance(data, DataModule) and evaluating.has_standard_loader(data, "predict"):
            split = data.predicted_split()
            written = predictions.write(self.folder, batches, data.identifiers(split), data.true_values(split))
        else:
            written = predictions.write(self.folder, batches)
        pictures = ", and the pictures in predictions/" if self._draws_predictions else ""
        notice(f"Wrote {written}{pictures}.")
        return batches

    @property
    def _checkpoint(self) -> Checkpoint:
        if self._held_checkpoint is None:
            self._held_checkpoint = checkpoint_format.read(self.config["ckpt_path"], output_dir=self.folder)
        return self._held_checkpoint

    @property
    def _draws_predictions(self) -> bool:
        is_wanted = getattr(self._data, "draws_predictions", False)
        return is_wanted and is_overridden("draw_predictions", self._model, Module)

    def _write_results(self) -> None:
        if not self.is_global_zero:
            return
        if not self._is_recorded:
            folder.write_config(self.folder, redacted(self.config))
            provenance.record(self.folder, self._spec)
            self._is_recorded = True
        folder.write_metrics(self.folder, self.results)

    def carry_out(self, stages: Callable[["Evaluation"], None]) -> None:
        """For the command: call the stages, and write and show the results."""
        pl.seed_everything(self.config["seed"], verbose=False)
        with self._closing_loggers():
            stages(self)
            self._write_results()
            self.show_results()


def usual_stages(run: Evaluation) -> None:
    """The stages of the shipped eval.py, for a command that is given none."""
    data = run.load_data()
    model = run.load_model()
    trainer = run.build_trainer(run.build_callbacks(), run.build_loggers())
    run.validate(trainer, model, data)
    run.test(trainer, model, data)
    run.predict(trainer, model, data)


def start(composed: DictConfig, resolved: Config, request: Request, stages: Stages) -> int:
    """Start the workers of an evaluation, and return its exit status."""

    def evaluate(spec: WorkerSpec) -> None:
        with opening.run_folder(composed, resolved, spec) as path:
            run = Evaluation(settings.in_folder(resolved, path), request, spec)
            run.carry_out(stages.function or usual_stages)

    return workers.run(evaluate, resolved)


def _file_names(data: Data) -> dict[str, Sequence[object]]:
    """Return the file names of the samples that are scored in each split, where the data module has them."""
    names: dict[str, Sequence[object]] = {}
    if not isinstance(data, DataModule):
        return names
    for split in ("val", "test"):
        if split not in data.splits or not evaluating.has_standard_loader(data, split):
            continue
        files = data.identifiers(split).get("file")
        if files is not None:
            rows = data.scored_rows.get(split, range(len(files)))
            names[split] = [files[row] for row in rows]
    return names
