import copy
import pickle
import signal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import msjax
from msjax import MsjaxError, ops, schema
from msjax.errors import DivergenceError
from msjax.train import Checkpoint, EarlyStopping, StepDecay
from tests.helpers import MODELS, Builder, assert_close, golden_batches, model_path, normal

pytestmark = pytest.mark.usefixtures("quick_compile")


def load(name="mlp_bn1d", **options):
    return msjax.load(model_path(name), **options)


def samples(count, features=7):
    x = normal(np.random.default_rng(0), count, features)
    return x, x[:, :3].argmax(1)


def partly_wrong(x, labels):
    """Validation data whose loss falls at first, and then rises."""
    return x, (labels + (np.arange(len(x)) % 4 == 0)) % 3


def same_variables(first, second, tolerance=1e-6):
    assert_close(dict(first.variables), dict(second.variables), tolerance)


def test_fit_is_train_step_with_the_short_batch_filled_up():
    (x, labels), fitted, stepped = samples(23), load(), load()
    history = fitted.fit((x, labels), shuffle=False)
    losses = [stepped.train_step(x[i], labels[i]) for i in np.arange(30).reshape(3, 10) % 23]
    same_variables(fitted, stepped)
    assert history["loss"] == [pytest.approx(np.mean(losses))]


def test_all_forms_of_data_train_alike(tmp_path):
    x, labels = samples(25)
    np.save(tmp_path / "x.npy", x)
    want, model = load(), load()
    want.fit((x, labels), shuffle=False)
    start = dict(model.variables)
    for data in (
        (np.load(tmp_path / "x.npy", mmap_mode="r"), np.eye(3)[labels]),
        {"inputs1": labels[:, None], "inputs0": np.asfortranarray(x, np.float64)},
        [(x[i : i + 4], labels[i : i + 4]) for i in range(0, 25, 4)],
        lambda: ((x[i : i + 5], labels[i : i + 5]) for i in range(0, 25, 5)),
        ({"inputs0": jnp.array(x[i]), "inputs1": labels[i]} for i in np.split(np.arange(25), [13])),
    ):
        model.variables.update(start)
        model.fit(data, shuffle=False)
        same_variables(model, want)


def test_fit_learns_and_reports():
    data, model = samples(400), load()
    model.learning_rate = 0.01
    history = model.fit(data, 8, validation=samples(33))
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["accuracy"][0] < history["accuracy"][-1]
    assert model.evaluate(data)["accuracy"] > 0.8


@pytest.mark.parametrize("count", [1, 10, 23])
def test_predict_and_evaluate_count_each_sample_once(count):
    (x, labels), model = samples(count), load()
    logits = model.predict(x)
    assert_close(logits, np.concatenate([model.predict(np.tile(row, (10, 1)))[:1] for row in x]))
    want = (
        ops.sparse_softmax_cross_entropy(logits, labels).mean(),
        np.mean(logits.argmax(1) == labels),
    )
    assert_close(list(model.evaluate((x, labels)).values()), want)
    assert model.predict(x[:0]).shape == (0, 3)
    for form in (x,), {"inputs0": x}, list(x), iter(np.array_split(x, 3)):
        assert_close(model.predict(form), logits)
    with pytest.raises(MsjaxError, match="got 2 by position"):
        model.predict((x, labels))


@pytest.mark.parametrize("batch_axis", [None, 1])
def test_a_time_major_input(rng, batch_axis):
    model, x = load("lstm_raw_bidir", batch_axis=batch_axis), normal(rng, 5, 7, 3)
    assert_close(model.predict(x)[4:], model.predict(x[:, 4:]))
    assert len(model.fit((x, normal(rng, 7, 2)), 2)["loss"]) == 2


def test_a_regression_has_an_accuracy_only_for_one_hot_targets(rng):
    model, x = load("lstm_raw_bidir"), normal(rng, 5, 4, 3)
    assert list(model.evaluate((x, normal(rng, 4, 2)))) == ["loss"]
    assert model.evaluate((x, np.eye(2)[model.predict(x).argmax(1)]))["accuracy"] == 1


def test_a_graph_that_mixes_its_samples_takes_only_its_own_shape():
    graph = Builder()
    model = msjax.load(graph.bytes(graph.node("Softmax", graph.input("x", (4,)), axis=[0])))
    with pytest.raises(MsjaxError, match="keeps the samples apart"):
        model.predict(np.ones(6))


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        (
            (3, 28, 20, 1),
            [0] * 3,
            r"takes shape \[8, 28, 20, 1\], got \[3, 28, 20, 1\]; .* batch size",
        ),
        ((8, 1, 28, 20), [0] * 8, "channels-first"),
        ((8, 1, 24, 24), [0] * 8, "looks channels-first"),
        ((8, 28, 20), [0] * 8, "add the channel axis"),
        ((8, 28, 20, 1), [10] * 8, "the label 10; the classes are 0 to 9"),
    ],
)
def test_a_wrong_batch_is_refused_with_the_fix(shape, labels, message):
    with pytest.raises(MsjaxError, match=message):
        load("lenet_momentum").train_step(np.zeros(shape), labels)


def test_wrong_data_is_refused():
    x, labels = samples(20)
    for data, message in (
        ((x, labels[1:]), "differ in their number"),
        ((x[:0], labels[:0]), "no samples"),
        (iter([]), "one epoch"),
    ):
        with pytest.raises(MsjaxError, match=message):
            load().fit(data, 2)


def test_variables_outlive_steps_and_can_be_set():
    model, batch = load(), golden_batches("mlp_bn1d")[0]
    before = model.variables["0.weight"]
    model.train_step(*batch)
    assert_close(before, load().variables["0.weight"], 0)
    model.variables["0.weight"], model.learning_rate = before, 0
    model.train_step(*batch)
    assert_close(model.variables["0.weight"], before, 0)
    with pytest.raises(MsjaxError, match=r"did you mean '0\.weight'"):
        model.variables["0.wieght"]
    with pytest.raises(MsjaxError, match="has shape"):
        model.variables["0.weight"] = before.T


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_trains_on_its_own(duplicate):
    model, batch = load("mlp_dropout"), golden_batches("mlp_dropout")[0]
    twin = duplicate(model)
    model.train_step(*batch)
    model.fit(batch)
    same_variables(twin, load("mlp_dropout"), 0)
    assert (repr(twin)[-8:], repr(model)[-8:]) == ("epoch 0>", "epoch 1>")
    twin.train_step(*batch)
    twin.fit(batch)
    same_variables(twin, model, 0)
    with pytest.raises(TypeError, match="use `save`"):
        pickle.dumps(model)


@pytest.mark.parametrize("name", ["mlp_adamw", "mlp_bn1d"])
def test_the_update_is_proportional_to_the_learning_rate(name):
    def update(rate):
        model = load(name)
        before, model.learning_rate = model.variables["0.weight"], rate
        model.train_step(*golden_batches(name)[0])
        return model.variables["0.weight"] - before

    assert np.abs(update(0.25)).max() > 0.01
    assert_close(update(0.5), 2 * update(0.25), 1e-5)


def test_schedules():
    model = load()
    model.learning_rate = 0.5
    model.fit(samples(10), 5, callbacks=[StepDecay(0.5, epochs=2)])
    assert model.learning_rate == 0.125
    model.fit(samples(30), schedule=optax.linear_schedule(0, 1, 100))
    assert model.learning_rate == pytest.approx(0.07)


def test_a_finished_schedule_is_refused_until_it_starts_anew(tmp_path):
    data, model, schedule = samples(40), load(), optax.linear_schedule(0.1, 0, 3)
    model.fit(data, schedule=schedule)
    model.save(tmp_path / "done.ms")
    with pytest.raises(MsjaxError, match="is 0 from step 4 on"):
        model.fit(data, schedule=schedule)
    for stalled in model, msjax.load(tmp_path / "done.ms"):
        with pytest.raises(MsjaxError, match="end of a schedule"):
            stalled.fit(data)
    model.step = 0
    model.fit(samples(20), schedule=schedule)
    assert (model.step, model.learning_rate) == (2, pytest.approx(0.2 / 3))
    model.learning_rate = 0
    assert len(model.fit(data)["loss"]) == 1


@pytest.mark.parametrize(("mode", "best"), [("max", 3), ("min", 1)])
def test_monitoring_a_metric_of_ones_own(tmp_path, mode, best):
    def f1(model, logs):
        logs["f1"] = [0.1, 0.5, 0.7, 0.6, 0.6, 0.6][model.epoch - 1]

    path = tmp_path / "best.ms"
    callbacks = [Checkpoint(path, "f1", mode), EarlyStopping("f1", patience=2, mode=mode), f1]
    assert len(load().fit(samples(10), 6, callbacks=callbacks)["f1"]) == best + 2
    assert msjax.load(path).epoch == best
    for make in partial(Checkpoint, path), EarlyStopping:
        with pytest.raises(MsjaxError, match=r"'f1' is not loss.*say whether it is best"):
            make("f1")


def test_a_monitor_that_starts_at_nan_is_an_error_that_loses_no_epoch(tmp_path):
    (x, labels), last = samples(10), tmp_path / "last.ms"
    for callback in Checkpoint(tmp_path / "best.ms", "val_loss"), EarlyStopping():
        stream, callbacks = [(x * np.nan, labels)], [callback, Checkpoint(last)]
        with pytest.raises(MsjaxError, match="'val_loss', which is nan"):
            load().fit((x, labels), validation=stream, callbacks=callbacks)
        assert msjax.load(last).epoch == 1
        last.unlink()


def test_nan_in_validation_arrays_is_refused_before_the_first_epoch():
    (x, labels), model = samples(10), load()
    spoilt = np.where(np.arange(10)[:, None] == 5, np.nan, x)
    with pytest.raises(MsjaxError, match=r"validation: .* first in sample 5"):
        model.fit((x, labels), validation=(spoilt, labels))
    assert model.step == 0
    with pytest.warns(UserWarning, match="first in sample 5"):
        model.evaluate((spoilt, labels))


def test_a_huge_loss_on_unscaled_pixels_gets_a_warning(rng):
    model, labels = load("lenet_momentum"), np.arange(8)
    pixels = rng.integers(256, size=(8, 28, 20, 1)).astype("float32")
    model.variables["0.weight"] = 30 * model.variables["0.weight"]
    model.learning_rate = 0
    model.fit((pixels / 255, labels))
    with pytest.warns(UserWarning, match="pixels from 0 to 255") as caught:
        model.fit((pixels, labels))
    assert caught[0].filename == __file__
    for score in model.predict, lambda x: model.evaluate(x, labels):
        score(pixels / 255)
        with pytest.warns(UserWarning, match="pixels from 0 to 255") as caught:
            score(pixels)
        assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="validation data alone"):
        model.fit((pixels / 255, labels), 0, validation=(pixels, labels))


def test_a_training_that_only_guesses_gets_a_warning(rng):
    model = load("mlp_dropout")
    x = rng.standard_normal((8000, *model.inputs[0].shape[1:]))
    labels = x[:, : model.predictions[0].shape[1]].argmax(1)
    with pytest.warns(UserWarning, match="always guessing one class") as caught:
        copy.copy(model).fit((x, rng.permutation(labels)))
    assert caught[0].filename == __file__
    mostly_zero = labels * (rng.random(len(x)) < 0.4)
    rows = np.eye(labels.max() + 1)[mostly_zero]
    for data in (0 * x, mostly_zero), (0 * x, rows), [(0 * x, labels)]:
        with pytest.warns(UserWarning, match="always guessing one class"):
            copy.copy(model).fit(data)
    assert model.fit((x, labels))["accuracy"][0] > 0.4


def test_predict_takes_the_loader_that_fit_does(tmp_path):
    model, (x, labels) = load(), samples(10)
    model.save(tmp_path / "export", inference=True)
    for each in model, msjax.load(tmp_path / "export"):
        loader = iter([[x[:3], labels[:3]], (x[3:], labels[3:])])
        assert_close(each.predict(loader), model.predict(x))


def test_arrays_given_one_by_one_get_advice():
    with pytest.raises(MsjaxError, match="one tuple"):
        load().fit(*samples(10), epochs=2)


def test_a_misnamed_setting_is_refused():
    with pytest.raises(AttributeError, match="no 'lr'; you can set learning_rate"):
        load().lr = 0.1


def test_training_that_can_change_nothing_says_so():
    model, data = load(), samples(20)
    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {1: 0}))
    tune = partial(
        model.fine_tune, data, loss=ops.sparse_softmax_cross_entropy, optimizer=optimizer
    )
    tune()
    with pytest.warns(UserWarning, match="no weight changed"):
        tune()
    model.freeze("*")
    with pytest.raises(MsjaxError, match="no weight left"):
        model.fit(data)


def test_values_of_the_wrong_kind_are_named():
    model = load("lenet_momentum")
    for rate in "1e-3", optax.constant_schedule(1), [1, 2]:
        with pytest.raises(MsjaxError, match="is one number"):
            model.learning_rate = rate
    for dtype in "uint8", "int64":
        with pytest.raises(MsjaxError, match="x / 255"):
            model.predict(np.full((3, 28, 20, 1), 200, dtype))
    with pytest.raises(MsjaxError, match="path or its bytes, got Model"):
        load(backbone=model)


def test_only_a_boolean_from_a_callback_stops():
    results = iter([17, "logged", False, np.float32(2) > 1, True])
    assert len(load().fit(samples(10), 9, callbacks=[lambda *_: next(results)])["loss"]) == 4


def test_early_stopping_goes_back_to_the_checkpoint(tmp_path):
    (x, labels), model = samples(200), load()
    callbacks = [Checkpoint(tmp_path / "best.ms", "val_loss"), EarlyStopping(patience=2)]
    history = model.fit((x, labels), 20, validation=partly_wrong(x, labels), callbacks=callbacks)
    assert len(history["loss"]) == np.argmin(history["val_loss"]) + 3
    same_variables(model, msjax.load(tmp_path / "best.ms"), 0)


def test_going_back_to_the_starting_weights_warns():
    (x, labels), model = samples(200), load()
    model.fit((x, labels))
    before, options = dict(model.variables), {"validation": (x, labels)}
    with pytest.warns(UserWarning, match="no epoch beat the starting val_loss"):
        model.fit((x, (labels + 1) % 3), 9, callbacks=[EarlyStopping(patience=1)], **options)
    assert all(np.array_equal(model.variables[name], before[name]) for name in before)


@pytest.mark.parametrize("name", ["mlp_dropout", "transformer_adam"])
def test_a_saved_file_resumes_exactly(tmp_path, name):
    data = tuple(map(np.concatenate, zip(*golden_batches(name), strict=True)))
    model, decay = load(name, seed=5), StepDecay(0.5)
    model.fit(data, callbacks=[Checkpoint(tmp_path / "half.ms"), decay])
    resumed = msjax.load(tmp_path / "half.ms")
    assert resumed.fit(data, callbacks=[decay]) == model.fit(data, callbacks=[decay])
    same_variables(resumed, model, 0)


def test_an_untrained_model_saves_what_it_loaded(tmp_path):
    load().save(tmp_path / "same.ms")
    assert schema.read(tmp_path / "same.ms") == schema.read(model_path("mlp_bn1d"))


def test_divergence_keeps_the_last_good_weights():
    (x, labels), model, want = samples(50), load(), load()
    x[33] = np.nan
    with pytest.raises(
        DivergenceError, match=r"step 4 of epoch 1: .* 1 of its samples, first in sample 33"
    ):
        model.fit((x, labels), shuffle=False)
    want.fit((x[:30], labels[:30]), shuffle=False)
    same_variables(model, want)


def test_gradients_and_virtual_batches():
    (first, second, _), name = golden_batches("wired_leaky_softplus"), "wired_leaky_softplus"
    stepped, applied = load(name), load(name)
    stepped.train_step(*first)
    applied.apply_gradients(applied.gradients(*first))
    same_variables(applied, stepped)

    both = applied.gradients(*first), applied.gradients(*second)
    applied.apply_gradients(jax.tree.map(lambda a, b: (a + b) / 2, *both))
    stepped.fit([first, second], virtual_batch=2)
    same_variables(applied, stepped)


def test_freezing():
    model, start = load(), load().variables
    model.freeze("0.weight", "1.*")
    model.fit(samples(20))
    changed = {name for name in start if (model.variables[name] != start[name]).any()}
    assert changed == {"3.weight", "3.bias", "moments.3.weight", "moments.3.bias"}


@pytest.mark.parametrize("name", ["mlp_bn1d", "resnet_bn"])
def test_frozen_statistics_are_used_in_training(name):
    model, batch = load(name), golden_batches(name)[0]
    model.freeze("*moving_*")
    program, variables = model.program, model.state.variables
    loss, got = jax.jit(program.gradients)(model.state, batch)
    want = jax.jit(
        jax.value_and_grad(lambda weights: program.evaluate(variables | weights, batch)[0].sum())
    )({name: variables[name] for name in got})
    assert_close((loss.sum(), got), want, 1e-4)
    options = {"loss": ops.softmax_cross_entropy, "optimizer": optax.sgd(0.01)}
    data = batch[0], np.eye(model.predictions[0].shape[1])[np.arange(len(batch[0])) % 3]
    before = ops.softmax_cross_entropy(model.predict(data[0]), data[1]).mean()
    assert_close(model.fine_tune(data, **options)["loss"], [before], 1e-4)


@pytest.mark.parametrize("file", ["model.ms", "infer.ms"])
def test_fine_tuning_treats_all_places_in_the_batch_alike(file):
    model, (x, hot) = msjax.load(MODELS / "text_lstm" / file), golden_batches("text_lstm")[0]
    model.fine_tune((x, hot), 3, loss=ops.softmax_cross_entropy, optimizer=optax.adam(0.01))
    assert_close(model.predict(x[::-1])[::-1], model.predict(x))


def test_bfloat16_compute_keeps_float32_weights():
    batch = golden_batches("lenet_momentum")[0]
    narrow, exact = load("lenet_momentum", compute_dtype="bfloat16"), load("lenet_momentum")
    assert 1e-6 < abs(narrow.train_step(*batch) - exact.train_step(*batch)).item() < 5e-2
    assert narrow.variables["0.weight"].dtype == "float32"


@pytest.mark.parametrize("size", [1e-8, 1e4], ids=["underflow", "overflow"])
def test_a_float16_gradient_is_scaled_into_range(size):
    graph = Builder()
    x, target, w = graph.input("x", (2,)), graph.input("t", (2,)), graph.constant([0.0, 0.0], "w")
    error = graph.node("SubFusion", graph.node("MulFusion", x, w), target)
    half = graph.node("Cast", error, graph.constant([42]))
    gradient = graph.node("Cast", graph.node("AddFusion", half, half), graph.constant([43]))
    graph.node(
        "ApplyMomentum",
        w,
        graph.constant([0.0, 0.0], "m"),
        graph.constant(1.0, "rate"),
        gradient,
        graph.constant(0.0),
    )
    model = msjax.load(graph.bytes(graph.node("Square", error)))
    model.train_step([1, 1], [size, size])
    assert_close(model.variables["w"] / size, np.array([2, 2]), 2e-2)


@pytest.mark.parametrize("name", ["lenet_momentum", "text_lstm"])
def test_fine_tuning_an_inference_file_follows_the_training_file(tmp_path, name):
    x, hot = map(np.concatenate, zip(*golden_batches(name), strict=True))
    data, tuned, trained = (x, hot.argmax(1)), msjax.load(MODELS / name / "infer.ms"), load(name)
    options = {
        "loss": ops.sparse_softmax_cross_entropy,
        "optimizer": optax.sgd(0.03, 0.9),
        "shuffle": False,
    }
    history = tuned.fine_tune(data, 6, validation=data, **options)
    assert history["loss"][-1] < history["loss"][0]
    tuned.save(tmp_path / "tuned.ms")
    assert msjax.load(tmp_path / "tuned.ms").evaluate(*data) == {
        "accuracy": history["val_accuracy"][-1]
    }
    if name == "lenet_momentum":
        assert_close(history["loss"], trained.fit(data, 6, shuffle=False)["loss"], 1e-4)


def test_a_head_trains_on_a_frozen_backbone(tmp_path, rng):
    graph = Builder()
    weight = graph.constant(normal(rng, 4, 7), "0.weight")
    backbone = graph.bytes(graph.node("MatMulFusion", graph.input("inputs0", (10, 4)), weight))
    x, labels = samples(30, features=4)
    model, head = load(backbone=backbone), load()
    model.fit((x, labels))
    features = msjax.load(backbone).predict(x)
    head.fit((features, labels))
    model.save(tmp_path / "both.ms", inference=True)
    assert_close(msjax.load(tmp_path / "both.ms").predict(x), head.predict(features))
    with pytest.raises(MsjaxError, match="cannot join"):
        load("mlp_bce", backbone=backbone)


def test_callbacks_do_not_carry_one_model_into_another(tmp_path):
    data, path = samples(20), tmp_path / "best.ms"
    callbacks = [EarlyStopping("loss", patience=1), Checkpoint(path, "loss")]
    load().fit(data, 10, callbacks=callbacks)
    second, fresh = load(), load()
    second.fit(data, callbacks=iter(callbacks))
    fresh.fit(data)
    same_variables(second, fresh)
    same_variables(msjax.load(path), fresh)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": (samples(20)[0], np.full(20, 99))}, "validation: .* label 99"),
        ({"callbacks": [Checkpoint("no/such/folder.ms")]}, "cannot write"),
        ({"callbacks": [EarlyStopping()]}, "pass validation="),
        ({"callbacks": [EarlyStopping("f1", mode="max")]}, "cannot monitor 'f1'"),
        ({"callbacks": [EarlyStopping]}, "an instance"),
        ({"callbacks": StepDecay(0.5)}, "must be a list"),
        ({"callbacks": [StepDecay(0.5)], "schedule": optax.constant_schedule(1)}, "the schedule"),
        ({"schedule": 0.1}, "must be a function"),
        ({"schedule": lambda step: 0.1 if step < 5 else 0.01}, "jnp.where"),
        ({"schedule": lambda step: np.exp(-step)}, "jax.numpy"),
        ({"epochs": 0.5}, "whole number"),
        ({"batch_size": 20}, "virtual_batch="),
        ({"validation_data": ()}, "use validation="),
    ],
)
def test_a_mistake_stops_fit_before_its_first_step(options, message):
    model = load()
    with pytest.raises(MsjaxError, match=message):
        model.fit(samples(20), **options)
    same_variables(model, load(), 0)


def test_values_that_the_graph_makes_no_sense_of_are_refused():
    words, masks = golden_batches("text_lstm")[0], golden_batches("unet_resize")[0]
    with pytest.raises(MsjaxError, match="from -30 to 29"):
        load("text_lstm").predict(words[0] + 30)
    with pytest.raises(MsjaxError, match="from 0 to 1"):
        load("unet_resize").train_step(masks[0], masks[1] * 255)
    with pytest.raises(MsjaxError, match=r"np\.eye"):
        load("unet_resize").fit((masks[0], masks[1].argmax(-1)))
    x, labels = samples(20)
    with pytest.raises(MsjaxError, match="from 0 to inf, got -1"):
        load().fit((x, np.eye(3)[labels] * 2 - 1))


def test_resuming_keeps_the_best_checkpoint(tmp_path):
    (x, labels), path, best = samples(20), tmp_path / "best.ms", load()
    best.fit((x, labels), 20)
    best.save(path)
    worse, unwatched = load(), load()
    with pytest.warns(UserWarning, match="kept the earlier .*best.ms"):
        worse.fit((x, labels), 2, validation=(x, labels), callbacks=[Checkpoint(path, "val_loss")])
    unwatched.fit((x, labels), 2)
    same_variables(msjax.load(path), best, 0)
    same_variables(worse, unwatched, 0)


def test_an_inference_file_does_not_score_several_labels_as_one(tmp_path):
    load("mlp_bce").save(tmp_path / "deploy.ms", inference=True)
    model, (x, _) = msjax.load(tmp_path / "deploy.ms"), samples(20, 9)
    labels = model.predict(x).argmax(1)
    for form in labels, labels[:, None], labels.astype(float), np.eye(3)[labels]:
        assert model.evaluate((x, form)) == {"accuracy": 1}
    with pytest.raises(MsjaxError, match="one-hot; an inference file has no loss"):
        model.evaluate((x, x[:, :3] > 0))


def test_one_logit_is_no_axis_of_classes():
    graph = Builder()
    weight = graph.constant(np.zeros((7, 1), "float32"), "weight")
    model = msjax.load(graph.bytes(graph.node("MatMulFusion", graph.input("x", (5, 7)), weight)))
    x = samples(100)[0]
    data = x, (x[:, 0] > 0).astype(int)
    with pytest.raises(MsjaxError, match="no axis of classes"):
        model.evaluate(data)
    model.fine_tune(
        data,
        5,
        loss=lambda logits, y: optax.sigmoid_binary_cross_entropy(logits[:, 0], y),
        optimizer=optax.chain(optax.sgd(0.3), optax.contrib.reduce_on_plateau(patience=50)),
    )
    assert np.mean((model.predict(x)[:, 0] > 0) == data[1]) > 0.9


@pytest.mark.parametrize(("name", "axis"), [("regression_pow", 0), ("lstm_raw_bidir", 1)])
def test_a_loss_sees_the_whole_batch_of_fine_tuning(name, axis):
    xs, targets = zip(*golden_batches(name), strict=True)
    model, x, y = load(name), np.concatenate(xs, axis), np.concatenate(targets) ** 3

    def rmse(p, t):
        return jnp.sqrt(jnp.mean((p - t) ** 2))

    want = rmse(model.predict(x), y)
    history = model.fine_tune((x, y), loss=rmse, optimizer=optax.sgd(0.01), batch_size=len(y))
    assert_close(history["loss"], [want])


def test_a_loss_that_is_not_jax_is_named(torch):
    model, in_torch = load(), torch.nn.CrossEntropyLoss()
    for loss in in_torch, lambda p, t: np.square(p), lambda p, t: p if p.sum() else -p:
        with pytest.raises(MsjaxError, match="the loss must be JAX code"):
            model.fine_tune(samples(8), loss=loss, optimizer=optax.sgd(0.01))


def test_fine_tuning_on_a_class_for_each_pixel():
    model, (x, masks) = load("unet_resize"), golden_batches("unet_resize")[0]

    def loss(predictions, classes):
        return ops.sparse_softmax_cross_entropy(jnp.moveaxis(predictions, 1, -1), classes)

    data = x, masks.argmax(-1)
    history = model.fine_tune(data, 2, loss=loss, optimizer=optax.sgd(0.01), validation=data)
    assert history["loss"][1] < history["loss"][0]
    assert_close(history["val_accuracy"][1], np.mean(model.predict(x).argmax(1) == data[1]))
    ignored = model.fine_tune(
        (x, data[1] * 255), loss=lambda p, t: loss(p, t // 255), optimizer=optax.sgd(0.01)
    )
    assert list(ignored) == ["loss"]


def test_the_accuracy_of_pixels():
    model, (x, masks) = load("unet_resize"), golden_batches("unet_resize")[0]
    scores, classes = model.predict(x).transpose(0, 2, 3, 1), masks.argmax(-1)
    assert_close(model.evaluate(x, masks)["accuracy"], np.mean((scores > 0) == (masks > 0.5)))
    deployed = msjax.load(MODELS / "unet_resize" / "infer.ms")
    want = {"accuracy": np.mean(deployed.predict(x).argmax(1) == classes)}
    for data in (x, classes), (x, np.eye(2)[classes]), iter([(x, classes)] * 2):
        assert_close(deployed.evaluate(data), want)


def test_the_progress_line_shows_the_rate(capsys):
    load().fit(samples(20), schedule=optax.constant_schedule(2.5e-6), progress=True)
    assert "learning rate 2.5e-06" in capsys.readouterr().err


def test_a_callback_cannot_set_a_rate_that_a_schedule_owns():
    callbacks = [lambda model, logs: setattr(model, "learning_rate", 1e-5)]
    with pytest.raises(MsjaxError, match="a callback set the rate"):
        load().fit(samples(10), schedule=optax.constant_schedule(0.01), callbacks=callbacks)


def test_step_decay_is_refused_where_optax_owns_the_rate():
    with pytest.raises(MsjaxError, match="Optax optimizer"):
        load().fine_tune(
            samples(20),
            loss=ops.sparse_softmax_cross_entropy,
            optimizer=optax.sgd(0.1),
            callbacks=[StepDecay(0.5)],
        )


def test_a_best_checkpoint_has_the_weights_that_were_scored(tmp_path):
    (x, labels), model = samples(200), load()
    best, last = tmp_path / "best.ms", tmp_path / "last.ms"
    callbacks = [Checkpoint(last), EarlyStopping(patience=1), Checkpoint(best, "loss")]
    history = model.fit((x, labels), 9, validation=partly_wrong(x, labels), callbacks=callbacks)
    assert np.argmin(history["loss"]) == len(history["loss"]) - 1 < 8
    unstopped = load()
    unstopped.fit((x, labels), len(history["loss"]))
    same_variables(msjax.load(best), unstopped, 0)
    same_variables(msjax.load(last), model, 0)


def test_an_interrupt_that_python_drops_still_stops_training():
    class Garbage:
        def __del__(self):
            raise KeyboardInterrupt

    def collect(model, logs):
        Garbage()

    model = load()
    with pytest.raises(KeyboardInterrupt):
        model.fit(samples(10), 5, callbacks=[collect])
    assert model.epoch == 1
    assert len(model.fit(samples(10), 2)["loss"]) == 2


def test_a_checkpoint_for_each_epoch(tmp_path):
    load().fit(samples(10), 2, callbacks=[Checkpoint(tmp_path / "{x}-{epoch:02}.ms")])
    epochs = {path.name: msjax.load(path).epoch for path in tmp_path.iterdir()}
    assert epochs == {"{x}-01.ms": 1, "{x}-02.ms": 2}


def test_fine_tuning_leaves_literals_alone_and_scores_one_hot_rows():
    graph, (x, labels) = Builder(), samples(12, 3)
    centred = graph.node("SubFusion", graph.input("x", (4, 3)), graph.constant([0.1, 0.2, 0.3]))
    logits = graph.node("MatMulFusion", centred, graph.constant(np.eye(3)))
    model = msjax.load(graph.bytes(graph.node("AddFusion", logits, graph.constant(x[0], "bias"))))
    before, rows = dict(model.variables), np.eye(3)[labels]
    tune = partial(model.fine_tune, loss=optax.squared_error, optimizer=optax.sgd(0.1))
    history = tune((x, rows), validation=(x, rows))
    assert [(model.variables[n] != v).any() for n, v in before.items()] == [False, True, True]
    assert history["val_accuracy"] == [pytest.approx(np.mean(model.predict(x).argmax(1) == labels))]
    assert list(tune((x, x), validation=(x, x))) == ["loss", "val_loss"]


def test_the_weights_that_training_resumes_from_compete(tmp_path):
    (x, labels), model, path = samples(200), load(), tmp_path / "best.ms"
    model.fit((x, labels), 3)
    start, callbacks = copy.copy(model), [Checkpoint(path, "val_loss"), EarlyStopping(patience=2)]
    with pytest.warns(UserWarning, match="no epoch beat"):
        model.fit((x, (labels + 1) % 3), 9, validation=(x, labels), callbacks=callbacks)
    assert model.epoch == 5
    same_variables(model, start, 0)
    same_variables(msjax.load(path), start, 0)


@pytest.mark.parametrize("name", ["best.ms", "{epoch}.ms"])
def test_a_reused_checkpoint_goes_by_the_new_validation_data(tmp_path, name):
    (x, labels), model = samples(200), load()
    callbacks, second = [Checkpoint(tmp_path / name, "val_loss")], (x, (labels + 1) % 3)
    model.fit((x, labels), 6, validation=(x, labels), callbacks=callbacks)
    model.fit(second, validation=second, callbacks=callbacks)
    same_variables(msjax.load(tmp_path / name.format(epoch=7)), model, 0)


def test_a_checkpoint_is_named_by_its_score(tmp_path):
    history = load().fit(samples(10), callbacks=[Checkpoint(tmp_path / "{loss:.3f}.ms")])
    assert [path.name for path in tmp_path.iterdir()] == [f"{history['loss'][0]:.3f}.ms"]


@pytest.mark.parametrize(("monitor", "passes"), [("val_loss", 2), ("loss", 1)])
def test_the_starting_weights_are_scored_once_at_most(tmp_path, monitor, passes):
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    model, validation = load(), Counted([samples(100)])
    callbacks = [Checkpoint(tmp_path / "best.ms", monitor), EarlyStopping(monitor)]
    model.fit(samples(100), validation=validation, callbacks=callbacks)
    assert validation.passes == passes


def test_a_loss_that_explodes_is_not_saved(tmp_path):
    model = load()
    model.learning_rate = 1e4
    with pytest.raises(DivergenceError, match="the loss grew from"):
        model.fit(samples(30), callbacks=[Checkpoint(tmp_path / "ruined.ms")])
    assert not list(tmp_path.iterdir())


def test_a_schedule_that_starts_near_its_end_warns():
    model = load()
    model.step = 1000
    with pytest.warns(UserWarning, match="near its end"):
        model.fit(samples(10), schedule=optax.cosine_decay_schedule(0.01, 100, alpha=0.001))


@pytest.mark.parametrize("name", ["mlp_bn1d", "lstm_raw_bidir"])
def test_a_share_for_validation_is_held_out_alike_under_every_seed(name):
    batcher = load(name)._feed.batcher
    columns = zip(zip(*golden_batches(name), strict=True), batcher.axes, strict=True)
    data = tuple(np.concatenate(parts, axis.position) for parts, axis in columns)
    kept, held = batcher.held_out(data, 0.25)
    rows = [
        {b"".join(map(np.ndarray.tobytes, row)) for row in zip(*batcher.samples(part), strict=True)}
        for part in (data, kept, held)
    ]
    assert rows[0] - rows[2] == rows[1]
    assert len(rows[2]) == round(len(rows[0]) / 4)
    assert load(name, seed=5).fit(data, validation=0.25) == load(name, seed=5).fit(
        kept, validation=held
    )


@pytest.mark.parametrize(
    ("data", "share", "message"),
    [
        (samples(20), 20, "between 0 and 1"),
        (samples(20), 0.01, "too few"),
        ([samples(20)], 0.2, "iterable"),
    ],
)
def test_a_share_that_cannot_be_held_out(data, share, message):
    with pytest.raises(MsjaxError, match=message):
        load().fit(data, validation=share)


def test_a_loss_that_meets_every_target_with_each_sample_is_refused():
    (x, labels), tune = samples(20), partial(load().fine_tune, optimizer=optax.sgd(0.1))

    def first_score(scores, targets):
        return (scores[:, :1] - targets) ** 2

    def entropy(scores, labels):
        return optax.softmax_cross_entropy(scores, jax.nn.one_hot(labels, scores.shape[1]))

    def ranking(scores, targets):
        return (scores[:, :1] - scores[:, 0]) * jnp.sign(targets.reshape(-1, 1) - targets.ravel())

    with pytest.raises(MsjaxError, match=r"every target; pass y\[..., None\]"):
        tune((x, x[:, 0]), loss=first_score)
    with pytest.raises(MsjaxError, match=r"every target; pass y\[..., 0\]"):
        tune((x, labels[:, None]), loss=entropy)
    assert np.isfinite(tune((x, x[:, :1]), loss=first_score)["loss"])
    assert np.isfinite(tune((x, x[:, 0]), loss=ranking)["loss"])


@pytest.mark.parametrize("row", [17, 18, 19])
def test_a_nan_is_named_by_its_row_in_the_whole_data(row):
    x, labels = samples(40)
    x[row, 0] = np.nan
    with pytest.raises(MsjaxError, match=f"first in sample {row}\\b"):
        load().fit((x, labels), validation=0.5)


@pytest.mark.parametrize(
    ("where", "presses", "epoch", "factor"),
    [("validation", 1, 0, 1), ("callback", 1, 1, 0.5), ("callback", 2, 1, 1)],
)
def test_an_epoch_counts_with_its_decay_unless_ctrl_c_is_pressed_twice(
    where, presses, epoch, factor
):
    def press(place):
        for _ in range(presses * (place == where)):
            signal.raise_signal(signal.SIGINT)

    def validation():
        press("validation")
        yield samples(10)

    model, previous = load(), signal.signal(signal.SIGINT, signal.default_int_handler)
    callbacks = [lambda *_: press("callback"), StepDecay(0.5)]
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(samples(10), 3, validation=validation, callbacks=callbacks)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (model.epoch, model.learning_rate) == (epoch, factor * load().learning_rate)


def test_samples_of_several_lengths_are_to_be_padded():
    model, rows = load("text_lstm"), [[1, 2, 3], [1, 2]]
    for call in partial(model.predict, rows), partial(model.fit, (rows, [0, 1])):
        with pytest.raises(MsjaxError, match="pad or cut"):
            call()


def test_a_table_of_the_files_batch_size_is_read_as_an_array():
    class Frame:
        def __init__(self, values):
            self.values, self.shape = values, values.shape

        def __array__(self, dtype=None, copy=None):
            return self.values

    x, labels = samples(10)
    assert_close(load().predict(Frame(x)), load().predict(x), 0)
    assert_close(load().train_step(Frame(x), Frame(labels)), load().train_step(x, labels), 0)


def test_a_rate_that_a_schedule_ran_down_warns():
    model = load()
    model.fit(samples(20), schedule=optax.linear_schedule(0.1, 1e-6, 1))
    with pytest.warns(UserWarning, match="only 1e-06"):
        model.fit(samples(20))


def test_batch_first_sequences_are_told_their_axis():
    model = load("lstm_raw_bidir")
    with pytest.raises(MsjaxError, match=r"moveaxis\(x, 0, 1\)"):
        model.predict(np.zeros((9, 5, 3)))


def test_a_schedule_written_for_epochs_warns_once_it_idles():
    with pytest.warns(UserWarning, match="a schedule counts steps") as caught:
        load().fit(samples(200), 3, schedule=lambda epoch: 0.01 * 0.1**epoch)
    assert len(caught) == 1
    with pytest.raises(MsjaxError, match="is a callback"):
        load().fit(samples(10), schedule=StepDecay(0.9))


@pytest.mark.parametrize(("shape", "batch"), [((20,), 1), ((20,), 3), ((20, 1), 4)])
def test_fine_tuning_refuses_class_indices_for_a_loss_of_rows(rng, shape, batch):
    graph = Builder()
    weight = graph.constant(rng.standard_normal((5, 3)), "weight")
    model = msjax.load(graph.bytes(graph.node("MatMulFusion", graph.input("x", (1, 5)), weight)))
    x = rng.standard_normal((20, 5))
    data = x, x[:, :3].argmax(1).reshape(shape)
    tune = partial(model.fine_tune, data, optimizer=optax.sgd(0.3), batch_size=batch)
    with pytest.raises(MsjaxError, match="pass one-hot rows"):
        tune(loss=optax.softmax_cross_entropy)

    def by_comparison(scores, labels):
        return optax.softmax_cross_entropy(scores, labels.reshape(-1, 1) == np.arange(3))

    losses = tune(epochs=3, loss=by_comparison)["loss"]
    assert losses[-1] < losses[0] / 2


def test_grey_targets_under_a_binary_loss_have_no_accuracy(rng):
    model = load("mlp_bce")
    x, grey = (rng.random((30, *spec.shape[1:])) for spec in model.inputs)
    assert list(model.evaluate(x, grey)) == list(model.fit((x, grey))) == ["loss"]
    assert "accuracy" in model.evaluate(x, grey.round() * 0.8 + 0.1)


def test_a_loss_that_runs_off_below_zero_diverges_too():
    x, labels = samples(400)
    tune = partial(load().fine_tune, (x, np.eye(3)[labels]), optimizer=optax.adam(10))
    with pytest.raises(DivergenceError, match=r"loss\(predictions, targets\)"):
        tune(loss=lambda scores, labels: -jnp.square(scores))


def test_a_table_with_columns_of_several_dtypes_is_read_as_numbers():
    model, x = load(), samples(3)[0]
    x[:, 0] = 1
    mixed = x.astype(object)
    mixed[:, 0] = True
    assert_close(model.predict(mixed), model.predict(x))
    mixed[0, 0] = None
    with pytest.raises(MsjaxError, match="missing values"):
        model.predict(mixed)


def test_a_binary_loss_that_only_guesses_gets_a_warning(rng):
    model, x = load("mlp_bce"), rng.standard_normal((4000, 9))
    answers = x[:, :3] > [-0.5, 0, 0.5]
    for targets in answers, x[:, :3].argmax(1):
        with pytest.warns(UserWarning, match="always guessing one class"):
            copy.copy(model).fit((0 * x, targets), epochs=2)
    assert model.fit((x, answers), epochs=2)["accuracy"][-1] > 0.8


def test_a_stream_that_is_sorted_by_class_is_pointed_out():
    model, (x, labels) = load(), samples(200)

    def batches(order):
        return [(x[part], labels[part]) for part in np.split(order, 10)]

    model.fit(batches(np.arange(200)))
    with pytest.warns(UserWarning, match="sorted by their targets") as caught:
        model.fit(batches(order := np.argsort(labels)))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="sorted by their targets"):
        model.fit((x[order], labels[order]), shuffle=False)


def test_a_regression_that_training_ruins_is_pointed_out(rng):
    x = rng.standard_normal((1500, 8))
    y = x @ rng.standard_normal((8, 2))
    x[:, 4] = 2000 * x[:, 4] + 40_000
    with pytest.warns(UserWarning, match="the loss grew .* standardise") as caught:
        load("regression_math").fit((x, y), 2)
    assert caught[0].filename == __file__


def test_fine_tuning_names_image_targets_in_the_other_layout(rng):
    model, x = load("autoencoder_deconv"), rng.random((3, 16, 12, 2))
    with pytest.raises(MsjaxError, match=r"pass y.transpose\(0, 3, 1, 2\)"):
        model.fine_tune((x, x), loss=lambda p, y: (p - y) ** 2, optimizer=optax.sgd(0.01))


def test_guessing_under_a_regression_loss_points_to_fine_tuning(rng):
    x, labels = np.zeros((2000, 8)), rng.integers(2, size=2000)
    with pytest.warns(UserWarning, match="one for regression"):
        load("regression_math").fit((x, np.eye(2)[labels]))


def test_an_autoencoder_asks_for_its_images_twice():
    with pytest.raises(MsjaxError, match="its inputs twice"):
        load("autoencoder_deconv").fit(np.zeros((3, 16, 12, 2)))


def test_the_starting_weights_compete_before_any_epoch(tmp_path):
    model, (x, labels) = load(), samples(10)
    for _ in range(20):
        model.train_step(x, labels)
    before = copy.copy(model)
    callbacks = [Checkpoint(tmp_path / "best.ms", "val_loss"), EarlyStopping(patience=1)]
    with pytest.warns(UserWarning, match="no epoch beat"):
        model.fit((x, (labels + 1) % 3), 3, validation=(x, labels), callbacks=callbacks)
    same_variables(model, before, 0)
    same_variables(msjax.load(tmp_path / "best.ms"), before, 0)
