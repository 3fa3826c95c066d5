"""A `LightningModule` is raced as it trains, with Lightning's own trainer as the reference."""

import itertools
import pickle
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

import gradrace.torch  # noqa: E402
from gradrace import InputError  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

X = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()
TRAIN = DataLoader(TensorDataset(X[:80], Y[:80]), 16)
HELD = DataLoader(TensorDataset(X[80:], Y[80:]), 20)
# With these, a race trains the baseline and one other run, and keeps their last models.
FEW_RUNS = {"optimizer": "sgd", "lr": 1e-3, "halving": False, "budget": 3, "epochs": 4}


class Steps:
    """Has no `forward`, and a loss that depends on the epoch, the step and the batch's index."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 16), nn.Linear(16, 2)

    def scores(self, x):
        return self.head(self.body(x).tanh())

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.scores(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        strength = 1e-3 * (self.current_epoch + batch_idx + self.global_step / 4)
        return {"loss": loss + strength * self.body.weight.square().sum()}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class Module(Steps, lightning.LightningModule):
    pass


def variant(**methods):
    return type("Variant", (Module,), methods)


def fitted(make_module, package=lightning, **keywords):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    torch.manual_seed(0)
    module = make_module()
    keywords = {"max_epochs": 4, "accelerator": "cpu", "enable_model_summary": False} | keywords
    package.Trainer(**quiet, **keywords).fit(module, TRAIN)
    return module


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


def two_lists(self):
    groups = [{"params": self.body.parameters(), "lr": 0.03}, {"params": self.head.parameters()}]
    optimizer = torch.optim.SGD(groups, 0.3, momentum=0.5)
    return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


def one_cycle(self):
    optimizer = torch.optim.AdamW(self.parameters())
    steps = self.trainer.estimated_stepping_batches
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def head_every_other_epoch(self):
    optimizer = torch.optim.RMSprop(self.head.parameters(), 0.01)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
    return [{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "frequency": 2}}]


def make_layers(self, stage):
    self.head = nn.Sequential(nn.Dropout(0.5).eval(), self.head)


def doubled(self, batch, dataloader_idx):
    return 2 * batch[0], batch[1]


@pytest.mark.parametrize(
    ("methods", "accumulate"),
    [
        ({}, 1),
        ({"configure_optimizers": two_lists}, 1),
        ({"configure_optimizers": one_cycle}, 2),
        ({"configure_optimizers": head_every_other_epoch}, 1),
        ({"setup": make_layers, "on_after_batch_transfer": doubled}, 1),
    ],
)
def test_the_baseline_is_the_modules_own_training(methods, accumulate):
    kind = variant(**methods)
    # Lightning gives an epoch's last step less weight if it has fewer batches, so here it has not.
    train = list(TRAIN)[:4]
    race = gradrace.torch.race(kind, None, train, HELD, **FEW_RUNS, accumulate=accumulate)
    expected = fitted(kind, accumulate_grad_batches=accumulate, limit_train_batches=4)
    assert not race.failed and {one.kind for one in race.findings} <= {"no-signal"}
    assert_same_weights(race.baseline.model, expected)


def test_the_other_package_counts_and_a_checkpoint_keeps_the_schedule(tmp_path):
    package = pytest.importorskip("pytorch_lightning")
    kind = type("Old", (Steps, package.LightningModule), {"configure_optimizers": one_cycle})
    calls = itertools.count(1)

    def score(model):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return 0.0

    keywords = FEW_RUNS | {"checkpoint": tmp_path / "saved", "rank_by": score}
    assert gradrace.torch.race(kind, None, TRAIN, HELD, **keywords).baseline.steps < 20
    race = gradrace.torch.race(kind, None, TRAIN, HELD, **keywords)
    assert_same_weights(race.baseline.model, fitted(kind, package))


def squared_error(self, batch):
    return (self.scores(batch[0])[:, 0] - batch[1]).square().mean()


def accuracy(self, batch):
    return (self.scores(batch[0]).argmax(1) == batch[1]).float().mean()


def logs_its_loss(self, batch, batch_idx):
    self.log_dict({"val_acc": accuracy(self, batch), "val/loss": squared_error(self, batch)})


@pytest.mark.parametrize(
    ("step", "is_loss"),
    [
        (squared_error, True),
        (lambda self, batch, index: {"val_loss": squared_error(self, batch)}, True),
        (logs_its_loss, True),
        (accuracy, False),
    ],
)
def test_validation_step_scores_the_held_out_rows_if_it_gives_a_loss(step, is_loss):
    def plain(self, batch):
        return functional.cross_entropy(self.scores(batch[0]), batch[1])

    kind = variant(validation_step=step, training_step=plain)
    race = gradrace.torch.race(kind, None, TRAIN, HELD, **FEW_RUNS)
    run, held = race.baseline, (X[80:], Y[80:])
    with torch.no_grad():
        expected = (squared_error if is_loss else plain)(run.model, held)
        assert run.validation_loss == pytest.approx(float(expected), rel=1e-5)
        assert run.loss == pytest.approx(float(plain(run.model, (X[:80], Y[:80]))), rel=1e-5)
        assert run.accuracy == pytest.approx(float(accuracy(run.model, held)))
    assert ("validation_step neither" in " ".join(race.notes)) != is_loss


def test_the_recipe_repeats_the_winner_in_lightning_and_the_module_is_untouched():
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return TRAIN

        def val_dataloader(self):
            return [HELD]

    torch.manual_seed(0)
    module = Module()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    race = gradrace.torch.race(module, None, Data(), epochs=4, optimizer="muon", baseline="none")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    winner = pickle.loads(pickle.dumps(race)).winner
    assert winner.model._trainer is None and "log" not in vars(winner.model)
    namespace = {}
    exec(winner.recipe, namespace)
    again = fitted(variant(configure_optimizers=namespace["configure_optimizers"]))
    assert_same_weights(winner.model, again)


def test_a_loss_function_replaces_the_steps_and_the_race_says_so():
    def on_plateau(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "train_loss"}

    kind = variant(forward=Steps.scores, configure_optimizers=on_plateau)
    race = gradrace.torch.race(kind, functional.cross_entropy, TRAIN, HELD, **FEW_RUNS)
    notes = " ".join(race.notes)
    assert race.baseline.lr == 0.02
    assert "not through its training_step" in notes and "ReduceLROnPlateau" in notes


def test_a_compiled_module_trains_through_its_own_step():
    race = gradrace.torch.race(lambda: torch.compile(Module()), None, TRAIN, HELD, **FEW_RUNS)
    assert_same_weights(race.baseline.model._orig_mod, fitted(Module))


def test_a_module_with_settings_is_known_even_if_the_first_fail():
    def make(width):
        module = Module()
        module.body, module.head = nn.Linear(4, width), nn.Linear(width, 2)
        return module

    settings = {"width": [-1, 4, 8]}
    race = gradrace.torch.race(make, None, TRAIN, HELD, model_settings=settings, budget=3)
    assert race.baseline.lr == 0.02 and not race.failed
    assert race.winner.model.head.in_features == race.winner.model_settings["width"]


def test_a_small_loss_does_not_pass_for_a_pretrained_models():
    def scaled(self, batch):
        return 0.1 * functional.cross_entropy(self.scores(batch[0]), batch[1])

    race = gradrace.torch.race(variant(training_step=scaled), None, TRAIN, HELD, **FEW_RUNS)
    assert not race.problem["pretrained"]


def two_optimizers(self):
    return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.head)]


@pytest.mark.parametrize(
    ("methods", "named"),
    [
        ({"automatic_optimization": False}, "manual optimization"),
        ({"configure_optimizers": two_optimizers}, "2 optimizers"),
        ({"on_after_backward": lambda self: None}, "on_after_backward"),
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
        ({"training_step": lambda self, batch: None}, "training_step must return"),
        ({"training_step": lambda self, batch: self.trainer.strategy}, "strategy"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(methods, named):
    with pytest.raises(InputError, match=named):
        gradrace.torch.race(variant(**methods), None, TRAIN, HELD)


def test_check_sees_a_fault_in_training_step():
    def broadcasts(self, batch):
        return functional.mse_loss(self.scores(batch[0])[:, :1], batch[0][:, 0] + batch[1])

    findings = gradrace.torch.check(variant(training_step=broadcasts), None, TRAIN, HELD)
    assert [finding.kind for finding in findings] == ["broadcast"]
    assert not gradrace.torch.check(Module, None, TRAIN)


def test_a_plain_model_imports_no_framework():
    program = (
        "import sys, torch, gradrace.torch\n"
        "batches = [(torch.randn(8, 2), torch.randn(8, 1))]\n"
        "gradrace.torch.race(lambda: torch.nn.Linear(2, 1), torch.nn.MSELoss(), batches)\n"
        "assert not {'lightning', 'transformers', 'tensorboard'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
