"""An ordinary cohort table trains as it is, and is never misread."""

import zipfile
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import fitted_trees, ward
from sklearn.metrics import roc_auc_score

import doctorai as dai
from doctorai.cli import main
from doctorai.data.outcomes import outcome_cohort
from doctorai.data.storage import fingerprint
from doctorai.data.table.task import table_cohort


@cache
def study(n=300):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"Age": rng.integers(40, 90, n), "Sex": rng.choice(["F", "M"], n)})
    table["smoker"], table["ward"] = rng.choice(["yes", "no"], n), rng.choice(["A", "B", "C", None], n)
    table["Creatinine"] = np.where(rng.random(n) < 0.1, np.nan, rng.normal(1.2, 0.3, n).round(2))
    table["op_time"], table["SOFA"] = rng.integers(20, 200, n), table["Age"] // 10 + rng.integers(3, size=n)
    return table.assign(died=np.where(rng.random(n) < (table["Age"] - 35) / 70, "yes", "no"))


@cache
def model():
    return fitted_trees(table_cohort(study(), "died")).as_model()


def test_each_column_is_read_as_its_kind_or_left_out_with_the_reason():
    n = len(study())
    table = study().assign(
        name=[f"Patient Number {i}" for i in range(n)],
        account=np.random.default_rng(0).permutation(n) + 5000,
        admitted=pd.date_range("2020-01-01", periods=n),
        futime=np.arange(n) % 97,
        site="one",
        discharge_code=np.arange(n) % 4,
        bmi=["unknown" if i % 50 == 0 else f"{20 + i % 15}" for i in range(n)],
        event=np.arange(n) % 7,
    )
    cohort = table_cohort(table, "DIED", ignore=["sofa"])
    kinds = {name: how.get("kind", "out") for name, how in cohort.task.columns.kinds.items()}
    assert kinds == {
        **dict.fromkeys(["Age", "Creatinine", "op_time", "bmi", "event"], "number"),
        **dict.fromkeys(["Sex", "ward", "discharge_code"], "category"),
        **dict.fromkeys(["name", "account", "admitted", "futime", "site"], "out"),
        "smoker": "yes/no",
    }
    assert "free text): name" in repr(cohort) and "Patient Number" not in str(cohort.task)
    train = cohort["train"]
    inputs, own = (
        pd.DataFrame(train.per_sample["static"], columns=cohort.task.layout.static),
        table.iloc[train.about["row"]],
    )
    np.testing.assert_array_equal(inputs["Sex = F"], own["Sex"] == "F")
    np.testing.assert_array_equal(inputs["ward = (empty)"], own["ward"].isna())
    np.testing.assert_allclose(inputs["bmi"], pd.to_numeric(own["bmi"], errors="coerce"))
    np.testing.assert_array_equal(train.targets["outcome"], own["died"] == "yes")


WRITERS = {
    "r.csv": lambda table, file: table.to_csv(file, na_rep="NA", index_label="", quoting=2),
    "german.csv": lambda table, file: table.to_csv(file, sep=";", decimal=",", index=False),
    "sas.tsv": lambda table, file: table.to_csv(file, sep="\t", na_rep=".", index=False),
    "title.csv": lambda table, file: file.write_text("Our study\n\n" + table.to_csv(index=False) + ",,,,,,,\n"),
    "study.xlsx": lambda table, file: table.to_excel(file, index=False, startrow=2),
    "study.parquet": lambda table, file: table.assign(died=table["died"] == "yes").to_parquet(file),
}


@pytest.mark.parametrize("name", WRITERS)
def test_however_it_is_saved_it_gives_the_same_cohort_and_predictions(name, tmp_path):
    WRITERS[name](study(), file := tmp_path / name)
    assert fingerprint(table_cohort(file, "died")) == fingerprint(table_cohort(study(), "died"))
    pd.testing.assert_frame_equal(model().predict(file), model().predict(study()))


def test_predictions_follow_the_table_whatever_its_columns_order_and_new_categories():
    expected = model().predict(study())["probability"]
    new = study().drop(columns="died").iloc[::-1, ::-1].rename(columns=str.upper).assign(SEX=study()["Sex"].str.lower())
    np.testing.assert_array_equal(model().predict(new)["probability"], expected[::-1])
    assert model().predict(study()[:1].assign(ward="a new one"))["probability"].between(0, 1).all()
    for change, message in [
        ({"Sex": study()["Sex"].map({"F": "Female", "M": "Male"})}, "spell them alike"),
        ({"Age": None}, "no value in column 'Age'"),
        ({"smoker": "sometimes"}, "was yes or no"),
    ]:
        with pytest.raises(dai.InputError, match=message):
            model().predict(study().assign(**change))
    with pytest.raises(dai.InputError, match="no column 'Age'"):
        model().predict(study().drop(columns="Age"))


def test_repeated_ids_stay_in_one_split_and_are_no_predictor():
    cohort = table_cohort(study().assign(patient_nbr=np.arange(300) // 3), "died")
    ids = [set(samples.about["subject_id"]) for samples in cohort.splits.values()]
    assert sum(map(len, ids)) == 100 and cohort.table()["predictions"].sum() == 300
    assert "patient_nbr" not in cohort.task.layout.static


def test_without_ids_only_the_very_same_table_is_known():
    assert dai.evaluate(model(), study(), log=len).patients == len(table_cohort(study(), "died")["test"])
    with pytest.raises(dai.InputError, match="--split all"):
        dai.evaluate(model(), study()[::-1])
    assert dai.evaluate(model(), study()[::-1], split="all", log=len).patients == 300


def test_the_outcome_is_read_or_asked_about():
    table = study().drop(columns="died").assign(status=np.arange(300) % 2 + 1, days=np.arange(300) + 1.0)
    assert table_cohort(table, "status=2").table()["cases"].sum() == 150
    with pytest.raises(dai.InputError, match="--outcome 'status=2'"):
        table_cohort(table, "status", duration="days")
    train = table_cohort(table, "status=2", duration="days", duration_unit="years")["train"]
    np.testing.assert_allclose(train.targets["follow_up"], (train.about["row"] + 1) * 365.25)
    assert train.targets["onsets"].nnz == (train.about["row"] % 2).sum()
    cohort = table_cohort(study().assign(died=study()["died"].mask(study().index < 7)), "died")
    assert cohort.left_out == {"no outcome": 7} and table_cohort(study(), "Creatinine").task.mode == "regression"


def test_scores_are_set_beside_the_model_and_kept_out_of_it():
    table = study().assign(GCS=20 - study()["SOFA"])
    cohort = table_cohort(table, "died", compare=["sofa", "GCS"], subgroups=["ward"])
    assert not {"SOFA", "GCS"} & set(cohort.task.layout.static)
    trees = fitted_trees(cohort)
    found, own = dai.compare({"trees": trees}), table.iloc[cohort["test"].about["row"]]
    for name in ("sofa", "GCS"):  # The second is lower for the worse off
        assert found.loc[(name, "auroc"), "value"] == pytest.approx(roc_auc_score(own["died"] == "yes", own["SOFA"]))
    assert found.xs("auroc", level="metric")["difference"].notna().sum() >= 2
    assert set(trees.predictions().attributes) == {"ward", "Age", "Sex"}


def test_a_score_among_the_events_is_its_last_value_by_then():
    events, labels = ward()
    cohort = outcome_cohort(events, labels["binary"], compare="pulse")
    assert cohort.task.layout.variables == ["sodium"]
    known = events[(events["code"] == "pulse") & (events["time"] <= labels["binary"]["prediction_time"][0])]
    last = known.sort_values(["time", "numeric_value"]).groupby("subject_id")["numeric_value"].last()
    about = cohort["test"].about
    np.testing.assert_allclose(about["score: pulse"], last.reindex(about["subject_id"]), rtol=1e-6)


def test_a_label_table_gets_the_same_reading(tmp_path, capsys):
    study().assign(MRN=range(300)).to_csv(file := tmp_path / "labels.csv", index=False)
    named = ["--column", "subject_id=MRN", "--column", "boolean_value=died", "--features", "sex,smoker,op_time"]
    assert main(["train", "--labels", str(file), *named, "--model", "xgboost", "--out", str(tmp_path / "m")]) == 0
    assert "Read as category: sex" in capsys.readouterr().out
    assert list(dai.load_model(tmp_path / "m").predict(None, file)["subject_id"][:2]) == ["0", "1"]
    numbered = outcome_cohort(None, study().rename(columns={"died": "boolean_value"}), features=["Sex"])
    assert numbered.table()["patients"].sum() == 300


def test_uci_readmission_is_its_own_column_and_never_input(shared_data, tmp_path):
    with zipfile.ZipFile(next((shared_data / "uci-diabetes-130").glob("*.zip"))) as archive:
        file = archive.open(next(name for name in archive.namelist() if name.endswith("diabetic_data.csv")))
        raw = pd.read_csv(file, dtype=str, keep_default_na=False, nrows=2000)
    raw.to_csv(tmp_path / "diabetic_data.csv", index=False)
    cohort = outcome_cohort(tmp_path, "readmission")
    at_risk = raw[~raw["discharge_disposition_id"].isin(["11", "13", "14", "19", "20", "21"])]
    assert cohort.table()[["predictions", "cases"]].sum().tolist() == [
        len(at_risk),
        (at_risk["readmitted"] == "<30").sum(),
    ]
    assert not any("READMITTED" in code for code in cohort.task.layout.known_codes)
    raw.drop(columns="readmitted").to_csv(tmp_path / "diabetic_data.csv", index=False)
    answers = fitted_trees(cohort).predict(tmp_path)
    assert len(answers) == 2000 and answers["probability"].notna().sum() >= len(at_risk)


def test_a_sheet_that_lists_the_variables_is_passed_over(tmp_path):
    with pd.ExcelWriter(file := tmp_path / "study.xlsx") as book:
        pd.DataFrame({"variable": study().columns, "meaning": "as named"}).to_excel(book, sheet_name="Key", index=False)
        study().to_excel(book, sheet_name="Data", index=False)
    cohort = table_cohort(file, "died")
    assert cohort.table()["predictions"].sum() == 300 and "Key" in " ".join(cohort.account.unread)


@pytest.mark.parametrize("name", ["Hospital Number", "NHS no.", "chartID"])
def test_a_repeated_id_is_found_by_any_usual_name_even_beside_one_for_each_row(name):
    table = study().assign(record_id=range(300), **{name: [f"H{i // 4:04}" for i in range(300)]})
    cohort = table_cohort(table, "died")
    assert cohort.table()["patients"].sum() == 75 and "record_id" not in cohort.task.layout.static


@pytest.mark.parametrize(("outcome", "values"), [("died=Dead", ["Dead", "Alive", "Unknown"]), ("died", [1, 0, 9])])
def test_an_unknown_outcome_is_no_survival(outcome, values):
    cohort = table_cohort(study().assign(died=values * 100), outcome)
    assert (
        cohort.table()[["predictions", "cases"]].sum().tolist() == [200, 100] and cohort.left_out["no outcome"] == 100
    )


def test_stand_ins_are_missing_and_limits_are_numbers():
    ages = study()["Age"].astype(str).mask(study().index % 10 == 0, "999").mask(study().index % 10 == 1, "90+")
    cohort = table_cohort(study().assign(Age=ages.mask(study().index % 10 == 2, "<40")), "died")
    train = cohort["train"]
    found = pd.Series(train.per_sample["static"][:, cohort.task.layout.static.index("Age")], train.about["row"] % 10)
    assert found[0].isna().all() and (found[1] == 90).all() and (found[2] == 40).all() and found[3].notna().all()


def test_scoring_all_of_the_training_table_gets_a_caution():
    table = study().assign(MRN=range(300), split=["train", "train", "valid", "test"] * 75)
    found = dai.evaluate(fitted_trees(table_cohort(table, "died")).as_model(), table, split="all", log=len)
    assert any("trained on these patients" in caution for caution in found.verdict.cautions)


def test_a_column_named_like_a_unit_can_be_ignored():
    assert "days" not in table_cohort(study().assign(days=np.arange(300) % 9), "died", ignore="days").task.layout.static
