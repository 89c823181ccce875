"""A 784-128-10 perceptron that tells digits apart."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy

from lockstep_examples.class_scores import ScoredByClass
from lockstep_examples.pictures.mistakes import Mistake, wrong_pictures


class Classifier(ScoredByClass):
    """Takes pictures of 1×28×28 from 0 to 1, and gives a logit for each digit."""

    takes = "28×28 digits"

    def __init__(self, hidden: int = 128) -> None:
        super().__init__(range(10))
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro", validate_args=False)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.net(pictures)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        pictures, labels = batch
        loss = cross_entropy(self(pictures), labels)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        pictures, labels = batch
        logits = self(pictures)
        self.accuracy.update(logits, labels)
        self.count_classes(logits.argmax(1), labels)
        self.log(f"{stage}/loss", cross_entropy(logits, labels))
        self.log(f"{stage}/accuracy", self.accuracy, prog_bar=True)
        confidence = logits.softmax(1).amax(1)
        return {"image": pictures, "prediction": logits.argmax(1), "target": labels, "confidence": confidence}

    def mistakes(self, batch: list[Tensor], outputs: dict[str, Tensor]) -> list[Mistake]:
        return wrong_pictures(batch[0], outputs, self.classes)

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0]).argmax(1)
