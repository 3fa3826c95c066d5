"""Small networks with one planted mistake each, and unusual ones with none.

The cases are model-written, without sight of the checks. `FAULTS` maps the kind of finding that
should be reported to named cases, and `HEALTHY` holds cases that deserve no finding. Each case
returns `(make_model, loss_fn, train_loader, validation_loader)`. It seeds torch's global generator
to make its data; the weights follow whatever seed is set when `make_model` is called.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

FAULTS: dict[str, dict[str, Callable]] = {}
HEALTHY: dict[str, Callable] = {}

ROWS, TRAIN, BATCH = 1280, 960, 32
VOCAB, LENGTH, WIDTH = 24, 12, 24


def _register(table, build):
    @functools.wraps(build)
    def case():
        torch.manual_seed(sum(build.__name__.encode()))
        return build()

    table[build.__name__] = case
    return case


def fault(kind):
    return functools.partial(_register, FAULTS.setdefault(kind, {}))


def healthy(build):
    return _register(HEALTHY, build)


# Data


def batches(x, y):
    return list(zip(x.split(BATCH), y.split(BATCH), strict=True))


def split(x, y):
    return batches(x[:TRAIN], y[:TRAIN]), batches(x[TRAIN:], y[TRAIN:])


def table(outputs=1, columns=10):
    """Standard normal columns, and noisy linear scores of about unit size."""
    x = torch.randn(ROWS, columns)
    weights = F.normalize(torch.randn(columns, outputs), dim=0)
    return x, x @ weights + 0.15 * torch.randn(ROWS, outputs)


def pictures(classes=4):
    """Noisy 8 by 8 views of one pattern a class, between 0 and 1."""
    y = torch.randint(classes, (ROWS,))
    patterns = torch.randn(classes, 1, 8, 8)
    return (patterns[y] + 1.2 * torch.randn(ROWS, 1, 8, 8)).sigmoid(), y


def blobs():
    """Noisy images of a disc, and the disc's mask."""
    centre = 1 + 5 * torch.rand(2, ROWS, 1, 1, 1)
    grid = torch.arange(8.0)
    mask = ((grid[:, None] - centre[0]) ** 2 + (grid - centre[1]) ** 2 < 5).float()
    return mask + 0.5 * torch.randn_like(mask), mask


def text(length=LENGTH + 1):
    """Walks on a Markov chain. Token 0 is kept free, for padding or masking."""
    moves = (2.5 * torch.randn(VOCAB - 1, VOCAB - 1)).softmax(1)
    tokens = [torch.randint(VOCAB - 1, (ROWS,))]
    for _ in range(length - 1):
        tokens.append(torch.multinomial(moves[tokens[-1]], 1)[:, 0])
    return torch.stack(tokens, 1) + 1


def documents(topics=3):
    y = torch.randint(topics, (ROWS,))
    words = torch.randn(topics, VOCAB - 1).softmax(1)
    return torch.multinomial(words[y], LENGTH, replacement=True) + 1, y


def pad(tokens, shortest=4):
    lengths = torch.randint(shortest, tokens.shape[1] + 1, (len(tokens), 1))
    return tokens * (torch.arange(tokens.shape[1]) < lengths)


def sensors(classes=3):
    """Series of shape (rows, time, channels), whose levels tell the class."""
    y = torch.randint(classes, (ROWS,))
    return 0.6 * torch.randn(classes, 1, 4)[y] + torch.randn(ROWS, 8, 4), y


def ratings():
    users, items = torch.randint(80, (ROWS,)), torch.randint(80, (ROWS,))
    score = torch.randn(80)[users] + torch.randn(80)[items] + 0.2 * torch.randn(ROWS)
    return torch.stack([users, items], 1), score


# Models and losses


class Net(nn.Module):
    """A module made of named parts and a forward function."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def mlp(inputs, outputs, *end):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs), *end)


def cnn(outputs=4):
    return nn.Sequential(
        nn.Conv2d(1, 6, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(96, outputs)
    )


def segmenter(*end):
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 1), *end)


class Transformer(nn.Module):
    """One attention block, with a score for each position and output."""

    def __init__(self, outputs=VOCAB, mask=None, dropout=0.0, follows_mode=True):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH + 1, WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), mlp(WIDTH, outputs)
        self.register_buffer("mask", mask)
        self.dropout, self.follows_mode = dropout, follows_mode

    def forward(self, x):
        h = self.embed(x) + self.place.weight[: x.shape[1]]
        q, k, v = self.qkv(h).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        p = 0.0 if self.follows_mode and not self.training else self.dropout
        seen = F.scaled_dot_product_attention(q, k, v, self.mask, dropout_p=p)
        return self.head(self.norm(h + self.mix(seen.transpose(1, 2).flatten(2))))


def causal(length=LENGTH, diagonal=0):
    return torch.ones(length, length, dtype=torch.bool).tril(diagonal)


def bag(outputs):
    def run(m, x):
        real = (x != 0)[..., None]
        return m.head((m.embed(x) * real).sum(1) / real.sum(1))

    return Net(run, embed=nn.Embedding(VOCAB, 16, padding_idx=0), head=mlp(16, outputs))


def token_loss(out, y):
    return F.cross_entropy(out.flatten(0, 1), y.flatten())


# Faults


@fault("non-finite")
def mean_over_empty_document():
    """Cleaning left a few documents with padding only, so their mean is 0 / 0."""
    x, y = documents()
    x = pad(x)
    x[75::190] = 0
    return lambda: bag(3), F.cross_entropy, *split(x, y)


@fault("non-finite")
def root_of_own_distance():
    """The distance matrix has zeros on its diagonal, where the root's slope is infinite."""

    def loss(z, y):
        distance = (z[:, None] - z[None]).square().sum(2).sqrt()
        same = y[:, None] == y[None]
        return torch.where(same, distance, F.relu(1 - distance)).square().mean()

    return lambda: cnn(8), loss, *split(*pictures())


@fault("no-gradient")
def embeddings_in_plain_dict():
    """The embeddings are in a dict, and not a ModuleDict."""

    def run(m, x):
        return m.head(torch.cat([m.tables["user"](x[:, 0]), m.tables["item"](x[:, 1])], 1))[:, 0]

    def make():
        tables = {name: nn.Embedding(80, 4) for name in ("user", "item")}
        return Net(run, tables=tables, head=mlp(8, 1))

    return make, F.mse_loss, *split(*ratings())


@fault("no-gradient")
def quantiser_without_straight_through():
    """Rounding has zero slope, so the encoder never moves."""

    def run(m, x):
        return m.head(torch.round(16 * m.encoder(x)) / 16)

    return lambda: Net(run, encoder=cnn(12), head=mlp(12, 4)), F.cross_entropy, *split(*pictures())


@fault("probabilities-as-logits")
def averaged_heads_into_cross_entropy():
    """The heads' probabilities are averaged, and no logarithm is taken."""
    x, scores = table(5)

    def run(m, x):
        return torch.stack([head(x).softmax(1) for head in m.heads]).mean(0)

    def make():
        return Net(run, heads=nn.ModuleList(mlp(10, 5) for _ in range(3)))

    return make, F.cross_entropy, *split(x, scores.argmax(1))


@fault("probabilities-as-logits")
def distillation_without_logarithm():
    """kl_div is given the student's softmax, where it expects log_softmax."""
    x, scores = table(5)

    def loss(out, teacher):
        return 4 * F.kl_div((out / 2).softmax(1), teacher, reduction="batchmean")

    return lambda: mlp(10, 5), loss, *split(x, (1.5 * scores).softmax(1))


@fault("broadcast")
def item_bias_keeps_its_axis():
    """A (rows,) dot product plus a (rows, 1) bias is a square matrix."""

    def run(m, x):
        return (m.user(x[:, 0]) * m.item(x[:, 1])).mean(1) + m.bias(x[:, 1])

    def make():
        return Net(
            run, user=nn.Embedding(80, 8), item=nn.Embedding(80, 8), bias=nn.Embedding(80, 1)
        )

    return make, lambda out, y: (out - y).square().mean(), *split(*ratings())


@fault("broadcast")
def quantile_columns_against_column_target():
    """Each (rows,) quantile is taken from a (rows, 1) target."""

    def loss(out, y):
        errors = [(q, y - out[:, i]) for i, q in enumerate((0.1, 0.5, 0.9))]
        return sum(torch.maximum(q * e, (q - 1) * e).mean() for q, e in errors)

    return lambda: mlp(10, 3), loss, *split(*table())


@fault("rows-mix")
def attention_pooling_over_rows():
    """The pooling's softmax still uses axis 0, from time-first code."""

    def run(m, x):
        h = m.encode(x)
        return m.head((m.score(h).softmax(0) * h).sum(1))

    def make():
        return Net(run, encode=mlp(4, 16), score=nn.Linear(16, 1, bias=False), head=mlp(16, 3))

    return make, F.cross_entropy, *split(*sensors())


@fault("rows-mix")
def reshape_in_place_of_transpose():
    """The series is made time-first by reshape, which deals rows into each other."""

    def run(m, x):
        return m.head(m.rnn(x.reshape(x.shape[1], x.shape[0], -1))[0].mean(0))

    def make():
        return Net(run, rnn=nn.GRU(4, 16), head=nn.Linear(16, 3))

    return make, F.cross_entropy, *split(*sensors())


@fault("random-in-eval")
def attention_dropout_always_on():
    """scaled_dot_product_attention drops weights whatever the module's mode."""
    x = text()

    def make():
        return Transformer(mask=causal(), dropout=0.2, follows_mode=False)

    return make, token_loss, *split(x[:, :-1], x[:, 1:])


@fault("random-in-eval")
def random_initial_state():
    """Every pass starts the recurrent network from a fresh random state."""

    def run(m, x):
        return m.head(m.rnn(x, torch.randn(1, len(x), 16))[1][0])

    def make():
        return Net(run, rnn=nn.GRU(4, 16, batch_first=True), head=nn.Linear(16, 3))

    return make, F.cross_entropy, *split(*sensors())


@fault("unscaled")
def one_column_in_raw_currency():
    """Income was appended after the other columns were standardised."""
    x, scores = table(3)
    x[:, -1] = 45_000 * (0.4 * x[:, -1]).exp()
    return lambda: mlp(10, 3), F.binary_cross_entropy_with_logits, *split(x, (scores > 0).float())


@fault("unscaled")
def displacement_in_metres():
    """The target is some tens of micrometres, given in metres."""
    x, y = table(2)
    return lambda: mlp(10, 2), F.l1_loss, *split(x, 3e-5 * y)


@fault("sorted-batches")
def shuffled_only_within_a_buffer():
    """The files are in order of class, and the shuffle buffer is far too short."""
    x, y = pictures(6)
    order = y[:TRAIN].argsort(stable=True)
    order = order[(torch.arange(TRAIN) + 64 * torch.rand(TRAIN)).argsort()]
    return lambda: cnn(6), F.cross_entropy, batches(x[order], y[order]), split(x, y)[1]


@fault("sorted-batches")
def length_buckets_in_order():
    """Texts are sorted by length to save padding, and the target grows with length."""
    x = pad(text(LENGTH), shortest=2)
    lengths = (x != 0).sum(1)
    y = (lengths[:, None] - 7) / 3 + 0.25 * torch.randn(ROWS, 1)
    order = lengths[:TRAIN].argsort(stable=True)

    def make():
        return nn.Sequential(nn.Embedding(VOCAB, 4), nn.Flatten(), mlp(4 * LENGTH, 1))

    return make, F.huber_loss, batches(x[order], y[order]), split(x, y)[1]


@fault("leak")
def split_drawn_twice():
    """The training and held-out parts come from two different random splits."""
    x, y = pictures()
    train, held = torch.randperm(ROWS)[:TRAIN], torch.randperm(ROWS)[TRAIN:]
    return cnn, F.cross_entropy, batches(x[train], y[train]), batches(x[held], y[held])


@fault("leak")
def last_shard_in_both():
    """An inclusive bound puts one shard of 64 texts in both parts."""
    x = text()
    train, held = torch.randperm(TRAIN + 64), TRAIN + torch.randperm(ROWS - TRAIN)
    loaders = [batches(x[rows, :-1], x[rows, 1:]) for rows in (train, held)]
    return lambda: Transformer(mask=causal()), token_loss, *loaders


@fault("cannot-memorise")
def class_token_under_causal_mask():
    """The class token comes first, where a causal mask lets it see only itself."""
    x, y = documents()

    def make():
        return Net(lambda m, x: m.body(x)[:, 0], body=Transformer(3, causal(LENGTH + 1)))

    return make, F.cross_entropy, *split(F.pad(x, (1, 0)), y)


@fault("cannot-memorise")
def layer_norm_over_one_feature():
    """Each reading is normalised alone, so all that is left of it is the norm's bias."""
    x, y = table()

    def run(m, x):
        return m.head(m.lift(m.norm(x[..., None])).flatten(1))

    def make():
        return Net(run, norm=nn.LayerNorm(1), lift=nn.Linear(1, 4), head=mlp(40, 1))

    return make, F.mse_loss, *split(x, y)


@fault("no-signal")
def file_names_sorted_as_text():
    """Images are listed as 0, 1, 10, 100, and their labels as 0, 1, 2, 3."""
    x, y = pictures()
    return cnn, F.cross_entropy, *split(x[sorted(range(ROWS), key=str)], y)


@fault("no-signal")
def labels_numbered_for_each_split():
    """The held-out part numbers its class names anew, in another order."""
    x, y = documents(4)
    y[TRAIN:] = torch.tensor([2, 0, 3, 1])[y[TRAIN:]]
    return lambda: bag(4), F.cross_entropy, *split(x, y)


@fault("target-range")
def void_pixels_left_in_mask():
    """A few unlabelled pixels keep the value 255 in a mask of zeros and ones."""
    x, mask = blobs()
    mask[torch.rand_like(mask) < 0.01] = 255
    return segmenter, nn.BCEWithLogitsLoss(), *split(x, mask)


@fault("target-range")
def uncertain_findings_as_minus_one():
    """Uncertain labels are coded as -1, and are not masked out."""
    x, scores = table(6)
    y = (scores > 0.4).float().masked_fill((scores - 0.4).abs() < 0.12, -1)

    def loss(out, y):
        return F.binary_cross_entropy_with_logits(out, y, reduction="none").sum(1).mean()

    return lambda: mlp(10, 6), loss, *split(x, y)


@fault("sees-target")
def causal_mask_off_by_one():
    """The mask's diagonal is one too high, so each position sees the next token."""
    x = text()
    return lambda: Transformer(mask=causal(diagonal=1)), token_loss, *split(x[:, :-1], x[:, 1:])


@fault("sees-target")
def forecaster_padded_on_both_sides():
    """A next-step forecaster's convolution is centred, where it should be causal."""
    x = torch.randn(ROWS, 2, 17)
    for t in range(1, 17):
        x[..., t] = 0.8 * x[..., t - 1] + 0.6 * x[..., t]

    def make():
        return nn.Sequential(nn.Conv1d(2, 12, 3, padding=1), nn.GELU(), nn.Conv1d(12, 2, 1))

    return make, F.mse_loss, *split(x[..., :-1], x[..., 1:])


@fault("held-out-differs")
def held_out_images_divided_twice():
    """The held-out images were already between 0 and 1 when divided by 255."""
    x, y = pictures()
    x[TRAIN:] /= 255
    return cnn, F.cross_entropy, *split((x - 0.5) / 0.25, y)


@fault("held-out-differs")
def logarithm_on_training_counts_only():
    """Three columns of counts go through log1p in the training part alone."""
    x, y = table()
    x[:, :3] = (2.5 + x[:, :3]).exp().round()
    x[:TRAIN, :3] = x[:TRAIN, :3].log1p()
    return lambda: mlp(10, 1), F.smooth_l1_loss, *split(x, y)


@fault("output-range")
def sigmoid_decoder_for_centred_images():
    """The images are scaled to between -1 and 1, and the decoder ends in a sigmoid."""
    x = 2 * pictures()[0] - 1

    def make():
        return nn.Sequential(cnn(8), mlp(8, 64), nn.Sigmoid(), nn.Unflatten(1, (1, 8, 8)))

    return make, F.mse_loss, *split(x, x.clone())


@fault("output-range")
def block_reused_as_last_layer():
    """The last layer is one more block of convolution, norm and ReLU: no logit is negative."""

    def block(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    return lambda: nn.Sequential(block(1, 4), block(4, 1)), nn.BCEWithLogitsLoss(), *split(*blobs())


# Healthy models


@healthy
def decoder_that_shifts_in_its_loss():
    """The labels equal the inputs, and the loss shifts them."""
    x = text(LENGTH)

    def loss(out, y):
        return token_loss(out[:, :-1], y[:, 1:])

    return lambda: Transformer(mask=causal(), dropout=0.1), loss, *split(x, x.clone())


@healthy
def masked_language_model():
    """As in BERT, a tenth of the chosen tokens are left as they are."""
    x = text(LENGTH)
    chosen = torch.rand(x.shape) < 0.25
    inputs = x.masked_fill(chosen & (torch.rand(x.shape) < 0.9), 0)

    def run(m, x):
        return m.head(m.context(m.embed(x).mT).relu().mT)

    def make():
        context = nn.Conv1d(16, 32, 3, padding=1)
        return Net(run, embed=nn.Embedding(VOCAB, 16), context=context, head=nn.Linear(32, VOCAB))

    return make, token_loss, *split(inputs, x.masked_fill(~chosen, -100))


@healthy
def padded_recurrent_model_with_tied_weights():
    x = pad(text())

    def make():
        embed, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        embed.weight = head.weight
        rnn = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        return Net(
            lambda m, x: m.head(m.rnn(5 * m.embed(x))[0]).mT, embed=embed, rnn=rnn, head=head
        )

    return make, nn.CrossEntropyLoss(ignore_index=0), *split(x[:, :-1], x[:, 1:])


@healthy
def translator_with_teacher_forcing():
    """Each row holds a source and the shifted answer. The source is read in both directions."""
    source = text(8)
    answer = (torch.randperm(VOCAB - 1) + 1)[source - 1]

    def run(m, x):
        memory = m.encoder(m.source(x[:, 0]).mT).mT
        return m.head(torch.cat([memory, m.answer(x[:, 1])], 2))

    def make():
        source, answer = nn.Embedding(VOCAB, 12), nn.Embedding(VOCAB, 12)
        encoder = nn.Conv1d(12, 12, 3, padding=1)
        return Net(run, source=source, answer=answer, encoder=encoder, head=mlp(24, VOCAB))

    inputs = torch.stack([source, F.pad(answer[:, :-1], (1, 0))], 1)
    return make, token_loss, *split(inputs, answer)


@healthy
def residual_denoising_autoencoder():
    clean = blobs()[1]

    def make():
        return Net(lambda m, x: x - m.noise(x), noise=segmenter())

    return make, F.mse_loss, *split(clean + 0.4 * torch.randn_like(clean), clean)


@healthy
def variational_autoencoder():
    """It samples in training only, and returns a tuple."""
    x = pictures()[0].flatten(1).round()

    def run(m, x):
        mean, log_var = m.encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_var / 2).exp() if m.training else mean
        return m.decoder(z), mean, log_var

    def loss(out, y):
        logits, mean, log_var = out
        divergence = (mean.square() + log_var.exp() - 1 - log_var).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, y, reduction="sum") + divergence) / len(
            y
        )

    return lambda: Net(run, encoder=mlp(64, 8), decoder=mlp(4, 64)), loss, *split(x, x.clone())


@healthy
def pairwise_ranking_within_the_batch():
    """The loss compares every row with every other, on purpose."""
    x, y = table()

    def loss(out, y):
        return F.softplus(out.T - out)[y > y.T].mean()

    return lambda: mlp(10, 1), loss, *split(x, (y + 2).round().clamp(0, 4))


@healthy
def retrieval_with_in_batch_negatives():
    """The target is a fixed embedding, and the other rows' targets are the negatives."""
    x, y = table(8)

    def loss(out, y):
        return F.cross_entropy(F.normalize(out) @ y.T / 0.2, torch.arange(len(y)))

    return lambda: mlp(10, 8), loss, *split(x, F.normalize(y))


@healthy
def mixup_with_label_smoothing():
    """Training targets are soft, and held-out targets are one-hot."""
    x, y = pictures()
    y, other, share = F.one_hot(y).float(), torch.randperm(TRAIN), 0.4 * torch.rand(TRAIN, 1) ** 2
    x[:TRAIN], y[:TRAIN] = (
        x[:TRAIN].lerp(x[other], share[..., None, None]),
        y[:TRAIN].lerp(y[other], share),
    )
    return cnn, nn.CrossEntropyLoss(label_smoothing=0.1), *split(x, y)


@healthy
def gaussian_likelihood_below_zero():
    x, y = table()

    def loss(out, y):
        return F.gaussian_nll_loss(out[:, :1], y, F.softplus(out[:, 1:]) + 1e-4)

    return lambda: mlp(10, 2), loss, *split(x, 0.3 * y)


@healthy
def mixture_density_network():
    """Targets broadcast against the components, whose weights come from log_softmax."""
    x, y = table()
    y = y + torch.randint(2, y.shape) - 0.5

    def loss(out, y):
        weight, mean, log_scale = out.chunk(3, 1)
        density = torch.distributions.Normal(mean, log_scale.exp()).log_prob(y)
        return -(weight.log_softmax(1) + density).logsumexp(1).mean()

    return lambda: mlp(10, 9), loss, *split(x, y)


@healthy
def low_rank_adapter_on_frozen_base():
    """One factor starts at zero, so the other has no gradient at the first step."""
    x, scores = table(3)

    def make():
        down, up = nn.Linear(10, 4, bias=False), nn.Linear(4, 3, bias=False)
        nn.init.zeros_(up.weight)
        base = mlp(10, 3).requires_grad_(False)
        return Net(lambda m, x: m.base(x) + 4 * m.up(m.down(x)), base=base, down=down, up=up)

    return make, F.cross_entropy, *split(x, scores.argmax(1))


@healthy
def softplus_rate_for_counts():
    """Many counts are exactly zero, which a Poisson rate need not reach."""
    x, y = table()
    counts = torch.poisson((0.8 * y).exp())
    return lambda: mlp(10, 1, nn.Softplus()), nn.PoissonNLLLoss(log_input=False), *split(x, counts)


@healthy
def multi_label_with_masked_unknowns():
    """Unknown labels are -1, and the loss gives them no weight."""
    x, scores = table(6)
    y = (scores > 0.3).float().masked_fill(torch.rand_like(scores) < 0.25, -1)

    def loss(out, y):
        each = F.binary_cross_entropy_with_logits(out, y, reduction="none")
        return (each * (y >= 0)).sum() / (y >= 0).sum()

    return lambda: mlp(10, 6), loss, *split(x, y)


@healthy
def byte_images_scaled_in_the_model():
    x, y = pictures()

    def make():
        return Net(lambda m, x: m.body(x.float() / 127.5 - 1), body=cnn())

    return make, F.cross_entropy, *split((255 * x).to(torch.uint8), y)


@healthy
def missing_values_imputed_in_the_model():
    x, y = table()
    x[torch.rand_like(x) < 0.1] = torch.nan

    def run(m, x):
        return m.body(torch.cat([x.nan_to_num(), x.isnan().float()], 1))

    return lambda: Net(run, body=mlp(20, 1)), F.huber_loss, *split(x, y)


@healthy
def sigmoid_segmenter_with_dice_loss():
    def loss(p, y):
        dice = (2 * (p * y).sum((1, 2, 3)) + 1) / ((p + y).sum((1, 2, 3)) + 1)
        return 1 - dice.mean() + F.binary_cross_entropy(p, y)

    return lambda: segmenter(nn.Sigmoid()), loss, *split(*blobs())


@healthy
def cosine_classifier_with_soft_capped_logits():
    """The logits pass through tanh, with a cap far above what they need."""

    def run(m, x):
        cosine = F.normalize(m.body(x)) @ F.normalize(m.centres).T
        return 30 * torch.tanh(12 * cosine / 30)

    def make():
        return Net(run, body=cnn(12), centres=nn.Parameter(torch.randn(4, 12)))

    return make, F.cross_entropy, *split(*pictures())


@healthy
def categorical_rows_that_repeat():
    """There are only 60 possible rows, so every held-out row is also a training row."""
    x = torch.stack([torch.randint(n, (ROWS,)) for n in (3, 4, 5)], 1) + torch.tensor([0, 3, 7])
    y = (torch.linspace(-1, 1, 12)[torch.randperm(12)][x].sum(1) + 0.3 * torch.randn(ROWS)).sign()

    def make():
        return nn.Sequential(nn.Embedding(12, 4), nn.Flatten(), mlp(12, 1), nn.Flatten(0))

    return make, F.soft_margin_loss, *split(x, y)


@healthy
def survival_with_cox_likelihood():
    """Targets are days and an event flag. The days only say who was still at risk."""
    x, risk = table()
    days = 300 * torch.empty(ROWS).exponential_() * (-1.5 * risk[:, 0]).exp()
    y = torch.stack([days.clamp(max=900), (days < 900).float()], 1)

    def loss(out, y):
        order = y[:, 0].argsort(descending=True)
        score, event = out[order, 0], y[order, 1]
        return ((score.logcumsumexp(0) - score) * event).sum() / event.sum().clamp(min=1)

    return lambda: mlp(10, 1), loss, *split(x, y)
