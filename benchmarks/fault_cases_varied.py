"""Planted faults and healthy models of varied designs. Each gives the arguments of `check`."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CE, MSE = F.cross_entropy, F.mse_loss


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def table(name, scale=True):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = torch.randperm(len(x), generator=rng())
    x, y = torch.tensor(x, dtype=torch.float32)[order], torch.tensor(y)[order]
    if scale:
        x = x / 16 if name == "digits" else (x - x.mean(0)) / x.std(0)
    return x, y


def curve(n=640):
    x = torch.randn(n, 8, generator=rng())
    return x, 0.7 * x[:, 0] + torch.sin(x[:, 1]) + 0.1 * torch.randn(n, generator=rng(1))


def series(n=640):
    x = torch.randn(n, 8, 3, generator=rng())
    return x, (x[:, -3:, 0].sum(1) > 0).long()


def tokens(n=640):
    y = torch.randint(2, (n,), generator=rng(1))
    x = torch.randint(1, 14, (n, 8), generator=rng()) + 6 * y[:, None]
    length = torch.randint(4, 9, (n, 1), generator=rng(2))
    return x * (torch.arange(8) < length), y


def loader(x, y, shuffle=False, keyed=False):
    rows = (
        [{"x": a, "labels": b} for a, b in zip(x, y, strict=True)] if keyed else TensorDataset(x, y)
    )
    return DataLoader(rows, batch_size=32, shuffle=shuffle)


def split(x, y, keyed=False):
    n = len(x) * 3 // 4
    return loader(x[:n], y[:n], True, keyed), loader(x[n:], y[n:], False, keyed)


def mlp(d, k, *tail):
    return nn.Sequential(nn.Linear(d, 32), nn.ReLU(), nn.Linear(32, k), *tail)


def cnn(*tail):
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 6, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(216, 10),
        *tail,
    )


def encoder(batch_first=True):
    return nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=batch_first)


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class OwnLoss(nn.Module):
    def __init__(self, body, loss):
        super().__init__()
        self.body, self.loss = body, loss

    def forward(self, x, labels):
        logits = self.body(x)
        return SimpleNamespace(loss=self.loss(logits, labels), logits=logits)


def case(make, loss, data):
    return make, loss, *split(*data)


def own(make, loss, data):
    return lambda: OwnLoss(make(), loss), None, *split(*data, keyed=True)


def text(run, batch_first=True):
    return lambda: Net(run, e=nn.Embedding(20, 16), t=encoder(batch_first), o=nn.Linear(16, 2))


def column(data):
    return data[0], data[1].float()[:, None]


def missing_values():
    x, y = table("breast_cancer")
    x[::97, 4] = float("nan")
    return case(lambda: mlp(30, 2), CE, (x, y))


def sqrt_after_relu():
    def run(m, x):
        h = m.a(x)
        return m.b(torch.sqrt(h * (h > 0)))

    return case(lambda: Net(run, a=nn.Linear(64, 32), b=nn.Linear(32, 10)), CE, table("digits"))


def empty_sequence_mean():
    x, y = tokens()
    x[::25] = 0

    def run(m, x):
        keep = (x != 0)[..., None]
        return m.o((m.t(m.e(x)) * keep).sum(1) / keep.sum(1))

    return own(text(run), CE, (x, y))


def detached_state():
    def run(m, x):
        return m.o(m.r(x)[1][-1].detach())

    return case(
        lambda: Net(run, r=nn.GRU(3, 16, batch_first=True), o=nn.Linear(16, 2)), CE, series()
    )


def result_not_assigned():
    def run(m, x):
        h = m.e(x)
        m.t(h)
        return m.o(h.mean(1))

    return own(text(run), CE, tokens())


def hard_gate():
    def run(m, x):
        return m.a(x) * (m.gate(x) > 0).float()

    return case(lambda: Net(run, a=mlp(8, 1), gate=nn.Linear(8, 1)), MSE, column(curve()))


def sigmoid_twice():
    loss = F.binary_cross_entropy_with_logits
    return own(lambda: mlp(30, 1, nn.Sigmoid()), loss, column(table("breast_cancer")))


def softmax_into_focal():
    def focal(out, y):
        log_p = out.log_softmax(-1).gather(1, y[:, None])
        return (-((1 - log_p.exp()) ** 2) * log_p).mean()

    return case(lambda: mlp(64, 10, nn.Softmax(-1)), focal, table("digits"))


def weights_column():
    def loss(out, y):
        return (F.softplus(out) - out * y).mean()

    x, y = table("breast_cancer")
    return case(lambda: mlp(30, 1), loss, (x, y.float()))


def transformer_not_batch_first():
    return case(text(lambda m, x: m.o(m.t(m.e(x)).mean(1)), False), CE, tokens())


def lstm(batch_first=True, at=-1):
    return lambda: Net(
        lambda m, x: m.o(m.r(x)[0][:, at]),
        r=nn.LSTM(3, 16, batch_first=batch_first),
        o=nn.Linear(16, 2),
    )


def pooling_over_batch():
    def run(m, x):
        h = m.e(x)
        return m.o((h * m.s(h).softmax(0)).sum(1))

    return own(
        lambda: Net(run, e=nn.Embedding(20, 16), s=nn.Linear(16, 1), o=nn.Linear(16, 2)),
        CE,
        tokens(),
    )


def functional_dropout():
    def run(m, x):
        return m.b(F.dropout(m.a(x).relu(), 0.2))

    return case(lambda: Net(run, a=nn.Linear(64, 32), b=nn.Linear(32, 10)), CE, table("digits"))


def attention_dropout():
    def run(m, x):
        h = m.e(x)
        return m.o((h + F.scaled_dot_product_attention(m.q(h), h, h, dropout_p=0.1)).mean(1))

    return own(
        lambda: Net(run, e=nn.Embedding(20, 16), q=nn.Linear(16, 16), o=nn.Linear(16, 2)),
        CE,
        tokens(),
    )


def random_initial_state():
    def run(m, x):
        return m.o(m.r(x, torch.randn(1, len(x), 16))[1][-1])

    return case(
        lambda: Net(run, r=nn.GRU(3, 16, batch_first=True), o=nn.Linear(16, 2)), CE, series()
    )


def raw_pixels():
    x, y = table("digits")
    return case(cnn, CE, (x * 255, y))


def prices():
    x, y = column(curve())
    return case(lambda: mlp(8, 1), F.l1_loss, (x, 250_000 + 60_000 * y))


def year_column():
    x, y = column(curve())
    x[:, 7] = (2010 + 4 * x[:, 7]).round()
    return own(lambda: mlp(8, 1), MSE, (x, y))


def in_order(make, loss, x, y):
    n = len(x) * 3 // 4
    order = y[:n].flatten().argsort()
    return make, loss, loader(x[order], y[order]), loader(x[n:], y[n:])


def oversampled_before_split():
    x, y = table("breast_cancer")
    x, y = torch.cat([x, x[y == 0]]), torch.cat([y, y[y == 0]])
    order = torch.randperm(len(x), generator=rng(3))
    return case(lambda: mlp(30, 2), CE, (x[order], y[order]))


def trained_on_everything():
    x, y = tokens()
    make = text(lambda m, x: m.o(m.t(m.e(x)).mean(1)))
    held = loader(x[-128:], y[-128:], keyed=True)
    return lambda: OwnLoss(make(), CE), None, loader(x, y, True, True), held


def zero_initialised():
    def make():
        model = mlp(64, 10)
        for p in model.parameters():
            nn.init.zeros_(p)
        return model

    return case(make, CE, table("digits"))


def relu_on_signed_target():
    x, y = column(curve())
    return case(lambda: mlp(8, 1, nn.ReLU()), MSE, (x, y - 1))


def labels_shuffled_apart():
    x, y = table("digits")
    return case(cnn, CE, (x, y[torch.randperm(len(y), generator=rng(5))]))


def labels_off_by_one_row():
    x, y = column(curve())
    return own(lambda: mlp(8, 1), MSE, (x[1:], y[:-1]))


def label_maps_differ():
    x, y = table("digits")
    held = loader(x[1400:], (y[1400:] + 3) % 10)
    return lambda: mlp(64, 10), CE, loader(x[:1400], y[:1400], True), held


FAULTS = {
    "non-finite": {
        "missing_values": missing_values,
        "sqrt_after_relu": sqrt_after_relu,
        "empty_sequence_mean": empty_sequence_mean,
    },
    "no-gradient": {
        "detached_state": detached_state,
        "result_not_assigned": result_not_assigned,
        "hard_gate": hard_gate,
    },
    "probabilities-as-logits": {
        "cnn_softmax": lambda: case(lambda: cnn(nn.Softmax(1)), CE, table("digits")),
        "sigmoid_twice": sigmoid_twice,
        "softmax_into_focal": softmax_into_focal,
        "scores_into_nll": lambda: case(cnn, F.nll_loss, table("digits")),
    },
    "broadcast": {
        "column_against_vector": lambda: case(lambda: mlp(8, 1), MSE, curve()),
        "inside_own_loss": lambda: own(
            lambda: mlp(8, 1), lambda o, y: (o.squeeze(-1) - y).abs().mean(), column(curve())
        ),
        "hand_written_logistic": weights_column,
    },
    "rows-mix": {
        "transformer_not_batch_first": transformer_not_batch_first,
        "lstm_not_batch_first": lambda: case(lstm(False), CE, series()),
        "pooling_over_batch": pooling_over_batch,
    },
    "random-in-eval": {
        "functional_dropout": functional_dropout,
        "attention_dropout": attention_dropout,
        "random_initial_state": random_initial_state,
    },
    "unscaled": {
        "raw_wine": lambda: case(lambda: mlp(13, 3), CE, table("wine", scale=False)),
        "raw_pixels": raw_pixels,
        "prices": prices,
        "year_column": year_column,
    },
    "sorted-batches": {
        "by_class": lambda: in_order(cnn, CE, *table("digits")),
        "by_target": lambda: in_order(lambda: mlp(8, 1), MSE, *column(curve())),
    },
    "leak": {
        "oversampled_before_split": oversampled_before_split,
        "trained_on_everything": trained_on_everything,
    },
    "output-range": {"relu_on_signed_target": relu_on_signed_target},
    "cannot-memorise": {
        "zero_initialised": zero_initialised,
        "layer_norm_on_one_output": lambda: case(
            lambda: mlp(8, 1, nn.LayerNorm(1)), MSE, column(curve())
        ),
    },
    "no-signal": {
        "labels_shuffled_apart": labels_shuffled_apart,
        "labels_off_by_one_row": labels_off_by_one_row,
        "label_maps_differ": label_maps_differ,
        "first_step_read": lambda: case(lstm(at=0), CE, series()),
    },
}


def unused_head():
    return case(
        lambda: Net(lambda m, x: m.a(x), a=mlp(64, 10), spare=nn.Linear(64, 3)),
        CE,
        table("digits"),
    )


def low_rank_adapter():
    def make():
        up = nn.Linear(8, 32, bias=False)
        nn.init.zeros_(up.weight)
        return Net(
            lambda m, x: m.o((m.base(x) + m.up(m.down(x))).relu()),
            up=up,
            o=nn.Linear(32, 10),
            base=nn.Linear(64, 32).requires_grad_(False),
            down=nn.Linear(64, 8, bias=False),
        )

    return case(make, CE, table("digits"))


def scales_inside():
    x, y = table("wine", scale=False)
    mean, std = x.mean(0), x.std(0)
    return case(lambda: Net(lambda m, x: m.a((x - mean) / std), a=mlp(13, 3)), CE, (x, y))


def gaussian_likelihood():
    def loss(out, y):
        return F.gaussian_nll_loss(out[:, 0], y, F.softplus(out[:, 1]) + 1e-3)

    return case(lambda: mlp(8, 2), loss, curve())


def in_batch_contrastive():
    def loss(out, y):
        return CE(F.normalize(out) @ F.normalize(y).T / 0.1, torch.arange(len(y)))

    x, _ = curve()
    return case(lambda: mlp(8, 6), loss, (x, x @ torch.randn(8, 6, generator=rng(4))))


def few_distinct_rows():
    x = torch.randint(4, (640, 2), generator=rng())
    y = (torch.rand(640, generator=rng(1)) < 0.1 + 0.8 * (x.sum(1) > 3)).long()
    return case(lambda: nn.Sequential(nn.Embedding(4, 4), nn.Flatten(), mlp(8, 2)), CE, (x, y))


def counts():
    x, y = curve()
    return case(
        lambda: mlp(8, 1, nn.Flatten(0)),
        nn.PoissonNLLLoss(),
        (x, torch.poisson((1 + y).exp(), generator=rng(2))),
    )


def causal_tied_language_model():
    x = (torch.randint(20, (640, 1), generator=rng()) + torch.arange(9)) % 20
    noise = torch.rand(x.shape, generator=rng(1)) < 0.3
    x = torch.where(noise, torch.randint(20, x.shape, generator=rng(2)), x)
    mask = nn.Transformer.generate_square_subsequent_mask(9)

    def make():
        return Net(
            lambda m, x: m.t(m.e(x), mask) @ m.e.weight.T / 4, e=nn.Embedding(20, 16), t=encoder()
        )

    return own(make, lambda o, y: CE(o[:, :-1].transpose(1, 2), y[:, 1:]), (x, x))


def variational_autoencoder():
    def run(m, x):
        mean, log_var = m.a(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_var / 2).exp() if m.training else mean
        return m.b(z), (mean**2 + log_var.exp() - log_var - 1).mean()

    x, _ = table("digits")
    return case(
        lambda: Net(run, a=mlp(64, 16), b=mlp(8, 64, nn.Sigmoid())),
        lambda out, y: F.binary_cross_entropy(out[0], y) + 0.01 * out[1],
        (x, x),
    )


def rare_class():
    x, y = curve(1280)
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(10.0))
    return case(lambda: mlp(8, 1), loss, column((x, y > 1.7)))


def weak_signal():
    x, y = table("diabetes")
    return case(lambda: nn.Linear(10, 1), MSE, column((x, (y - y.mean()) / y.std())))


def quantiles():
    q = torch.tensor([0.1, 0.5, 0.9])

    def loss(out, y):
        return torch.maximum(q * (y - out), (q - 1) * (y - out)).mean()

    return case(lambda: mlp(8, 3), loss, column(curve()))


HEALTHY = {
    "unused_head": unused_head,
    "low_rank_adapter": low_rank_adapter,
    "scales_inside": scales_inside,
    "gaussian_likelihood": gaussian_likelihood,
    "in_batch_contrastive": in_batch_contrastive,
    "few_distinct_rows": few_distinct_rows,
    "counts": counts,
    "causal_tied_language_model": causal_tied_language_model,
    "variational_autoencoder": variational_autoencoder,
    "rare_class": rare_class,
    "linear_on_weak_signal": weak_signal,
    "quantiles": quantiles,
    "log_softmax_into_cross_entropy": lambda: case(
        lambda: cnn(nn.LogSoftmax(1)), CE, table("digits")
    ),
    "softmax_then_log": lambda: case(
        lambda: mlp(64, 10, nn.Softmax(1)),
        lambda p, y: F.nll_loss((p + 1e-8).log(), y),
        table("digits"),
    ),
    "batch_norm_and_dropout": lambda: case(
        lambda: nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Dropout(), mlp(32, 10)),
        CE,
        table("digits"),
    ),
    "time_major_lstm": lambda: case(
        lambda: Net(
            lambda m, x: m.o(m.r(x.transpose(0, 1))[0][-1]), r=nn.LSTM(3, 16), o=nn.Linear(16, 2)
        ),
        CE,
        series(),
    ),
}
