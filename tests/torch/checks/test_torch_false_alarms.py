"""Sound ways to train that look like faults, beside the faults that they look like."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from gradrace.torch import check

X = torch.randn(8000, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :4].argmax(1)


def findings(loss, training, held, classes=4):
    def network():
        return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, classes))

    return check(network, loss, training, held)


def loaders(targets):
    batches = list(zip(X[:1024].split(32), targets[:1024].split(32), strict=True))
    return batches[:24], batches[24:]


@pytest.mark.parametrize("threshold", [1.6, 2.2, 2.6])
def test_a_sampler_may_balance_the_classes(threshold):
    y = (X[:, 0] > threshold).long()
    sampler = WeightedRandomSampler(1 / y[:6000].bincount()[y[:6000]], 1024)
    training = DataLoader(TensorDataset(X[:6000], y[:6000]), 32, sampler=sampler)
    held = DataLoader(TensorDataset(X[6000:], y[6000:]), 200)
    assert findings(nn.CrossEntropyLoss(), training, held, classes=2) == []


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: functional.nll_loss((1 - out.softmax(1)) ** 2 * out.log_softmax(1), y),
        lambda out, y: functional.nll_loss(out, y) + out.logsumexp(1).mean(),
    ],
)
def test_a_loss_may_normalise_its_scores_around_nll_loss(loss):
    assert findings(loss, *loaders(Y)) == []


def test_a_cure_that_takes_a_cross_entropy_below_zero_is_not_named():
    def half_normalised(out, y):
        return functional.nll_loss(out, y) + 0.7 * out.logsumexp(1).mean()

    (finding,) = findings(half_normalised, *loaders(Y))
    assert finding.kind == "probabilities-as-logits" and finding.cure is None


def test_a_softmax_inside_the_loss_is_still_found():
    found = findings(lambda out, y: functional.nll_loss(out.softmax(1), y), *loaders(Y))
    assert "probabilities-as-logits" in [finding.kind for finding in found]


def test_soft_training_targets_go_with_held_out_labels():
    training, held = loaders(functional.one_hot(Y) * 0.9 + 0.025)[0], loaders(Y)[1]
    assert findings(nn.CrossEntropyLoss(), training, held) == []


@pytest.mark.parametrize("batch", [8, 32])
@pytest.mark.parametrize("runs_along_time", [True, False])
def test_outputs_may_have_time_first_whatever_the_batch_size(batch, runs_along_time):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gru, self.out = nn.Embedding(12, 8), nn.GRU(8, 8), nn.Linear(8, 12)

        def forward(self, tokens):
            return self.out(self.gru(self.embed(tokens.T if runs_along_time else tokens))[0])

    def loss(out, y):
        return functional.cross_entropy(
            (out if runs_along_time else out.transpose(0, 1)).permute(1, 2, 0), y
        )

    tokens = torch.randint(0, 12, (512, 8), generator=torch.Generator().manual_seed(0))
    batches = list(zip(tokens.split(batch), ((tokens * 5 + 1) % 12).split(batch), strict=True))
    kinds = [finding.kind for finding in check(Tagger, loss, batches[:-4], batches[-4:])]
    assert kinds == ([] if runs_along_time else ["rows-mix"])
