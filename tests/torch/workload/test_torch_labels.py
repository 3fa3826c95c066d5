"""Accuracy counts the labels that the loss counts, against the outputs that it holds them to."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradrace.torch import check, race
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.constant import best_constant
from gradrace.torch.workload.workload import Workload

ONE = {"optimizer": "adam", "lr": 0.05, "halving": False, "budget": 1, "steps": 12}
TEXT = torch.randint(1, 6, (48, 6), generator=torch.Generator().manual_seed(0))
# The first batch has no padding.
IS_PADDING = torch.arange(6) >= 6 - torch.arange(48)[:, None] // 12
# The second place has one label for every token, so that no accuracy is 1.
TAGS = TEXT.clamp(max=4).where(torch.arange(6) != 1, 2)


def batches(*tensors):
    return list(zip(*(tensor.split(12) for tensor in tensors), strict=True))


def tagger():
    return nn.Embedding(6, 6)


def padded_with(label, **more):
    return lambda out, y: functional.cross_entropy(out.mT, y, ignore_index=label, **more)


def by_hand(out, y):
    losses = -out.log_softmax(-1).gather(-1, y[..., None])[..., 0]
    return losses[y != 5].mean()


@pytest.mark.parametrize(
    ("padding", "loss"),
    [
        (0, padded_with(0)),
        (0, padded_with(0, label_smoothing=0.1)),
        (255, padded_with(255)),
        (-1, padded_with(-1)),
        (5, by_hand),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_padding_is_not_counted(padding, loss, order):
    labels = TAGS.masked_fill(IS_PADDING, padding)
    loader = batches(TEXT, labels)[::order]
    run = race(tagger, loss, loader, loader, **ONE).winner
    out = run.model(TEXT)
    assert run.accuracy == pytest.approx((out.argmax(-1) == TAGS)[~IS_PADDING].float().mean())
    assert run.validation_loss == pytest.approx(loss(out, labels).item(), rel=1e-5)


@pytest.mark.parametrize("padding", [255, -1])
def test_the_best_constant_has_the_entropy_of_the_counted_labels(padding):
    labels = TAGS.masked_fill(IS_PADDING, padding)
    workload = Workload(tagger, padded_with(padding), [(TEXT, labels)], None, None, None, {})
    constant = best_constant(workload, workload.model(0), [workload.sample])
    shares = TAGS[~IS_PADDING].bincount() / (~IS_PADDING).sum()
    entropy = torch.special.entr(shares).sum().item()
    assert constant.loss(workload.sample) == pytest.approx(entropy, rel=1e-4)


@pytest.mark.parametrize("padding", [255, -1])
def test_random_labels_with_padding_have_no_signal(padding):
    text, noise = torch.randint(6, (2, 480, 6), generator=torch.Generator().manual_seed(1))
    is_padding = torch.arange(6) > 2 + torch.arange(480)[:, None] % 4
    for tags, expected in ((noise, ["no-signal"]), (5 - text, [])):
        loader = batches(text, tags.masked_fill(is_padding, padding))
        findings = check(tagger, padded_with(padding), loader[:30], loader[30:])
        assert [finding.kind for finding in findings] == expected


def test_a_target_among_the_inputs_stays_one_tensor():
    batch = Batch((TEXT,), {"labels": TEXT}, TEXT)
    for other in (batch.cloned(), batch.picked(slice(5)), batch.swapped((TEXT, TAGS))):
        assert other.args[0] is other.kwargs["labels"] is other.target is not TEXT


def test_a_mask_with_255_for_unlabelled_pixels():
    images = torch.randn(48, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    masks = images.argmax(1).masked_fill(images[:, 0] > 1, 255)
    loader, loss = batches(images, masks), nn.CrossEntropyLoss(ignore_index=255)
    run = race(lambda: nn.Conv2d(3, 3, 1), loss, loader, loader, **ONE).winner
    right = run.model(images).argmax(1) == masks
    assert run.accuracy == pytest.approx(right[masks != 255].float().mean())


def test_a_loss_of_the_hardest_places_leaves_all_counted():
    def hardest(out, y):
        return functional.cross_entropy(out.mT, y, reduction="none").ravel().topk(4)[0].mean()

    run = race(tagger, hardest, batches(TEXT, TAGS), batches(TEXT, TAGS), **ONE).winner
    assert run.accuracy == pytest.approx((run.model(TEXT).argmax(-1) == TAGS).float().mean())


class OwnLoss(nn.Module):
    def __init__(self, shift=0, is_attached=True):
        super().__init__()
        self.table, self.shift, self.is_attached = tagger(), shift, is_attached

    def forward(self, input_ids, labels, mask):
        logits = self.table(input_ids)
        scores, wanted = logits[:, : 6 - self.shift], labels[:, self.shift :]
        losses = functional.cross_entropy(scores.mT, wanted, reduction="none")
        loss = losses[mask[:, self.shift :]].mean()
        return {"loss": loss, "logits": logits if self.is_attached else logits.detach()}


def as_dicts(labels, mask):
    keys = "input_ids", "labels", "mask"
    return [dict(zip(keys, one, strict=True)) for one in batches(TEXT, labels, mask)][::-1]


@pytest.mark.parametrize("is_attached", [True, False])
@pytest.mark.parametrize("shift", [0, 1])
def test_labels_that_equal_the_inputs_shift_only_if_the_loss_says_so(shift, is_attached):
    loader = as_dicts(TEXT.clone(), TEXT > 0)
    run = race(lambda: OwnLoss(shift, is_attached), None, loader, loader, **ONE).winner
    right = run.model.table(TEXT).argmax(-1)[:, : 6 - shift] == TEXT[:, shift:]
    assert run.accuracy == pytest.approx(right.float().mean())


def test_a_loss_function_may_shift():
    def next_token(out, y):
        return functional.cross_entropy(out[:, :-1].mT, y[:, 1:])

    run = race(tagger, next_token, batches(TEXT, TEXT), batches(TEXT, TEXT), **ONE).winner
    right = run.model(TEXT).argmax(-1)[:, :-1] == TEXT[:, 1:]
    assert run.accuracy == pytest.approx(right.float().mean())


def test_a_mask_may_hide_padding_that_is_also_a_class():
    loader = as_dicts(TAGS.masked_fill(IS_PADDING, 2), ~IS_PADDING)
    run = race(OwnLoss, None, loader, loader, **ONE).winner
    right = run.model.table(TEXT).argmax(-1) == TAGS
    assert run.accuracy == pytest.approx(right[~IS_PADDING].float().mean())


def z_loss(out):
    return 1e-2 * out.logsumexp(-1).square().mean()


def to_prior(out):
    return -0.1 * (out.log_softmax(-1) * torch.arange(6.0).softmax(0)).mean()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("term", [z_loss, to_prior])
@pytest.mark.parametrize("padding", [0, 5, -100])
def test_a_term_over_all_places_leaves_padding_uncounted(padding, term, order, sign):
    def loss(out, y):
        return padded_with(padding)(sign * out, y) + term(sign * out)

    loader = batches(TEXT, TAGS.masked_fill(IS_PADDING, padding))[::order]
    workload = Workload(tagger, loss, loader, None, None, None, {})
    model = workload.model(0)
    right = (sign * model(TEXT)).argmax(-1) == TAGS
    accuracy = workload.scores(model, map(workload.read, loader)).accuracy
    assert accuracy == pytest.approx(right[~IS_PADDING].float().mean())


class OwnZLoss(OwnLoss):
    def forward(self, input_ids, labels, mask):
        output = super().forward(input_ids, labels, mask)
        return output | {"loss": output["loss"] + z_loss(output["logits"])}


def test_a_mask_is_found_beside_a_term_over_all_places():
    loader = as_dicts(TAGS.masked_fill(IS_PADDING, 2), ~IS_PADDING)
    run = race(OwnZLoss, None, loader, loader, **ONE).winner
    right = run.model.table(TEXT).argmax(-1) == TAGS
    assert run.accuracy == pytest.approx(right[~IS_PADDING].float().mean())


def spread_over_neighbours(out, y):
    shares = (-(torch.arange(6) - y[..., None]).square() / 4).softmax(-1)
    return functional.cross_entropy(out.mT, shares.mT)


@pytest.mark.parametrize(
    "loss",
    [spread_over_neighbours, padded_with(-100, weight=torch.tensor([1, 1e-5, 1, 1e-2, 1, 1]))],
)
def test_labels_that_pull_weakly_still_count(loss):
    run = race(tagger, loss, batches(TEXT, TAGS), batches(TEXT, TAGS), **ONE).winner
    assert run.accuracy == pytest.approx((run.model(TEXT).argmax(-1) == TAGS).float().mean())


@pytest.mark.parametrize("classes", [2, 6])
def test_the_nearest_class_wins_where_outputs_are_distances(classes):
    def loss(distances, y):
        return functional.cross_entropy(-distances.mT, y)

    loader = batches(TEXT, tags := TAGS % classes)
    run = race(lambda: nn.Embedding(6, classes), loss, loader, loader, **ONE).winner
    assert run.accuracy == pytest.approx((run.model(TEXT).argmin(-1) == tags).float().mean())
    workload = Workload(lambda: run.model, loss, [(TEXT, tags)], None, None, None, {})
    constant = best_constant(workload, run.model, [workload.sample])
    entropy = torch.special.entr(tags.ravel().bincount() / tags.numel()).sum().item()
    assert constant.loss(workload.sample) == pytest.approx(entropy, rel=1e-4)


def test_there_is_no_accuracy_where_neither_end_of_the_scores_wins():
    def loss(out, y):
        return functional.cross_entropy(-out.square().mT, y)

    loader = batches(TEXT, TAGS)
    assert race(tagger, loss, loader, loader, **ONE).winner.accuracy is None


@pytest.mark.parametrize("void", [0, 255])
def test_a_mask_may_have_a_channel(void):
    def loss(out, y):
        return functional.cross_entropy(out, y[:, 0], ignore_index=void)

    images = torch.randn(48, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    masks = images.argmax(1, keepdim=True).masked_fill(images[:, :1] > 1, void)
    loader = batches(images, masks)
    found = race(lambda: nn.Conv2d(3, 3, 1), loss, loader, loader, **ONE)
    right = found.winner.model(images).argmax(1, keepdim=True) == masks
    assert found.winner.accuracy == pytest.approx(right[masks != void].float().mean())
    assert "not-checked" not in [finding.kind for finding in found.findings]
