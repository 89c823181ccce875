"""Checks the simulator itself. Those that also run on a real GPU show where the two differ."""

import copy
import functools
import itertools
import math

import pytest
import torch
from harness import VISIBLE, Job
from simulated_gpu import counts, draws, forget, philox
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

pytestmark = pytest.mark.gpu
simulated = pytest.mark.gpu(simulated=True)

FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
DRAWS = {
    "dropout": lambda x: F.dropout(x.fill_(1), 0.5),
    "normal": lambda x: x.normal_(),
    "uniform": lambda x: x.uniform_(),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "exponential": lambda x: x.exponential_(),
    "random": lambda x: x.random_(3, 100),
}


def generator_at(offset):
    torch.cuda.init()
    generator = torch.cuda.default_generators[0].manual_seed(0)
    generator.set_offset(offset)
    return generator


@simulated
def test_philox_against_its_published_answer():
    assert philox.words(0, torch.tensor(0), torch.arange(4)).tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]


def test_first_numbers_of_seed_0():
    generator_at(0)
    assert_close(torch.rand(3, device="cuda").cpu(), torch.tensor([0.3990, 0.5167, 0.0249]), atol=1e-4, rtol=0)
    generator_at(0)
    assert_close(torch.randn(3, device="cuda").cpu(), torch.tensor([-0.9247, -0.4253, -2.6438]), atol=1e-4, rtol=0)


def test_a_draw_goes_on_where_torchs_host_code_says():
    """Two draws of whole slabs are one draw of twice the size only if the mapping and torch's advance agree."""
    size = 8 * draws.grid_threads(0, 2**40)
    for (name, draw), dtype in itertools.product(DRAWS.items(), (torch.float32, torch.bfloat16, torch.float64)):
        generator = generator_at(8)
        whole = draw(torch.empty(2 * size, device="cuda", dtype=dtype))
        end = generator.get_offset()
        generator_at(8)
        first = draw(torch.empty(size, device="cuda", dtype=dtype))
        is_wasteful = name == "dropout" and dtype == torch.float64  # it uses twice the words that torch reserves
        if is_wasteful:
            generator_at(8 + 16)
        second = draw(torch.empty(size, device="cuda", dtype=dtype))
        assert torch.equal(torch.cat([first, second]), whole), (name, dtype)
        assert is_wasteful or generator.get_offset() == end, (name, dtype)


def test_the_distributions():
    for (name, draw), dtype in itertools.product(DRAWS.items(), (torch.float32, torch.float64)):
        got = draw(torch.empty(100_001, device="cuda", dtype=dtype)).cpu()
        want = draw(torch.empty(100_001, dtype=dtype))
        assert abs(got.mean() - want.mean()) < 0.03 * want.std(), name
        assert abs(got.std() - want.std()) < 0.03 * want.std(), name


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    direction = torch.arange(output.numel()).view(output.shape).sin().to(output)
    return [x.cpu().float() for x in (output, *torch.autograd.grad(output, inputs, direction))]


def test_fused_attention_against_the_formula():
    """With the identity as the value, the output shows the mask."""
    for backend, p, is_causal in itertools.product(FUSED, (0.0, 0.25), (False, True)):
        inputs = [torch.randn(3, 40, 2, 40).half().transpose(1, 2).cuda() for _ in range(3)]

        def fused(query, key, value, backend=backend, p=p, is_causal=is_causal):
            generator_at(12)
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(query, key, value, None, p, is_causal)

        mask = fused(inputs[0] * 0, inputs[1], torch.eye(40).repeat(3, 2, 1, 1).half().cuda()).cpu() != 0
        bias = torch.full((40, 40), -math.inf).triu(1) if is_causal else 0

        def formula(query, key, value, mask=mask, bias=bias, p=p):
            return ((query @ key.mT / 40**0.5 + bias).softmax(-1) * mask / (1 - p)) @ value

        want = with_gradients(formula, [x.cpu().float() for x in inputs])
        assert_close(with_gradients(fused, inputs), want, atol=5e-3, rtol=5e-3)
        assert is_causal or abs(mask.float().mean() - (1 - p)) < 0.02


def test_which_masks_an_offset_reaches():
    x = torch.randn(4, 2, 24, 16).half().cuda()
    for backend, per_row in zip(FUSED, (2 * 32, 2 * 24 * 24, 2 * 24 * 24), strict=True):
        with sdpa_kernel(backend):
            generator = generator_at(0)
            whole = F.scaled_dot_product_attention(x, x, x, None, 0.25)
            assert generator.get_offset() == 4 * per_row, backend
            generator_at(3 * per_row)
            last = F.scaled_dot_product_attention(x[3:], x[3:], x[3:], None, 0.25)
        assert torch.equal(last, whole[3:]) == (backend != SDPBackend.CUDNN_ATTENTION), backend


def test_attention_with_a_learned_bias_and_with_shared_keys():
    query, key, value = torch.randn(3, 2, 4, 16, 8).half()
    programs = [
        (F.scaled_dot_product_attention, [query, key, value, torch.randn(1, 4, 16, 16).half()]),
        (functools.partial(F.scaled_dot_product_attention, enable_gqa=True), [query, key[:, :2], value[:, :2]]),
    ]
    for backend, (attend, inputs) in zip((FUSED[1], FUSED[0]), programs, strict=True):
        want = with_gradients(attend, [x.float() for x in inputs])
        with sdpa_kernel(backend):
            assert_close(with_gradients(attend, [x.cuda() for x in inputs]), want, atol=5e-3, rtol=5e-3)


def test_layers_against_the_cpu():
    x = torch.randn(5, 3, 4, dtype=torch.float64)
    for layer in (nn.LSTM(4, 6, 2, bidirectional=True), nn.GRU(4, 6, 2), nn.GRU(4, 6, bias=False), nn.RMSNorm(4)):
        answers = []
        for device in ("cpu", "cuda"):
            moved = copy.deepcopy(layer).to(device, torch.float64)
            input = x.to(device).requires_grad_()
            output = moved(input) if isinstance(layer, nn.RMSNorm) else moved(input)[0]
            gradients = torch.autograd.grad(output.sin().sum(), [input, *moved.parameters()])
            answers.append([each.cpu() for each in (output, *gradients)])
        assert_close(*answers)


@simulated
def test_mistakes_show():
    x = torch.ones(4, device="cuda")
    early = x.to("cpu", non_blocking=True)
    assert early.isnan().all()
    before = counts()
    torch.cuda.synchronize()
    assert early.sum() == 4
    x.add_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum()
    assert counts() - before == {"waits": 1, "kernels": 2, "races": 1}, counts() - before
    forget()  # or that race would fail this test


def race(_arguments):
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum()
    return 0


@simulated
def test_a_race_in_another_process_fails_that_process():
    job = Job(race, **VISIBLE).wait()
    assert job.status == 70 and "1 races at" in job.output, job.output
