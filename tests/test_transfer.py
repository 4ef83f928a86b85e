"""Starting from another model or from code vectors."""

import numpy as np
import pandas as pd
import pytest
import torch

import doctorai as dai
from doctorai.data.splits import hash_fractions
from doctorai.training.neural.learner import build_learner
from doctorai.training.starting import code_weights

SMALL = {"embedding_size": 16, "hidden_sizes": [16], "metrics": []}
pytestmark = pytest.mark.filterwarnings("ignore::doctorai.training.model.DriftWarning")


def fit(learn, epochs=1):
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)
    return learn


def weights_of(learn):
    return {name: weight.clone() for name, weight in learn.model.state_dict().items()}


def changed(before, learn):
    return {name for name, weight in learn.model.state_dict().items() if not weight.equal(before[name])}


def reverse_names(layout):
    vars(layout).pop("_code_index")
    for names in (layout.codes, layout.variables, layout.flags, layout.numbers, layout.entities):
        names.reverse()
    for name, values in layout.scales.items():
        if name.startswith(("value_", "static_")):
            cuts = np.cumsum([len(layout.flags), len(layout.numbers)]) if name.startswith("static") else []
            layout.scales[name] = np.concatenate([part[::-1] for part in np.split(np.array(values), cuts)]).tolist()


@pytest.fixture(scope="module")
def events():
    return dai.synthetic_events(300)


@pytest.fixture(scope="module")
def stays():
    return dai.synthetic_events(200, icu=True)


@pytest.fixture(scope="module")
def first(events, tmp_path_factory):
    learn = fit(build_learner(dai.next_visit_dls(events), **SMALL))
    return learn, dai.save_model(learn, tmp_path_factory.mktemp("first"))


@pytest.mark.parametrize("encoder", ["gru", "retain", "transformer", "paper"])
def test_weights_follow_their_names_whatever_the_order(events, encoder):
    source, dls = fit(build_learner(dai.next_visit_dls(events), encoder=encoder, **SMALL)), dai.next_visit_dls(events)
    reverse_names(dls.task.layout)
    dls.task.labels.reverse()
    vars(dls.task).pop("label_of_code")
    learn = build_learner(dls, seed=1, encoder=encoder, init=source)
    ours, theirs = (each.predict(events, top=999).set_index(["subject_id", "code"]) for each in (learn, source))
    columns = ["probability", "days_to_visit"]
    np.testing.assert_allclose(ours.loc[theirs.index, columns], theirs[columns], rtol=1e-4)
    assert learn.coverage.share_of_events == 1


@pytest.mark.parametrize("notes", ["conv", "doc2vec"])
def test_so_do_those_of_variables_facts_and_note_entities(stays, notes):
    old, new = (dai.outcome_dls(stays, "los-3", step="6h") for _ in range(2))
    source = fit(build_learner(old, notes=notes, **SMALL))
    reverse_names(new.task.layout)
    learn = build_learner(new, seed=1, init=source)
    np.testing.assert_allclose(learn.predict(stays)["probability"], source.predict(stays)["probability"], rtol=1e-4)
    assert {"variables", "facts", "note entities"} <= set(learn.coverage.known)


def test_new_codes_start_at_zero_and_are_reported(events, first):
    source, folder = first
    common = source.dls.task.layout.codes[0]
    dls = dai.next_visit_dls(events.assign(code=events["code"].astype(str).replace(common, "DIAGNOSIS//NEW")))
    learn, codes = build_learner(dls, init=folder), dls.task.layout.codes
    assert learn.coverage.missing["codes"] == learn.coverage.missing["labels"] == ["DIAGNOSIS//NEW"]
    assert f"{len(codes) - 1} of {len(codes)} codes" in str(learn.coverage) and learn.coverage.share_of_events < 1
    assert (~code_weights(learn.model).any(1)).nonzero().item() == codes.index("DIAGNOSIS//NEW")


def test_a_next_visit_model_starts_an_outcome_model(events, first):
    source, folder = first
    labels = events.groupby("subject_id", observed=True)["time"].max().rename("prediction_time").reset_index()
    learn = build_learner(dai.outcome_dls(events, labels.assign(boolean_value=labels.index % 2 == 0)), init=folder)
    assert all(map(torch.equal, learn.model.encoder.parameters(), source.model.encoder.parameters()))
    assert learn.coverage.known["labels"] == (0, 1)
    assert np.isfinite(fit(learn).history.table()["valid_loss"]).all()


def test_what_cannot_be_carried_over_is_refused(events, first):
    dls, folder = dai.next_visit_dls(events), first[1]
    for options, message in [
        ({"encoder": "retain"}, "pass --model gru"),
        ({"encoder": "paper"}, "pass --model gru"),
        ({"hidden_sizes": [8]}, "hidden_sizes"),
        ({"code_vectors": "skip-gram"}, "one of them"),
    ]:
        with pytest.raises(dai.InputError, match=message):
            build_learner(dls, init=folder, **options)
    respelled = events.assign(code=events["code"].astype(str).str.replace("DIAGNOSIS//", "DIAGNOSIS//X"))
    with pytest.raises(dai.InputError, match="spell them as it does"):
        build_learner(dai.next_visit_dls(respelled), init=folder)


def test_freeze_unfreeze_and_fine_tune(events, first):
    learn = build_learner(dai.next_visit_dls(events), init=first[1], tune_codes=False, metrics=[])
    before, heads = weights_of(learn), {name for name in learn.model.state_dict() if "head." in name}
    learn.freeze()
    assert changed(before, fit(learn)) == heads
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(1)
    assert changed(before, learn) == set(before) - {"embedding.codes.weight"}
    assert not changed(weights_of(first[0]), build_learner(first[0].dls, init=first[1])), "the first model is intact"


def test_the_papers_model_can_be_fine_tuned_too(first):
    source = build_learner(first[0].dls, encoder="paper", **SMALL)
    learn = build_learner(first[0].dls, encoder="paper", init=source, metrics=[])
    learn.freeze()
    assert changed(weights_of(source), fit(learn)) == {"W_output", "b_output", "W_time", "b_time"}
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(1, base_lr=1.0)
    assert "W_emb" in changed(weights_of(source), learn)


def with_column(events, purpose):
    fractions = hash_fractions(events["subject_id"].astype(str), purpose)
    return events.assign(split=np.select([fractions < 0.2, fractions < 0.4], ["test", "valid"], "train"))


@pytest.mark.parametrize("rule", [{"test": 0.4}, {"valid": 0.3}, {"calibration": 0.2}, None])
def test_those_who_trained_the_first_model_cannot_judge_the_second(events, first, rule):
    dls = dai.next_visit_dls(events if rule else with_column(events, b"other"), split=rule and dai.SplitRule(**rule))
    with pytest.raises(dai.InputError, match="may have shaped"):
        build_learner(dls, init=first[1])
    with pytest.raises(dai.InputError, match=r"\d', shaped"):
        build_learner(dls, init=first[0], new_patients=True)


def test_evaluate_asks_where_the_first_models_patients_cannot_be_told(events, tmp_path):
    by_column = with_column(events, b"first")
    dai.save_model(build_learner(dai.next_visit_dls(by_column), **SMALL), tmp_path / "first")
    assert build_learner(dai.next_visit_dls(by_column), init=tmp_path / "first").coverage
    others = events.assign(subject_id="other " + events["subject_id"].astype(str))
    with pytest.raises(dai.InputError, match="--new-patients"):
        build_learner(dai.next_visit_dls(others), init=tmp_path / "first")
    learn = build_learner(dai.next_visit_dls(others), init=tmp_path / "first", new_patients=True)
    dai.save_model(learn, tmp_path / "second")
    with pytest.raises(dai.InputError, match="cannot be told"):
        dai.evaluate(tmp_path / "second", events)
    with pytest.raises(dai.InputError, match="cannot be told"):
        build_learner(dai.next_visit_dls(events), init=tmp_path / "second")


def test_under_one_hash_rule_evaluate_still_knows_the_test_patients(events, first):
    dls = dai.next_visit_dls(events, split=dai.SplitRule(test=0.1))
    assert build_learner(dls, init=first[1]).as_model().task.split_rule == dai.SplitRule(test=0.1)


def test_skip_gram_reads_training_patients_only(events):
    table = with_column(events, b"split")
    full, alone = (
        code_weights(build_learner(dai.next_visit_dls(each), code_vectors="skip-gram", **SMALL).model)
        for each in (table, table.query("split == 'train'"))
    )
    assert full.equal(alone) and not full.equal(code_weights(build_learner(dai.next_visit_dls(table), **SMALL).model))


def test_your_own_vectors_are_matched_by_name(first):
    dls = first[0].dls
    codes = dls.task.layout.codes
    table = pd.DataFrame([[3.0, 0], [0, -3], [9, 9]], [codes[5], codes[2], "unused"])
    learn = build_learner(dls, code_vectors=table)
    assert code_weights(learn.model)[[5, 2]].sign().tolist() == [[1, 0], [0, -1]]
    assert learn.coverage.known == {"codes": (2, len(codes))}
    for wrong in ({"x": [1]}, {codes[0]: [1], codes[1]: [1, 2]}, {codes[0]: [np.nan]}, np.eye(3), "skipgram"):
        with pytest.raises(dai.InputError):
            build_learner(dls, code_vectors=wrong)


@pytest.mark.parametrize("name", ["uniform", "xavier", "kaiming", "orthogonal"])
def test_an_initialisation_redraws_the_matrices_and_keeps_the_biases(first, name):
    default, chosen = (build_learner(first[0].dls, initialisation=each, **SMALL) for each in (None, name))
    redrawn = changed(weights_of(default), chosen)
    assert "embedding.codes.weight" in redrawn and not any("bias" in each for each in redrawn)


def test_pretraining_beats_300_patients_alone(shared_data):
    from benchmarks.ablations import transfer_recalls

    recalls = transfer_recalls(seed=0, epochs=2, embedding_size=48, hidden_sizes=[48])
    assert recalls["pretrained, then tuned on 300"] > recalls["300 patients alone"] + 0.01
