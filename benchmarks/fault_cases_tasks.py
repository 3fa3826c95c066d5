"""Planted faults and healthy models in whole tasks: language, segmentation, ranking and more."""

import codecs
import contextlib
import io
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from benchmarks.fault_cases_varied import (
    CE,
    MSE,
    Net,
    case,
    cnn,
    column,
    curve,
    encoder,
    loader,
    mlp,
    own,
    rng,
    series,
    split,
    table,
    tokens,
)

BCE = functional.binary_cross_entropy_with_logits
WORDS = 20


def text(length=13, rows=640):
    """Each token is the last plus one, or else a random one."""
    x = (torch.randint(WORDS, (rows, 1), generator=rng()) + torch.arange(length)) % WORDS
    is_noise = torch.rand(x.shape, generator=rng(1)) < 0.3
    return torch.where(is_noise, torch.randint(WORDS, x.shape, generator=rng(2)), x)


def shifted(length=13):
    return text(length)[:, :-1], text(length)[:, 1:]


def english():
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    letters = torch.tensor(list(codecs.decode(this.s, "rot13").encode()))
    windows = letters.unfold(0, 17, 2).contiguous()
    return windows[:, :-1], windows[:, 1:]


def language_model(hidden_from=1, words=WORDS):
    """Attention cannot see positions that are `hidden_from` or more ahead."""

    def run(m, x):
        length = x.shape[1]
        mask = torch.ones(length, length, dtype=torch.bool).triu(hidden_from)
        return m.o(m.t(m.e(x) + m.p.weight[:length], mask))

    return lambda: Net(
        run, e=nn.Embedding(words, 16), p=nn.Embedding(32, 16), t=encoder(), o=nn.Linear(16, words)
    )


def recurrent_model(bidirectional=False):
    return lambda: Net(
        lambda m, x: m.o(m.r(m.e(x))[0]),
        e=nn.Embedding(WORDS, 16),
        r=nn.LSTM(16, 16, batch_first=True, bidirectional=bidirectional),
        o=nn.Linear(32 if bidirectional else 16, WORDS),
    )


def per_token(scores, y):
    return CE(scores.flatten(0, 1), y.flatten())


def next_token(scores, y):
    return per_token(scores[:, :-1], y[:, 1:])


def next_token_by_hand(scores, y):
    return -scores[:, :-1].log_softmax(-1).gather(2, y[:, 1:, None]).mean()


def masked(hides=True):
    x = text()
    is_chosen = torch.rand(x.shape, generator=rng(3)) < 0.25
    inputs = x.masked_fill(is_chosen, WORDS) if hides else x
    return case(language_model(99, WORDS + 1), per_token, (inputs, x.masked_fill(~is_chosen, -100)))


def denoising():
    x = text()
    is_spoilt = torch.rand(x.shape, generator=rng(3)) < 0.1
    return case(language_model(99), per_token, (x.roll(1, 0).where(is_spoilt, x), x))


class Translator(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.is_causal, self.words = is_causal, nn.Embedding(WORDS, 16)
        self.body = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
        self.head = nn.Linear(16, WORDS)

    def forward(self, source, so_far):
        mask = self.body.generate_square_subsequent_mask(so_far.shape[1])
        masks = {"tgt_mask": mask} if self.is_causal else {}
        return self.head(self.body(self.words(source), self.words(so_far), **masks))


def copying(is_causal):
    x = text()
    batches = [(one, one[:, :-1], one[:, 1:]) for one in x.split(32)]
    return partial(Translator, is_causal), per_token, batches[:15], batches[15:]


def sentence_autoencoder():
    def run(m, x):
        code = m.code(m.encoder(m.e(x))[1][-1])
        return m.o(m.decoder(m.e(x[:, :-1]), code[None])[0])

    def make():
        grus = {name: nn.GRU(16, 16, batch_first=True) for name in ("encoder", "decoder")}
        ends = {"e": nn.Embedding(WORDS, 16), "o": nn.Linear(16, WORDS)}
        return Net(run, code=nn.Linear(16, 16), **grus, **ends)

    return case(make, lambda scores, y: per_token(scores, y[:, 1:]), (text(), text()))


def waves():
    phase, speed = torch.rand(2, 480, 1, 1, generator=rng())
    x = torch.sin(6 * phase + (0.2 + speed) * torch.arange(25))
    return x + 0.1 * torch.randn(x.shape, generator=rng(1))


def forecaster(padding):
    def make():
        first = nn.ConstantPad1d(padding, 0.0), nn.Conv1d(1, 8, 3), nn.ReLU()
        return nn.Sequential(*first, nn.Conv1d(8, 1, 1))

    return case(make, MSE, (waves()[..., :-1], waves()[..., 1:]))


def wave_autoencoder():
    def make():
        return nn.Sequential(nn.Conv1d(1, 2, 4, 4), nn.Tanh(), nn.ConvTranspose1d(2, 1, 4, 4))

    return case(make, MSE, (waves()[..., :24], waves()[..., :24]))


def segmentation(loss, classes=1, mask=lambda y: y):
    images = torch.randn(320, 1, 10, 10, generator=rng())
    smooth = functional.avg_pool2d(images, 3, 1, 1)
    y = (smooth > 0.1).float() if classes == 1 else (smooth[:, 0] > 0).long() + (smooth[:, 0] > 0.3)

    def make():
        return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, classes, 1))

    return case(make, loss, (images, mask(y)))


def dice(scores, y):
    shares = scores.sigmoid()
    return 1 - (2 * (shares * y).sum() + 1) / (shares.sum() + y.sum() + 1)


def logistic_by_hand(scores, y):
    return (functional.softplus(scores) - scores * y).mean()


def hinge(scores, y):
    return (1 - scores * y).relu().mean()


def binary(loss, low, *tail):
    x, y = column(table("breast_cancer"))
    return case(lambda: mlp(30, 1, *tail), loss, (x, y.where(y > 0, low)))


def several_labels(loss, missing=False):
    x, _ = curve()
    y = (x[:, :4] > 0).float()
    y = y.masked_fill(x[:, 4:] > 1, -1) if missing else y
    return case(lambda: mlp(8, 4), loss, (x, y))


def without_missing(scores, y):
    return (BCE(scores, y, reduction="none") * (y >= 0)).mean()


def held_out_as(prepare, prepare_held, name="digits", make=cnn):
    x, y = table(name, scale=name == "digits")
    cut = len(x) * 3 // 4
    return make, CE, loader(prepare(x)[:cut], y[:cut], True), loader(prepare_held(x)[cut:], y[cut:])


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def trend():
    walk = (0.02 + 0.05 * torch.randn(809, generator=rng())).cumsum(0) / 5
    windows = walk.unfold(0, 10, 1)
    x, y = windows[:, :-1], windows[:, -1:]
    return lambda: mlp(9, 1), MSE, loader(x[:600], y[:600], True), loader(x[600:], y[600:])


def lists():
    x = torch.randn(480, 6, 5, generator=rng())
    return x, (x[..., 0] + x[..., 1]).round().clamp(0, 2)


def pairwise(scores, y):
    """Ties count as half, so the loss has a floor far above 0."""
    wins = ((y[:, :, None] - y[:, None]).sign() + 1) / 2
    return BCE(scores[:, :, None] - scores[:, None], wins)


def within_batch(scores, y):
    return functional.softplus(-(scores - scores.T) * (y - y.T).sign()).mean()


def preferences():
    x = torch.randn(640, 2, 5, generator=rng())
    y = (x[:, 0, 0] - x[:, 1, 0]).sign()

    def loss(scores, y):
        return functional.margin_ranking_loss(scores[:, 0], scores[:, 1], y, margin=1)

    return case(lambda: mlp(5, 1, nn.Flatten()), loss, (x, y))


def two_views():
    def run(m, x):
        first, second = functional.normalize(m.a(x), dim=2).unbind(1)
        return first, second

    def loss(views, _):
        return CE(views[0] @ views[1].T / 0.5, torch.arange(len(views[0])))

    x, y = table("digits")
    views = x[:, None] + 0.1 * torch.randn(len(x), 2, 64, generator=rng())
    return case(lambda: Net(run, a=mlp(64, 32)), loss, (views, y))


def target_left_in():
    x, y = table("wine")
    return case(lambda: mlp(14, 3), CE, (torch.cat([x, standardised(y[:, None].float())], 1), y))


def channels_last(swap):
    x, y = table("digits")
    images = torch.stack([x, x / 2, -x], 1).view(-1, 3, 8, 8).permute(0, 2, 3, 1).contiguous()

    def make():
        body = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 10))
        return Net(lambda m, x: m.body(swap(x)), body=body)

    return case(make, CE, (images, y))


def causal_classifier(position):
    def run(m, x):
        return m.o(m.t(m.e(x), torch.ones(8, 8, dtype=torch.bool).triu(1))[:, position])

    def make():
        return Net(run, e=nn.Embedding(20, 16), t=encoder(), o=nn.Linear(16, 2))

    return case(make, CE, tokens())


def unused_pooler():
    def make():
        body = Net(lambda m, x: (h := m.a(x), m.pool(h)), a=mlp(64, 16), pool=nn.Linear(16, 16))
        return Net(lambda m, x: m.o(m.body(x)[0]), body=body, o=nn.Linear(16, 10))

    return case(make, CE, table("digits"))


def wrong_variable():
    def run(m, x):
        first = m.a(x).relu()
        m.b(first).relu()
        return m.o(first)

    def make():
        return Net(run, a=nn.Linear(64, 32), b=nn.Linear(32, 32), o=nn.Linear(32, 10))

    return case(make, CE, table("digits"))


def one_batch_size():
    x, y = series()

    def make():
        return Net(lambda m, x: m.a(x.view(32, 24)), a=mlp(24, 2))

    return make, CE, *split(x, y)


def time_first(bidirectional):
    def make():
        gru = nn.GRU(8, 16, bidirectional=bidirectional)
        ends = {"e": nn.Embedding(WORDS, 8), "o": nn.Linear(32 if bidirectional else 16, WORDS)}
        return Net(lambda m, x: m.o(m.r(m.e(x))[0]), r=gru, **ends)

    batches = [(one[:-1], one[1:]) for one in text().T.contiguous().split(32, 1)]
    return make, per_token, batches[:15], batches[15:]


def attention_heads(merge):
    def run(m, x):
        h = m.e(x)
        parts = (one.unflatten(2, (4, 4)).transpose(1, 2) for one in m.q(h).chunk(3, -1))
        heads = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return m.o(h + merge(heads).reshape(h.shape))

    def make():
        return Net(run, e=nn.Embedding(WORDS, 16), q=nn.Linear(16, 48), o=nn.Linear(16, WORDS))

    return case(make, per_token, shifted())


def horizon(start):
    return case(lambda: mlp(16, 4), MSE, (waves()[:, 0, :16], waves()[:, 0, start : start + 4]))


def regression(*tail, y=lambda y: y):
    x, target = column(curve())
    return case(lambda: mlp(8, 1, *tail), MSE, (x, y(target)))


def then(function):
    return Net(lambda _, x: function(x))


FAULTS = {
    "sees-target": {
        "no causal mask": lambda: case(language_model(99), per_token, shifted()),
        "a mask that is off by one": lambda: case(language_model(2), per_token, shifted()),
        "no mask, labels shifted inside": lambda: own(
            language_model(99), next_token, (text(),) * 2
        ),
        "no mask, loss by hand": lambda: case(
            language_model(99), next_token_by_hand, (text(), text())
        ),
        "labels not shifted": lambda: case(language_model(), per_token, (text(), text())),
        "labels not shifted, LSTM": lambda: own(recurrent_model(), per_token, (text(), text())),
        "labels shifted back": lambda: case(language_model(), per_token, shifted()[::-1]),
        "a bidirectional LSTM": lambda: case(recurrent_model(True), per_token, shifted()),
        "no mask in a decoder": lambda: copying(False),
        "tokens that were not masked": lambda: masked(False),
        "a centred convolution": lambda: forecaster((1, 1)),
        "time first, both ways": lambda: time_first(True),
        "heads merged by reshape": lambda: attention_heads(lambda heads: heads),
        "a horizon inside the window": lambda: horizon(12),
        "the target among the columns": target_left_in,
    },
    "target-range": {
        "masks of 255": lambda: segmentation(BCE, mask=lambda y: 255 * y),
        "masks of 255, Dice": lambda: segmentation(dice, mask=lambda y: 255 * y),
        "signs under BCE": lambda: binary(nn.BCEWithLogitsLoss(), -1),
        "signs, by hand": lambda: binary(logistic_by_hand, -1),
        "zeros under a hinge": lambda: binary(hinge, 0),
        "zeros under a soft margin": lambda: binary(nn.SoftMarginLoss(), 0),
        "several labels under a softmax": lambda: several_labels(CE),
    },
    "output-range": {
        "ReLU on the logits": lambda: case(lambda: cnn(nn.ReLU()), CE, table("digits")),
        "ReLU before log_softmax": lambda: case(
            lambda: mlp(64, 10, nn.ReLU(True), nn.LogSoftmax(1)), nn.NLLLoss(), table("digits")
        ),
        "ReLU on a binary logit": lambda: binary(BCE, 0, nn.ReLU()),
        "tanh on the logits": lambda: own(lambda: cnn(nn.Tanh()), CE, table("digits")),
        "ReLU before a sigmoid": lambda: binary(nn.BCELoss(), 0, nn.ReLU(), nn.Sigmoid()),
        "softmax for several labels": lambda: (
            lambda: mlp(8, 4, nn.Softmax(1)),
            *several_labels(nn.BCELoss())[1:],
        ),
        "tanh on a wide target": lambda: regression(nn.Tanh(), y=lambda y: 3 * y),
        "sigmoid on centred pixels": lambda: case(
            lambda: mlp(64, 64, nn.Sigmoid()), MSE, (2 * table("digits")[0] - 1,) * 2
        ),
    },
    "held-out-differs": {
        "raw pixels": lambda: held_out_as(lambda x: x, lambda x: 255 * x),
        "not normalised": lambda: held_out_as(lambda x: (x - 0.3) / 0.38, lambda x: x),
        "not centred": lambda: held_out_as(lambda x: 2 * x - 1, lambda x: x),
        "raw columns": lambda: held_out_as(standardised, lambda x: x, "wine", partial(mlp, 13, 3)),
    },
    "rows-mix": {
        "reshape before the loss": lambda: case(
            language_model(), lambda s, y: CE(s.reshape(len(s), WORDS, -1), y), shifted()
        ),
        "as many classes as positions": lambda: case(language_model(), CE, shifted(WORDS + 1)),
        "pixels flattened by view": lambda: segmentation(
            lambda s, y: CE(s.view(-1, 3), y.view(-1)), 3
        ),
        "time first against rows first": lambda: case(
            language_model(), lambda s, y: per_token(s.transpose(0, 1), y), shifted()
        ),
        "channels by reshape": lambda: channels_last(lambda x: x.reshape(-1, 3, 8, 8)),
    },
    "no-gradient": {"the wrong variable": wrong_variable},
    "no-signal": {
        "a causal model read at its start": lambda: causal_classifier(0),
        "sentences paired at random": lambda: case(
            recurrent_model(True), per_token, (text(), text().roll(7, 0))
        ),
    },
}

HEALTHY = {
    "a causal model": lambda: case(language_model(), per_token, shifted()),
    "English from scratch": lambda: case(language_model(words=256), per_token, english()),
    "labels shifted in the loss": lambda: case(
        language_model(), next_token_by_hand, (text(), text())
    ),
    "classes on the second axis": lambda: case(
        recurrent_model(), lambda s, y: CE(s.mT, y), shifted(WORDS + 1)
    ),
    "time first": lambda: time_first(False),
    "attention by hand": lambda: attention_heads(lambda heads: heads.transpose(1, 2)),
    "a horizon after the window": lambda: horizon(16),
    "a policy's loss": lambda: case(
        lambda: mlp(8, 1), lambda s, y: -(functional.logsigmoid(s) * y).mean(), column(curve())
    ),
    "a masked model": masked,
    "denoising": denoising,
    "a bidirectional tagger": lambda: case(recurrent_model(True), per_token, (text(), text() % 3)),
    "an encoder and decoder that copy": lambda: copying(True),
    "a sentence autoencoder": sentence_autoencoder,
    "a causal convolution": lambda: forecaster((2, 0)),
    "a convolutional autoencoder": wave_autoencoder,
    "a causal model read at its end": lambda: causal_classifier(-1),
    "Dice and BCE": lambda: segmentation(lambda s, y: dice(s, y) + BCE(s, y)),
    "masks of 255, scaled in the loss": lambda: segmentation(
        lambda s, y: BCE(s, y / 255), mask=lambda y: 255 * y
    ),
    "pixels that are ignored": lambda: segmentation(
        nn.CrossEntropyLoss(ignore_index=255), 3, lambda y: y.index_fill(1, torch.tensor(0), 255)
    ),
    "signs under a hinge": lambda: binary(hinge, -1),
    "signs with tanh": lambda: binary(MSE, -1, nn.Tanh()),
    "several labels": lambda: several_labels(BCE),
    "missing labels as -1": lambda: several_labels(without_missing, missing=True),
    "ranked lists with ties": lambda: case(lambda: mlp(5, 1, nn.Flatten()), pairwise, lists()),
    "ranking within a batch": lambda: case(lambda: mlp(8, 1), within_batch, column(curve())),
    "preferences": preferences,
    "two views": two_views,
    "capped logits": lambda: case(
        lambda: cnn(then(lambda s: 30 * (s / 30).tanh())), CE, table("digits")
    ),
    "softplus on a positive target": lambda: regression(nn.Softplus(), y=torch.abs),
    "counts by hand": lambda: (
        lambda: mlp(8, 1),
        lambda rate, y: (rate.exp() - y * rate).mean(),
        *regression(y=lambda y: (1 + y).exp().round())[2:],
    ),
    "noise in training only": lambda: held_out_as(
        lambda x: x + 0.2 * torch.randn(x.shape, generator=rng()), lambda x: x
    ),
    "a trend in time": trend,
    "channels by permute": lambda: channels_last(lambda x: x.permute(0, 3, 1, 2)),
    "an unused pooler": unused_pooler,
    "one batch size": one_batch_size,
}
