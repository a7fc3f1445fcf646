"""The decoder, its loss and its chunked step."""

import pytest
import torch
from tiny import random_row, random_tokens, tiny_config, tiny_model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from farspan.batch import NO_TARGET, Batch
from farspan.kernels import dense, loss, ops
from farspan.kernels.choose import relative_error
from farspan.kernels.ops import linear
from farspan.model.attend import WholeRow
from farspan.verify import compare


def test_reach_through_depth():
    model, tokens = tiny_model("model.layers=3", "model.pattern=L", "model.window=4"), random_tokens(12)
    other = tokens.copy()
    other[0] += 1
    moved = (model.logits(tokens) != model.logits(other)).any(1)
    assert moved.tolist() == [True] * 10 + [False] * 2
    assert model.config.receptive_field == 10


def test_each_layer_takes_its_own_window():
    model = tiny_model("model.layers=2", "model.pattern=L", "model.window=[2,5]")
    moved = (model.logits([1, *range(9)]) != model.logits([2, *range(9)])).any(1)
    assert moved.sum() == model.config.receptive_field == 6


def test_packed_documents_do_not_leak():
    model, row = tiny_model(), Batch.pack([[5, 6, 7], [8, 9]])
    torch.testing.assert_close(model(row, WholeRow(row.bounds), linear)[3:], model.logits([8, 9]))
    assert row.targets[2] == NO_TARGET


def test_an_end_token_is_a_target_and_padding_is_not():
    assert Batch.pack([[5, 6, 0]], length=4).targets.tolist() == [6, 0, NO_TARGET, NO_TARGET]


def test_a_shard_keeps_the_target_at_its_edge():
    row = Batch.pack([range(10, 18)])
    assert row.piece(0, 4).targets.tolist() == [11, 12, 13, 14]
    assert row.piece(4, 8).positions.tolist() == [4, 5, 6, 7]


def test_query_scaling_starts_past_its_length():
    plain, tokens = ("model.pattern=F", "model.positions.full=none"), random_tokens(20)
    moved = tiny_model(*plain).logits(tokens) - tiny_model(*plain, "model.positions.scale_length=8").logits(tokens)
    assert (moved.abs().amax(1) > 1e-4).tolist() == [False] * 8 + [True] * 12


def gradients(value, leaves):
    return value, *torch.autograd.grad(value, leaves)


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("vocabulary", [5000, 5001])
def test_the_sliced_loss_equals_the_plain_one(share, vocabulary):
    torch.manual_seed(0)
    hidden, head = torch.randn(1100, 24, requires_grad=True), torch.randn(vocabulary, 24, requires_grad=True)
    targets, taught = torch.randint(vocabulary, (1100,)), (torch.randn(1100, 8), torch.randn(vocabulary, 8))
    targets[::7] = NO_TARGET
    log_p, kept = (hidden.double() @ head.double().T).log_softmax(-1), targets != NO_TARGET
    divergence = F.kl_div(log_p[kept], (taught[0] @ taught[1].T).double().softmax(-1)[kept], reduction="sum")
    plain = (1 - share) * F.nll_loss(log_p, targets, reduction="sum") + share * divergence
    ours = loss.summed_loss(hidden, head, targets, loss.Teacher(*taught, share) if share else None)
    pairs = zip(gradients(0.37 * ours, (hidden, head)), gradients(0.37 * plain, (hidden, head)), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 1e-5


def test_the_loss_never_holds_all_logits():
    hidden, head = torch.randn(8192, 8, requires_grad=True), torch.randn(4096, 8)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.summed_loss(hidden, head, torch.zeros(8192, dtype=torch.long)).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 8192 * 4096 * 4 / 8


def model_gradients(model, row):
    total = model(row, WholeRow(row.bounds), lambda hidden, head: loss.summed_loss(hidden, head, row.targets))
    return gradients(total, list(model.parameters()))


def test_the_tuned_cpu_step_equals_plain_autograd(monkeypatch, either_library):
    """Large enough for slices and oneDNN."""
    shape = (
        "model.layers=2",
        "model.pattern=LF",
        "model.dim=96",
        "model.head_dim=64",
        "model.window=300",
        "model.qk_norm=true",
        "model.qkv_bias=true",
        "model.init_std=0.05",
    )
    row = random_row([1100, 30, 200], 1400)
    ours = model_gradients(tiny_model(*shape), row)
    monkeypatch.setattr(ops, "cpu_dense", dense)  # as on a GPU
    plain = model_gradients(tiny_model(*shape, "model.kernel=reference", dtype=torch.float64), row)
    assert max(map(relative_error, ours, plain)) < 1e-5


@pytest.mark.parametrize("pattern", ["L", "LLLF", "F"])
@pytest.mark.parametrize(
    "settings",
    [
        "train.chunk=5",
        "train.chunk=23 parallel.zero=2",
        "train.chunk=3 model.sink_tokens=4 parallel.zero=3",
        "train.chunk=20 model.sink_tokens=2 model.learned_sinks=true train.recompute=true train.micro_rows=1",
    ],
)
def test_chunks_give_the_gradient_of_the_whole_row(pattern, settings):
    config = tiny_config(
        f"model.pattern={pattern}", "data.length=61", "train.rows=2", "model.init_std=0.1", *settings.split()
    )
    rows = [[random_tokens(n, n) for n in lengths] for lengths in ([1, 19, 38, 3], [44])]
    assert max(compare(config, rows)["errors"].values()) < 1e-5


def test_the_compiled_step_is_exact_and_does_not_recompile_for_new_documents():
    config = tiny_config(
        "model.layers=1",
        "model.pattern=L",
        "data.length=40",
        "train.rows=5",
        "train.micro_rows=1",
        "train.compile=true",
        "parallel.zero=3",
    )
    rows = [[random_tokens(n, n) for n in lengths] for lengths in ([40], [7, 33], [1, 2, 20], [3, 9], [17])]
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    assert max(compare(config, rows)["errors"].values()) < 1e-5
    # The halves of a layer and the loss; then the loss again, for any number of targets.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 4


def test_a_frequent_tokens_gradient_does_not_stall_in_bf16(either_library):
    row = Batch.pack([random_tokens(6000) % 2])
    shape = "model.layers=1", "model.pattern=L", "model.tie_embeddings=false"
    half, whole = (
        model_gradients(tiny_model(*shape, dtype=dtype), row)[1] for dtype in (torch.bfloat16, torch.float32)
    )
    assert relative_error(half, whole) < 3e-2


def test_the_mlp_keeps_no_activation_and_repeats_no_product(either_library):
    mlp, saved = tiny_model("model.dim=128", "model.mlp_dim=200").blocks[0].mlp, []
    x = torch.randn(512, 128, requires_grad=True)
    products = []

    class Counted(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), named=None):
            products.append(operation.__name__.startswith(("mm.", "_linear_pointwise")))
            return operation(*arguments, **named or {})

    with Counted():
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
            out = mlp(x)
        out.backward(torch.ones_like(out))
    assert (512, 400) in saved and (512, 200) not in saved
    assert sum(products) == 2 * 3
