import gzip
import http.server
import struct
import threading
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchvision
from harness import on

import lockstep
from lockstep_examples.data.digits import Digits
from lockstep_examples.data.mnist import FILES, MNIST
from lockstep_examples.models.denoiser import Denoiser
from lockstep_examples.models.vae import VAE

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 28, 28), dtype=np.uint8)


def write_mnist(folder, packed):
    for name in FILES:
        values = PIXELS if "images" in name else np.arange(24, dtype=np.uint8) % 10
        content = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.tobytes()
        (folder / f"{name}{'.gz' * packed}").write_bytes(gzip.compress(content) if packed else content)


def loaded(root):
    data = MNIST(str(root))
    data.prepare_data()
    return data.load()


@pytest.mark.parametrize("packed", [True, False])
def test_mnist_is_read_in_place(packed, tmp_path):
    write_mnist(tmp_path, packed)
    splits = loaded(tmp_path)
    assert np.array_equal((splits["test"].tensors[0][:, 0] * 255).round(), PIXELS)
    assert (len(splits["train"]), len(splits["val"]), len(list(tmp_path.iterdir()))) == (22, 2, 4)


@pytest.mark.parametrize("packed", [True, False])
def test_a_truncated_or_missing_file_is_named(packed, tmp_path):
    write_mnist(tmp_path, packed)
    (path,) = tmp_path.glob("t10k-images*")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(lockstep.UsageError, match=f"{path.name} is cut short"):
        loaded(tmp_path)
    path.unlink()
    with pytest.raises(lockstep.UsageError, match=f"Put t10k-images-idx3-ubyte.gz into {tmp_path}"):
        loaded(tmp_path)


@pytest.fixture
def mirror(monkeypatch):
    servers = []

    def serve(folder):
        handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        servers.append(http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{servers[-1].server_port}/"])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return servers[-1]

    yield serve
    for server in servers:
        server.shutdown()


def test_a_failed_download_says_which_files_to_put_where(mirror, tmp_path):
    mirror(tmp_path)
    with pytest.raises(lockstep.UsageError, match=f"train-images-idx3-ubyte.gz, .* into {tmp_path}/root"):
        loaded(tmp_path / "root")


def test_mnist_is_downloaded_once(mirror, real_data, tmp_path):
    mirror(real_data / "mnist")
    assert len(loaded(tmp_path)["train"]) == 55_000
    mirror(tmp_path / "nothing")
    assert len(loaded(tmp_path)["test"]) == 10_000


def test_the_bundled_splits_are_disjoint_hold_every_digit_and_ignore_the_seed():
    pl.seed_everything(1)
    splits = Digits().load()
    pl.seed_everything(2)
    assert torch.equal(splits["test"].tensors[0], Digits().load()["test"].tensors[0])
    assert not torch.equal(splits["test"].tensors[0], Digits(split_seed=1).load()["test"].tensors[0])
    assert len(torch.cat([rows.tensors[0] for rows in splits.values()]).unique(dim=0)) == 5000
    assert all(len(rows.tensors[1][:100].unique()) == 10 for rows in splits.values())


def outputs_and_values(model):
    class Keep(pl.Callback):
        rows = lockstep.Rows()

        def on_test_batch_end(self, trainer, module, outputs, *_):
            self.rows.add(trainer, outputs)

    def run(make_trainer):
        trainer = make_trainer(callbacks=[Keep()])
        (values,) = trainer.test(model, Digits(batch_size=83), verbose=False)
        return {key: rows.numpy() for key, rows in Keep.rows.gather(trainer).items()}, values

    return on("dp3", run)[0]


def test_psnr_matches_numpy_and_the_noise_is_14_db():
    outputs, values = outputs_and_values(Denoiser())

    def psnr(pictures):
        return np.mean(-10 * np.log10(np.square(pictures - outputs["target"]).mean((1, 2, 3))))

    assert values["test/psnr"] == pytest.approx(psnr(outputs["prediction"]), abs=1e-5)
    assert psnr(outputs["noisy"]) == pytest.approx(14, abs=0.05)


def test_the_vaes_terms_are_nats_per_picture():
    model = VAE()
    for layer in (model.encoder[-1], model.decoder[-2]):
        torch.nn.init.zeros_(layer.weight)
    torch.nn.init.ones_(model.encoder[-1].bias)  # each latent is N(1, e)
    torch.nn.init.zeros_(model.decoder[-2].bias)  # each pixel is a fair coin
    _, values = outputs_and_values(model)
    terms = {"test/reconstruction": 784 * np.log(2), "test/kl": 20 * (np.e - 1) / 2}
    assert values == pytest.approx(terms | {"test/loss": sum(terms.values())})
