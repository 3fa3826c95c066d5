"""Networks with a planted fault, and healthy ones. Each gives the arguments of `check`."""

from functools import cache, partial
from types import SimpleNamespace

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, StackDataset, TensorDataset

CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()


def random(seed=0):
    return torch.Generator().manual_seed(seed)


def shuffled(*columns, seed=0):
    order = torch.randperm(len(columns[0]), generator=random(seed))
    return [column[order] for column in columns]


@cache
def digits():
    x, y = load_digits(return_X_y=True)
    return shuffled(torch.tensor(x / 16).float(), torch.tensor(y))


@cache
def diabetes():
    x, y = (torch.tensor(each).float() for each in load_diabetes(return_X_y=True))
    return shuffled(*((each - each.mean(0)) / each.std(0) for each in (x, y)))


@cache
def sentences():
    """The class is the most common of the tokens' remainders."""
    tokens = torch.randint(1, 30, (1500, 12), generator=random())
    return tokens, functional.one_hot(tokens % 3).sum(1).argmax(1)


def loaders(x, y, shuffle=True, names=None):
    cut = len(x) * 3 // 4
    parts = [(x[:cut], y[:cut]), (x[cut:], y[cut:])]
    sets = [
        StackDataset(**dict(zip(names, p, strict=True))) if names else TensorDataset(*p)
        for p in parts
    ]
    return DataLoader(sets[0], 32, shuffle=shuffle), DataLoader(sets[1], 64)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(middle=None, end=None, inputs=64, outputs=10):
    layers = [nn.Linear(inputs, 48), nn.ReLU(), middle, nn.Linear(48, outputs), end]
    return nn.Sequential(*(as_layer(one) for one in layers if one is not None))


def cnn(middle=None, end=None):
    first = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1), middle, nn.ReLU()]
    layers = [*first, nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10), end]
    return nn.Sequential(*(as_layer(one) for one in layers if one is not None))


def transformer(middle=None, end=None, outputs=3, batch_first=True):
    block = nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=batch_first)
    layers = [nn.Embedding(30, 32), middle, block, lambda h: h.mean(1), nn.Linear(32, outputs), end]
    return nn.Sequential(*(as_layer(one) for one in layers if one is not None))


def as_layer(given):
    return given if isinstance(given, nn.Module) else Apply(given)


class OwnLoss(nn.Module):
    """In the manner of a Hugging Face model."""

    def __init__(self, body, loss):
        super().__init__()
        self.body, self.loss = body, loss

    def forward(self, input_ids, labels):
        logits = self.body(input_ids)
        return SimpleNamespace(logits=logits, loss=self.loss(logits, labels))


def own(make, loss, x, y):
    return lambda: OwnLoss(make(), loss), None, *loaders(x, y, names=("input_ids", "labels"))


def on_digits(make, loss=CE, x=lambda x: x, y=lambda y: y):
    return make, loss, *loaders(x(digits()[0]), y(digits()[1]))


def on_diabetes(loss=MSE, x=lambda x: x, y=lambda y: y[:, None], **layers):
    make = partial(mlp, inputs=10, outputs=1, **layers)
    return make, loss, *loaders(x(diabetes()[0]), y(diabetes()[1]))


def on_sentences(make, loss=CE, y=lambda y: y):
    return make, loss, *loaders(sentences()[0], y(sentences()[1]))


def in_order(make, x, y):
    cut = len(x) * 3 // 4
    order = torch.cat([y[:cut].argsort(stable=True), torch.arange(cut, len(x))])
    return make, CE, *loaders(x[order], y[order], shuffle=False)


def leaking(make, x, y, share):
    rows, count = torch.arange(len(x)), int(share * len(x) / 4)
    rows[-count:] = torch.arange(count)
    return make, CE, *loaders(x[rows], y[rows])


def with_nan(x):
    return x.index_put((torch.tensor(200), torch.tensor(3)), torch.tensor(torch.nan))


def mixed(y):
    return shuffled(y, seed=1)[0]


def is_odd(y):
    return (y % 2).float()[:, None]


def dead():
    model = mlp()
    nn.init.constant_(model[0].bias, -20)
    return model


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = [nn.Linear(64, 32)], nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.layers[0](x).relu())


def softmax(x):
    return x.softmax(-1)


def by_hand_softmax(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


def by_hand_cross_entropy(scores, y):
    return (scores.logsumexp(1) - scores.gather(1, y[:, None])[:, 0]).mean()


def squared(output, y):
    return ((output - y) ** 2).mean()


FAULTS = {
    "non-finite": {
        "NaN in one row": lambda: on_diabetes(x=with_nan),
        "log of a ReLU": lambda: on_digits(lambda: mlp(torch.log)),
        "root of 0, backward": lambda: on_digits(lambda: cnn(lambda h: (h * (h > 0)).sqrt())),
        "overflow": lambda: on_sentences(lambda: transformer(lambda h: (100 * h).exp())),
    },
    "no-gradient": {
        "detached layer": lambda: on_digits(lambda: mlp(torch.Tensor.detach)),
        "rounded features": lambda: on_digits(lambda: cnn(lambda h: (4 * h).round())),
        "embedding by .data": lambda: on_sentences(lambda: transformer(lambda h: h.data)),
        "detached loss": lambda: on_digits(mlp, lambda out, y: CE(out.detach(), y)),
        "layers in a list": lambda: on_digits(Listed),
        "own loss, detached": lambda: own(
            lambda: transformer(torch.Tensor.detach), CE, *sentences()
        ),
    },
    "probabilities-as-logits": {
        "Softmax layer": lambda: on_digits(lambda: mlp(end=nn.Softmax(1))),
        "both by hand": lambda: on_digits(lambda: cnn(end=by_hand_softmax), by_hand_cross_entropy),
        "softmax in the loss": lambda: on_sentences(transformer, lambda o, y: CE(softmax(o), y)),
        "own loss, softmax": lambda: own(lambda: transformer(end=softmax), CE, *sentences()),
        "two sigmoids": lambda: on_digits(
            lambda: mlp(end=torch.sigmoid, outputs=1), nn.BCEWithLogitsLoss(), y=is_odd
        ),
        "raw scores to NLLLoss": lambda: on_digits(cnn, nn.NLLLoss()),
        "softmax to NLLLoss": lambda: on_digits(lambda: mlp(end=softmax), functional.nll_loss),
    },
    "broadcast": {
        "(N, 1) and (N,)": lambda: on_diabetes(y=lambda y: y),
        "by hand": lambda: on_diabetes(squared, end=lambda out: out[:, 0]),
        "own loss, broadcast": lambda: own(
            partial(transformer, outputs=1), squared, sentences()[0], sentences()[1].float()
        ),
    },
    "rows-mix": {
        "not batch first": lambda: on_sentences(partial(transformer, batch_first=False)),
        "softmax over rows": lambda: on_digits(lambda: mlp(lambda h: h * h.softmax(0))),
        "BatchNorm without statistics": lambda: on_digits(
            lambda: cnn(nn.BatchNorm2d(8, track_running_stats=False))
        ),
        "view for transpose": lambda: on_digits(lambda: mlp(lambda h: h.T.reshape(h.shape))),
    },
    "random-in-eval": {
        "functional dropout": lambda: on_digits(lambda: mlp(functional.dropout)),
        "noise": lambda: on_sentences(lambda: transformer(lambda h: h + torch.randn_like(h) / 9)),
    },
    "unscaled": {
        "pixels to 255": lambda: on_digits(mlp, x=lambda x: 255 * x),
        "pixels to 4,095": lambda: on_digits(cnn, x=lambda x: 4095 * x),
        "one huge column": lambda: on_diabetes(x=lambda x: x + 5000 * x * (torch.arange(10) == 4)),
        "tiny inputs": lambda: on_digits(mlp, x=lambda x: x / 1e4),
        "prices": lambda: on_diabetes(y=lambda y: 2e5 + 1e5 * y[:, None]),
    },
    "sorted-batches": {
        "sorted digits": lambda: in_order(mlp, *digits()),
        "sorted sentences": lambda: in_order(transformer, *sentences()),
    },
    "leak": {
        "all held-out rows": lambda: leaking(cnn, *digits(), 1),
        "a tenth of them": lambda: leaking(transformer, *sentences(), 0.1),
    },
    "output-range": {
        "ReLU on a signed target": lambda: on_diabetes(end=nn.ReLU()),
        "sigmoid on a wide target": lambda: on_diabetes(end=nn.Sigmoid()),
    },
    "cannot-memorise": {
        "dead units": lambda: on_digits(dead),
        "LayerNorm over one unit": lambda: on_digits(
            lambda: nn.Sequential(cnn(), nn.Linear(10, 1), nn.LayerNorm(1), nn.Linear(1, 10))
        ),
    },
    "no-signal": {
        "shuffled labels": lambda: on_digits(mlp, y=mixed),
        "shuffled labels, CNN": lambda: on_digits(cnn, y=mixed),
        "shuffled labels, transformer": lambda: on_sentences(transformer, y=mixed),
        "shuffled targets": lambda: on_diabetes(y=lambda y: mixed(y)[:, None]),
    },
}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.spare = mlp(outputs=16), nn.Linear(16, 10), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.body(x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gru = nn.Embedding(30, 24), nn.GRU(24, 24, batch_first=True)
        self.head = nn.Linear(24, 30)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.gru(self.table(tokens))[0]).mT


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down = mlp().requires_grad_(False), nn.Linear(64, 4, bias=False)
        self.up = nn.Parameter(torch.zeros(4, 10))

    def forward(self, x):
        return self.base(x) + self.down(x) @ self.up


def frozen():
    model = cnn()
    model[1].requires_grad_(False)
    return model


def counting():
    starts, strides = (torch.randint(1, n, (900, 1), generator=random(n)) for n in (30, 4))
    text = (starts + strides * torch.arange(11)) % 30
    return Tied, CE, *loaders(text[:, :-1], text[:, 1:])


def parity():
    x = torch.randn(3000, 12, generator=random())
    return partial(mlp, inputs=12, outputs=2), CE, *loaders(x, (x[:, :3].prod(1) > 0).long())


def spirals():
    turns, y = 14 * torch.rand(1200, generator=random()), torch.arange(1200) % 2
    x = torch.stack([(turns + torch.pi * y).cos(), (turns + torch.pi * y).sin()], 1)
    return partial(mlp, inputs=2, outputs=2), CE, *loaders(x * turns[:, None] / 7, y)


def few_categories():
    x = torch.randint(3, (1000, 4), generator=random()).float()
    return partial(mlp, inputs=4, outputs=2), CE, *loaders(x, (x.sum(1) > 4).long())


def deep_sigmoids():
    layers = [one for _ in range(5) for one in (nn.Linear(64, 64), nn.Sigmoid())]
    return nn.Sequential(*layers, nn.Linear(64, 10))


HEALTHY = {
    "plain": lambda: on_digits(mlp),
    "BatchNorm": lambda: on_digits(lambda: cnn(nn.BatchNorm2d(8))),
    "dropout": lambda: on_digits(lambda: mlp(nn.Dropout(0.5))),
    "frozen layers": lambda: on_digits(frozen),
    "an adapter that starts at 0": lambda: on_digits(Adapter),
    "tied weights": counting,
    "an unused head": lambda: on_digits(TwoHeads),
    "log-softmax with NLLLoss": lambda: on_digits(lambda: mlp(end=nn.LogSoftmax(1)), nn.NLLLoss()),
    "log-softmax twice": lambda: on_digits(lambda: mlp(end=nn.LogSoftmax(1))),
    "sigmoid with BCELoss": lambda: on_digits(
        lambda: mlp(end=nn.Sigmoid(), outputs=1), nn.BCELoss(), y=is_odd
    ),
    "softmax with its logarithm": lambda: on_digits(
        lambda: mlp(end=softmax), lambda p, y: functional.nll_loss(p.log(), y)
    ),
    "label smoothing": lambda: on_digits(cnn, nn.CrossEntropyLoss(label_smoothing=0.2)),
    "an autoencoder": lambda: on_digits(
        lambda: mlp(end=nn.Sigmoid(), outputs=64), nn.BCELoss(), y=lambda _: digits()[0]
    ),
    "a regression": on_diabetes,
    "a straight line": lambda: (lambda: nn.Linear(10, 1), *on_diabetes(nn.L1Loss())[1:]),
    "a transformer": lambda: on_sentences(transformer),
    "its own loss": lambda: own(transformer, CE, *sentences()),
    "raw pixels, scaled inside": lambda: on_digits(
        lambda: nn.Sequential(Apply(lambda x: x / 255), mlp()), x=lambda x: 255 * x
    ),
    "raw pixels into BatchNorm": lambda: on_digits(
        lambda: nn.Sequential(nn.BatchNorm1d(64), mlp()), x=lambda x: 255 * x
    ),
    "rows that coincide": few_categories,
    "hard: parity": parity,
    "hard: spirals": spirals,
    "hard: deep sigmoids": lambda: on_digits(deep_sigmoids),
}
