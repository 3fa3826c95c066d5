"""A Hugging Face `Trainer` is raced as it trains, with a real training as the reference."""

import copy
import pickle
from functools import partial

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from torch.nn import functional  # noqa: E402
from transformers import Trainer, TrainingArguments  # noqa: E402

import gradrace.torch  # noqa: E402
from gradrace import InputError  # noqa: E402

pytestmark = pytest.mark.slow

# With these, a race trains the baseline and one other run, and keeps their last models.
FEW_RUNS = {"optimizer": "sgd", "lr": 1e-3, "halving": False, "budget": 3}


def rows(count, seed):
    """The label is whether the first token is high. `source` is a column that no model takes."""
    tokens = torch.randint(1, 20, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": one, "label": int(one[0] > 9), "source": "web"} for one in tokens]


def texts(count, seed):
    """Rows count upwards, and differ in how many of their tokens are scored."""
    starts = torch.randint(0, 20, (count,), generator=torch.Generator().manual_seed(seed))
    tokens = (starts[:, None] + torch.arange(8)) % 20
    labels = tokens.masked_fill(torch.arange(8) > 1 + starts[:, None] % 6, -100)
    return [{"input_ids": one, "labels": two} for one, two in zip(tokens, labels, strict=True)]


def classifier(width=16):
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=8,
        initializer_range=0.2,
    )
    return transformers.BertForSequenceClassification(config)


def language_model():
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def with_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    return peft.get_peft_model(classifier(), config)


def seeded(make_model):
    torch.manual_seed(5)
    return make_model()


@pytest.fixture
def trainer_of(tmp_path):
    def make(model=classifier, kind=Trainer, data=rows, init=False, given=(), **arguments):
        usual = {"max_steps": 12, "learning_rate": 3e-3, "per_device_train_batch_size": 8}
        quiet = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        args = TrainingArguments(tmp_path / "out", **usual | quiet | arguments)
        source = {"model_init": model} if init else {"model": seeded(model)}
        sets = {"train_dataset": data(44, 0), "eval_dataset": data(24, 1)}
        return kind(args=args, **source | sets | dict(given))

    return make


def assert_same_weights(ours, theirs, tolerance=2e-5):
    for name, expected in theirs.state_dict().items():
        # The bias of attention's keys has no gradient but rounding, which Adam magnifies.
        if not name.endswith(("key.bias", "c_attn.bias")):
            torch.testing.assert_close(ours.state_dict()[name], expected, rtol=0, atol=tolerance)


class Annealed(Trainer):
    """Weighs the classes, by more as training goes on."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        weight = torch.tensor([1.0, 2.0 + self.state.global_step / self.state.max_steps])
        loss = functional.cross_entropy(outputs.logits, labels, weight)
        return (loss, outputs) if return_outputs else loss


def summed_loss(outputs, labels, num_items_in_batch):
    return (
        3 * functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch
    )


TRAININGS = {
    "model_init": {
        "init": True,
        "model": lambda: classifier(),
        "seed": 7,
        "max_steps": -1,
        "num_train_epochs": 2.5,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 3,
        "weight_decay": 0.5,
        "adam_beta2": 0.9,
        "label_smoothing_factor": 0.2,
    },
    "tokens accumulated": {
        "model": language_model,
        "data": texts,
        "gradient_accumulation_steps": 4,
        "max_steps": 6,
        "data_seed": 3,
        "max_grad_norm": 0.3,
    },
    "compute_loss": {"kind": Annealed, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0},
    "compute_loss_func": {
        "given": {"compute_loss_func": summed_loss},
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "max_grad_norm": 0,
    },
    "lora": {"model": with_lora, "max_steps": -1, "num_train_epochs": 2},
    "checkpointing": {"gradient_checkpointing": True},
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", TRAININGS)
def test_the_baseline_is_the_trainers_own_training(name, trainer_of):
    trainer = trainer_of(**TRAININGS[name])
    race = gradrace.torch.race(trainer, **FEW_RUNS)
    assert not race.failed and {one.kind for one in race.findings} <= {"no-signal"}
    # The race has left even the random state alone, so this is the training that was to be.
    trainer.train()
    assert race.baseline.steps == trainer.state.global_step
    assert race.baseline.lr == trainer.args.learning_rate
    assert_same_weights(race.baseline.model, trainer.model)
    if name not in ("tokens accumulated", "compute_loss"):
        expected = trainer.evaluate()["eval_loss"]
        assert race.baseline.validation_loss == pytest.approx(expected, rel=1e-4)


def test_bf16_trains_under_autocast(trainer_of):
    trainer = trainer_of(bf16=True, optim="sgd", learning_rate=0.1)
    race = gradrace.torch.race(trainer, **FEW_RUNS)
    full = gradrace.torch.race(trainer, **FEW_RUNS, precision="float32")
    trainer.train()
    assert_same_weights(race.baseline.model, trainer.model)
    with pytest.raises(AssertionError):
        assert_same_weights(full.baseline.model, trainer.model)
    assert not full.baseline.training_arguments.bf16


def test_the_users_optimizers_are_copied_and_what_they_leave_out_is_frozen(trainer_of):
    model = seeded(classifier)
    optimizer = torch.optim.SGD(model.classifier.parameters(), 0.5, momentum=0.8)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    given = {"optimizers": (optimizer, scheduler)}
    trainer = trainer_of(lambda: model, given=given, max_grad_norm=0)
    race = gradrace.torch.race(trainer, **FEW_RUNS)
    assert not optimizer.state and scheduler.last_epoch == 0
    assert race.problem["trained_parameters"] == 34 and "leaves out" in " ".join(race.notes)
    assert all(param.requires_grad for param in model.parameters())
    trainer.train()
    assert_same_weights(race.baseline.model, model)
    with pytest.raises(InputError, match="has been stepped"):
        gradrace.torch.race(trainer)


def errors(prediction):
    return {"errors": float((prediction.predictions.argmax(-1) != prediction.label_ids).sum())}


class Counting(transformers.TrainerCallback):
    calls = 0

    def on_evaluate(self, *args, **kwargs):
        self.calls += 1

    on_log = on_step_end = on_prediction_step = on_evaluate


def test_a_race_ranks_by_the_metric_repeats_in_a_trainer_and_changes_nothing(trainer_of, tmp_path):
    callback = Counting()
    given = {"compute_metrics": errors, "callbacks": [callback]}
    trainer = trainer_of(given=given, metric_for_best_model="errors", greater_is_better=False)
    model, before = copy.deepcopy(trainer.model), dict(vars(trainer))
    state, arguments = copy.deepcopy(trainer.state), trainer.args.to_dict()
    race = gradrace.torch.race(trainer, steps=20, budget=4)

    assert vars(trainer).keys() == before.keys()
    assert all(vars(trainer)[name] is value for name, value in before.items())
    assert trainer.state == state and trainer.args.to_dict() == arguments and not callback.calls
    assert not list((tmp_path / "out").iterdir()) and "Counting" in " ".join(race.notes)
    assert_same_weights(trainer.model, model, 0)

    winner = race.winner
    assert race.command == "gradrace.torch.race(trainer, steps=20, budget=4)"
    assert winner.score > race.baseline.score and type(winner.model) is type(model)
    namespace = {}
    exec(winner.recipe, namespace)
    assert "arguments = dict(" in str(race)
    for optimizers in (winner.optimizers, namespace["configure"]):
        model = seeded(classifier)
        again = Trainer(
            model,
            winner.training_arguments,
            train_dataset=rows(44, 0),
            compute_metrics=errors,
            optimizers=optimizers(model),
        )
        again.train()
        metrics = again.evaluate(rows(24, 1))
        assert metrics["eval_loss"] == pytest.approx(winner.validation_loss, rel=1e-2)
        assert metrics["eval_errors"] == -winner.score
    assert namespace["arguments"]["max_steps"] == again.state.global_step

    stored = pickle.dumps(race)
    assert b"web" not in stored and pickle.loads(stored).winner.recipe == winner.recipe


def test_arguments_alone_repeat_a_run_of_adamw(trainer_of):
    trainer = trainer_of(lambda: classifier(), init=True, optim="sgd")
    recipe = "adamw:lr=0.01:weight_decay=0.3:decay_biases=false:beta2=0.9:schedule=cosine"
    race = gradrace.torch.race(trainer, optimizer=[recipe, "muon:lr=0.01"], halving=False, seed=0)
    adamw, muon = race.runs[:2]
    assert muon.needs_optimizers and not adamw.needs_optimizers and adamw.seed == 0
    data = rows(44, 0)
    again = Trainer(
        args=adamw.training_arguments, model_init=trainer.model_init, train_dataset=data
    )
    again.train()
    assert_same_weights(adamw.model, again.model, 1e-4)


@pytest.mark.parametrize(
    "model_init",
    [partial(classifier, width=16), lambda trial: classifier(**trial or {})],
    ids=["keywords", "trial"],
)
def test_model_init_gets_the_settings(model_init, trainer_of):
    checks, settings = [], {"width": [4, 8]}
    keywords = {"model_settings": settings, "on_check": checks.append, "optimizer": "adamw"}
    race = gradrace.torch.race(trainer_of(model_init, init=True), **keywords, budget=3)
    assert {check.model_settings["width"] for check in checks} == {4, 8} and not race.failed
    assert race.winner.model.config.hidden_size == race.winner.model_settings["width"]
    with pytest.raises(InputError, match="model_init"):
        gradrace.torch.race(trainer_of(), model_settings=settings)


def test_of_several_evaluation_sets_the_metrics_own_judges(trainer_of):
    sets = {"eval_dataset": {"near": rows(8, 1), "far": rows(16, 2)}}
    race = gradrace.torch.race(trainer_of(given=sets, metric_for_best_model="far_loss"), **FEW_RUNS)
    assert race.problem["validation_rows"] == 16 and race.rank_by == "validation-loss"


class OwnStep(Trainer):
    def training_step(self, *args, **kwargs):
        return 2 * super().training_step(*args, **kwargs)


def test_what_cannot_be_honoured_is_refused_by_name(trainer_of):
    race = partial(gradrace.torch.race, **FEW_RUNS)
    with pytest.raises(InputError, match="OwnStep overrides training_step"):
        race(trainer_of(kind=OwnStep))
    for name, value in {"deepspeed": "ds.json", "fsdp": True, "neftune_noise_alpha": 5}.items():
        trainer = trainer_of()
        setattr(trainer.args, name, value)
        with pytest.raises(InputError, match=name):
            race(trainer)
    with pytest.raises(InputError, match="compute_loss_func"):
        race(trainer_of(), functional.cross_entropy)
    with pytest.raises(InputError, match="eval_f1"):
        race(trainer_of(metric_for_best_model="f1"))


def test_check_sees_a_fault_in_compute_loss(trainer_of):
    def on_probabilities(outputs, labels, num_items_in_batch):
        return functional.cross_entropy(outputs.logits.softmax(-1), labels)

    findings = gradrace.torch.check(trainer_of(given={"compute_loss_func": on_probabilities}))
    assert "probabilities-as-logits" in [finding.kind for finding in findings]


def test_a_trainers_own_schedule_is_not_called_constant(trainer_of):
    race = gradrace.torch.race(
        trainer_of(), optimizer="sgd", lr=1e-3, rank_by="loss", ignore="no-signal"
    )
    assert race.winner is race.baseline
    assert "It has your own schedule and clipping at 1." in " ".join(str(race).split())
