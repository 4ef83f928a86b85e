"""FHIR reads the same however it is stored or linked, dates each event when it was known, and loses nothing unsaid."""

import bz2
import gzip
import json
import random
import shutil
import uuid
from base64 import b64encode
from collections import Counter
from urllib.parse import quote

import pandas as pd
import pytest

import doctorai as dai
from doctorai.cli import main
from doctorai.data.events.timeline import Timeline
from doctorai.data.questions.stays import hospital_stays, known_outcomes, starts_in_icu
from doctorai.errors import InputError
from doctorai.sources.cells.conventions import Conventions
from doctorai.sources.fhir import export
from doctorai.sources.read import available_kinds, read_events

ICD, LOINC, SNOMED = "http://hl7.org/fhir/sid/icd-10-cm", "http://loinc.org", "http://snomed.info/sct"
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"
ASSERTED = "http://hl7.org/fhir/StructureDefinition/condition-assertedDate"
START, END = "2021-03-01T08:00:00Z", "2021-03-05T12:00:00Z"
ANN = {"resourceType": "Patient", "id": "ann", "gender": "female", "birthDate": "1950-03-01"}
IN_STAY = {"encounter": {"reference": "Encounter/stay"}}


def coded(code, system=ICD, display=None):
    return {"coding": [{"system": system, "code": code, "display": display}]}


def resource(kind, id_, patient="ann", **elements):
    return {"resourceType": kind, "id": id_, "subject": {"reference": f"Patient/{patient}"}, **elements}


def encounter(id_="stay", setting="IMP", start=START, end=END, **elements):
    about = {"class": {"code": setting}, "status": "finished", "period": {"start": start, "end": end}}
    return resource("Encounter", id_, **about | elements)


def condition(code="I10", id_=None, **elements):
    return resource("Condition", id_ or code, code=coded(code), **elements)


def observation(id_="o", code="1-1", **elements):
    return resource("Observation", id_, **{"code": coded(code, LOINC), "effectiveDateTime": START} | elements)


def attached(text, content_type="text/plain", charset="utf-8"):
    return {"contentType": content_type, "data": b64encode(text.encode(charset)).decode()}


def document(*attachments, id_="d", code="11506-3", **elements):
    about = {"type": coded(code, LOINC), "date": START, "content": [{"attachment": each} for each in attachments]}
    return resource("DocumentReference", id_, **about | elements)


def ndjson(resources):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in resources).encode()


def bundle(resources, url=lambda each: None):
    return {"resourceType": "Bundle", "entry": [{"fullUrl": url(each), "resource": each} for each in resources]}


@pytest.fixture
def read(tmp_path):
    def events_of(*resources, patient=ANN, **options):
        (tmp_path / "export.ndjson").write_bytes(ndjson([patient, *resources]))
        return read_events(tmp_path / "export.ndjson", kinds="all", **options)

    return events_of


def times(events, start=""):
    chosen = events[events.code.str.startswith(start)]
    return sorted(zip(chosen.code, chosen.time.dt.strftime("%Y-%m-%d %H:%M").fillna(""), strict=True))


def reasons(events):
    return {reason.partition(": ")[2]: count for reason, count in events.attrs["left_out"].items()}


def rows(events):
    return sorted(map(tuple, events.astype(str).fillna("").to_numpy()))


def population(seed, patients=5):
    "For each patient, a list of resources of every kind."
    chance = random.Random(seed)

    def made(kind, **elements):
        id_ = str(uuid.UUID(int=chance.getrandbits(128)))
        identifier = [{"system": f"https://example.org/{kind}", "value": f"n{id_[:13]}"}]
        found.append({"resourceType": kind, "id": id_, "identifier": identifier, **elements})
        return {"reference": f"{kind}/{id_}"}

    def time(hours=0):
        return (start + pd.Timedelta(hours=hours)).isoformat()

    for _ in range(patients):
        found, start = [], pd.Timestamp("2015-01-01T09:10-05:00")
        who = made("Patient", gender=chance.choice(["male", "female"]), birthDate=str(chance.randint(1930, 1980)))
        for _ in range(chance.randint(2, 4)):
            start += pd.Timedelta(days=chance.randint(12, 60))
            period = {"start": time(), "end": time(chance.choice([50, 120]))}
            stay = made("Encounter", subject=who, period=period, **{"class": {"code": "IMP"}})
            period = {"start": time(1), "end": time(40)}
            icu = made("Encounter", subject=who, partOf=stay, period=period, type=[coded("305351004", SNOMED)])
            about = {"subject": who, "encounter": chance.choice([stay, icu])}
            for code in chance.sample(["I10", "I50.9", "E11.9", "N18.3", "J18.9"], 3):
                made("Condition", **about, code=coded(code), onsetDateTime=chance.choice(["2009", "2010-02", time()]))
            made("Procedure", **about, code=coded("1", SNOMED), status=chance.choice(["completed", "not-done"]))
            drug = made("Medication", code=coded(str(chance.randrange(3)), RXNORM))
            made("MedicationRequest", **about, medicationReference=drug, authoredOn=time(2))
            value = {"code": coded("1-1", LOINC), "valueQuantity": {"value": chance.random(), "unit": "µg"}}
            result = made("Observation", **about, **value, effectiveDateTime=time(2))
            report = {"result": [result], "issued": time(5), "presentedForm": [attached("Fièvre.")]}
            made("DiagnosticReport", **about, **report)
        yield found


def relinked(value, spell):
    if isinstance(value, dict):
        return spell(value["reference"]) if "reference" in value else {k: relinked(v, spell) for k, v in value.items()}
    return [relinked(each, spell) for each in value] if isinstance(value, list) else value


def spellings(reference):
    kind, id_ = reference.split("/")
    system, value = f"https://example.org/{kind}", f"n{id_[:13]}"
    texts = [reference, f"https://example.org/r4/{reference}", f"{reference}/_history/3", f"urn:uuid:{id_}"]
    texts += [f"{kind}?identifier={quote(f'{system}|{value}')}", f"{kind}?identifier={value}", f"{kind}?_id={id_}"]
    return [*({"reference": text} for text in texts), {"identifier": {"system": system, "value": value}}]


def forms(patients, chance):
    "Ways to store the same resources, each as the contents of some files."
    flat = [each for patient in patients for each in patient]
    mixed = chance.sample(flat, len(flat))
    yield {f"{n}.ndjson.gz": gzip.compress(ndjson(mixed[n::3])) for n in range(3)}
    yield {"all.jsonl.bz2": bz2.compress(ndjson(mixed))}
    yield {"all.json": b"\xef\xbb\xbf\r\n" + ndjson(mixed).replace(b"\n", b"\r\n\r\n").rstrip()}
    yield {"list.json": json.dumps(mixed, indent=1).encode()}
    yield {"bundles.ndjson": ndjson(map(bundle, patients))}
    yield {"nested.json": json.dumps(bundle(map(bundle, patients)), sort_keys=True).encode()}
    yield {f"{n}.json": json.dumps(each, indent=2).encode() for n, each in enumerate(flat)}
    yield {"all.ndjson": ndjson(relinked(mixed, lambda text: chance.choice(spellings(text))))}
    for url in (lambda id_: f"urn:uuid:{id_[::-1]}", lambda id_: f"resource:{id_[:8]}"):
        linked = relinked(patients, lambda text, url=url: {"reference": url(text.split("/")[1])})
        bundles = [bundle(patient, lambda each, url=url: url(each["id"])) for patient in linked]
        yield {f"{n}.json": json.dumps(each, indent=4).encode() for n, each in enumerate(bundles)}
    posted = bundle(relinked(mixed, lambda text: spellings(text)[3]), lambda each: f"urn:uuid:{each['id']}")
    for entry in posted["entry"]:
        del entry["resource"]["id"]
    yield {"transaction.json": json.dumps(posted).encode()}


@pytest.mark.parametrize("seed", range(3))
def test_every_way_to_store_and_link_resources_reads_alike(tmp_path, monkeypatch, seed):
    patients, chance = list(population(seed)), random.Random(seed)
    (tmp_path / "plain.ndjson").write_bytes(ndjson(each for patient in patients for each in patient))
    expected = read_events(tmp_path / "plain.ndjson", kinds="all")
    assert set(reasons(expected)) == {"its status is not-done", "no event, but used to look things up"}
    monkeypatch.setattr(export, "CHUNK_BYTES", 20_000)
    for number, files in enumerate(forms(patients, chance)):
        (folder := tmp_path / str(number)).mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        events = read_events(folder if len(files) > 1 else folder / name, kinds="all")
        assert rows(events) == rows(expected) and events.attrs == expected.attrs, number
    twice = read_events(tmp_path / "[045]", kinds="all")
    assert rows(twice) == rows(expected) and twice.attrs["rows_read"] == 3 * expected.attrs["rows_read"]


def test_a_patient_reads_alone_as_among_others(read):
    patients = list(population(0))
    patients[0].append(condition(patient=patients[0][0]["id"], recordedDate="2019-07-01"))
    patients[1].append(observation(effectiveDateTime="2019-01-01T10:00:00-08:00", valueInteger=1))
    events = read(*(each for patient in patients for each in patient))
    alone = read(*patients[0][1:], patient=patients[0][0], conventions=Conventions.of(events))
    assert rows(alone) == rows(events[events.subject_id == patients[0][0]["id"]])


def test_bundles_may_number_their_resources_alike(tmp_path):
    for name, code, year in [("ann", "I10", 2020), ("bo", "E11", 2021)]:
        visit = encounter("1", "AMB", f"{year}-01-01T08:00:00Z", f"{year}-01-01T09:00:00Z", patient=name)
        about = {"patient": name, "encounter": {"reference": "Encounter/1"}}
        drug = {"resourceType": "Medication", "id": "1", "code": {"text": f"for {code}"}}
        order = resource("MedicationRequest", "1", **about, medicationReference={"reference": "Medication/1"})
        resources = [ANN | {"id": name}, visit, condition(code, "1", **about), drug, order]
        (tmp_path / f"{name}.json").write_text(json.dumps(bundle(resources)))
    events = read_events(tmp_path, kinds="all")
    assert times(events[events.subject_id == "bo"].dropna(subset="visit_id")) == [
        ("DIAGNOSIS//ICD//10//E11", "2021-01-01 09:00"),
        ("MEDICATION//for E11", "2021-01-01 09:00"),
    ]
    assert events.visit_id.count() == 4
    (tmp_path / "other.json").write_text(json.dumps(ANN | {"birthDate": "1987-06-05"}))
    with pytest.raises(InputError, match=r"other\.json.*another patient"):
        read_events(tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_the_latest_version_is_read(read, order):
    def version(code, id_, patient="ann", **meta):
        return condition(code, id_, patient=patient, recordedDate=START, meta=meta)

    wrong = {"verificationStatus": coded("entered-in-error", None)}
    resources = [
        *(version("A1", "a", versionId="9"), version("A2", "a", versionId="10")),
        *(
            version("B1", "b", lastUpdated="2022-01-01T12:00:00+05:00"),
            version("B2", "b", lastUpdated="2022-01-01T08:00:00Z"),
        ),
        *(version("C1", "c"), version("C1", "c") | wrong),
        *(version("D1", "d", "bo", versionId="1"), version("D2", "d", versionId="2")),
        *(
            version("E1", "e"),
            {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": "Condition/e"}}]},
        ),
        *(encounter(status="in-progress", end=None), encounter()),
    ]
    events = read(*resources[::order])
    assert [code[-2:] for code, _ in times(events, "DIAG")] == ["A2", "B2", "D2"]
    assert len(times(events, "HOSPITAL")) == 2
    assert reasons(events)["deleted"] == reasons(events)["its status is entered-in-error"] == 1


EARLY, LATE, LOADED = "2021-03-01T09:00:00Z", "2021-03-04T10:00:00Z", "2024-01-01T03:00:00Z"


def result(value, status="final", updated=None, **elements):
    about = {"valueInteger": value, "status": status, "issued": EARLY, "meta": {"lastUpdated": updated}}
    return observation(**about | IN_STAY | elements)


def values(events):
    found = events.dropna(subset="numeric_value")
    return sorted(zip(found.time.dt.day, found.numeric_value, strict=True))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "versions, expected",
    [
        ([result(1, "final", LATE)], [(1, 1)]),
        ([result(9, "amended", LATE)], [(4, 9)]),
        ([result(9, "corrected", LATE, issued=None)], [(4, 9)]),
        ([result(9, "corrected", issued=None)], [(5, 9)]),
        ([result(9, "corrected", issued=LATE)], [(4, 9)]),
        ([result(9, "amended", LOADED)], [(5, 9)]),
        ([result(1, "final", LOADED)], [(1, 1)]),
        ([result(1, "final", EARLY), result(9, "amended", LATE)], [(1, 1), (4, 9)]),
        ([result(1, "preliminary", EARLY), result(9, "final", LATE)], [(1, 1), (4, 9)]),
        ([result(1), result(9, "amended", issued=LATE)], [(1, 1), (4, 9)]),
        ([result(1, "final", LOADED), result(9, "amended", LOADED)], [(1, 1), (5, 9)]),
        ([result(1, "final", EARLY), result(1, "final", EARLY), result(1, "amended", LATE)], [(1, 1)]),
        ([result(1, "final", EARLY), result(2, "amended", START.replace("01T", "02T")), result(1, "amended", LATE)],
         [(1, 1), (2, 2), (4, 1)]),
        ([result(1, "final", EARLY), result(1, "entered-in-error", LATE)], []),
        ([result(1, "entered-in-error", EARLY), result(9, "amended", LATE)], [(4, 9)]),
    ],
)  # fmt: skip
def test_each_version_of_a_result_counts_from_when_it_was_known(read, versions, expected, order):
    assert values(read(encounter(meta={"lastUpdated": LOADED}), *versions[::order])) == expected


def test_an_amended_note_waits_and_a_load_dates_no_condition(read):
    events = read(
        encounter(meta={"lastUpdated": LOADED}),
        document(attached("Addendum"), docStatus="amended", meta={"lastUpdated": LATE}),
        condition(onsetDateTime="2009", meta={"lastUpdated": LOADED}),
    )
    assert [time for _, time in times(events, ("DIAG", "NOTE"))] == ["2009-12-31 23:59", "2021-03-04 10:00"]


def test_a_note_is_known_when_signed(read):
    url = "http://hl7.org/fhir/us/core/StructureDefinition/us-core-authentication-time"
    events = read(document(attached("Signed"), authenticator={"extension": [{"url": url, "valueDateTime": LATE}]}))
    assert times(events, "NOTE") == [("NOTE//LOINC//11506-3", "2021-03-04 10:00")]


def test_a_test_that_was_often_overwritten_waits_for_everybody(read):
    def stay(n):
        lactate = result(9, "amended", LATE) if n < 30 else result(1, "final", EARLY)
        sodium = result(140, "amended" if n == 0 else "final", LATE if n == 0 else EARLY, id_="s", code="2-2")
        resources = encounter(meta={"lastUpdated": LATE}), lactate, sodium
        return [each | {"subject": {"reference": f"Patient/{n}"}} for each in resources]

    events = read(*(each for n in range(100) for each in stay(n)))
    assert values(events) == [(1, 140)] * 99 + [(4, 140)] + [(5, 1)] * 70 + [(5, 9)] * 30
    assert values(read(*stay(50), conventions=Conventions.of(events))) == [(1, 140), (5, 1)]


@pytest.mark.parametrize(
    "disposition, facts, ending",
    [
        ({"text": "Morgue"}, {}, "//DIED"),
        ({"text": "Organ Donor"}, {"deceasedBoolean": True}, "//DIED"),
        (coded("20", "urn:local"), {"deceasedBoolean": True}, "//DIED"),
        (coded("20", "urn:local"), {"deceasedBoolean": False}, ""),
        (coded("20", "urn:local"), {}, "//UNKNOWN OUTCOME"),
        ({"text": "Other"}, {"deceasedBoolean": True}, "//UNKNOWN OUTCOME"),
        (None, {"deceasedDateTime": "2021-03"}, "//UNKNOWN OUTCOME"),
        ({"text": "Home"}, {"deceasedBoolean": True}, ""),
    ],
)
def test_an_undated_death_is_no_survival(read, disposition, facts, ending):
    earlier = encounter("earlier", start="2020-01-01T08:00:00Z", end="2020-01-09T08:00:00Z")
    events = read(earlier, encounter(hospitalization={"dischargeDisposition": disposition}), patient=ANN | facts)
    assert [code for code, _ in times(events, "HOSPITAL_D")] == ["HOSPITAL_DISCHARGE", f"HOSPITAL_DISCHARGE{ending}"]
    timeline, is_unknown = Timeline(events), "UNKNOWN" in ending
    for task, lost in [("mortality", is_unknown), ("los-3", 0)]:
        left_out = Counter()
        assert len(known_outcomes(hospital_stays(timeline), task, left_out)) == 2 - lost == 2 - left_out.total()
    summary = str(dai.describe_events(events))
    assert ("Dated deaths" in summary) == ("deceasedDateTime" in facts)
    assert ("Deaths without a date: 1." in summary) == facts.get("deceasedBoolean", False)


def test_an_unknown_class_is_named(read):
    events = read(encounter() | {"class": {"code": "3", "display": "Hospital Encounter"}})
    with pytest.raises(InputError, match=r"class 'Hospital Encounter' is not known.*set its class\.code to IMP"):
        starts_in_icu(Timeline(events), "mortality")


def test_a_merged_patient_is_one_subject(read):
    old = ANN | {"id": "old", "link": [{"type": "replaced-by", "other": {"reference": "Patient/ann"}}]}
    events = read(old, condition(patient="old", recordedDate=START))
    assert set(events.subject_id) == {"ann"} and len(events) == 3


def test_a_subject_that_is_no_patient_or_unclear_is_counted(read):
    twins = [ANN | {"id": id_, "identifier": [{"value": "7"}]} for id_ in ("b", "c")]
    subjects = [{"reference": "Group/ann"}, {"identifier": {"value": "7"}}, {"display": "Ann"}, None]
    events = read(
        *twins, *(condition(f"I1{n}", recordedDate=START) | {"subject": each} for n, each in enumerate(subjects))
    )
    assert reasons(events) == {"its subject is no patient, or cannot be told": 4}


@pytest.mark.parametrize(
    "elements, known",
    [
        ({"onsetDateTime": "2009", "recordedDate": "2020-06-01T10:00:00+02:00"}, "2020-06-01 08:00"),
        ({"recordedDate": "2020-06-01", "abatementDateTime": "2023-01-01"}, "2020-06-01 23:59"),
        ({"recordedDate": "2020-02"}, "2020-02-29 23:59"),
        ({"recordedDate": "2019"}, "2019-12-31 23:59"),
        ({"recordedDate": "2020-06-01T00:00:00+02:00"}, "2020-06-01 21:59"),
        ({"recordedDate": "2020-06-01", "onsetDateTime": "2020"}, "2020-06-01 23:59"),
        ({"recordedDate": "2016-12-31T23:59:60.123456789Z"}, "2016-12-31 23:59"),
        ({"onsetPeriod": {"start": "2018", "end": "2019-04"}}, "2019-04-30 23:59"),
        ({"onsetDateTime": "2009", **IN_STAY}, "2021-03-05 12:00"),
        ({"onsetDateTime": "2021", **IN_STAY}, "2021-03-05 12:00"),
        ({"recordedDate": START, **IN_STAY}, "2021-03-05 12:00"),
        ({"recordedDate": "2021-03-05", **IN_STAY}, "2021-03-05 12:00"),
        ({"recordedDate": "2021-03", **IN_STAY}, "2021-03-31 23:59"),
        ({"recordedDate": "2021-03-09T10:00:00Z", **IN_STAY}, "2021-03-09 10:00"),
        ({"recordedDate": "0001-01-01", **IN_STAY}, "2021-03-05 12:00"),
        ({"recordedDate": "2021-03-01T06:00:00Z"}, "2021-03-05 12:00"),
        ({"onsetDateTime": "2009", "id": "listed"}, "2021-03-05 12:00"),
        (
            {"encounter": {"reference": "#e"}, "contained": [encounter("e", end="2021-04-01T10:00:00Z")]},
            "2021-04-01 10:00",
        ),
        ({"recordedDate": "2020-06-01", "encounter": {"reference": "Encounter/gone"}}, "2020-06-01 23:59"),
        ({"onsetDateTime": "2009", "encounter": {"reference": "Encounter/gone"}}, "dated by an encounter that is not"),
        ({"recordedDate": "9999-12-31"}, "a stand-in date"),
        ({"onsetDateTime": "2009", "meta": {"lastUpdated": "2020-06-01T10:00:00Z"}}, "2020-06-01 10:00"),
        (
            {"onsetDateTime": "2009", "extension": [{"url": ASSERTED, "valueDateTime": "2020-06-01"}]},
            "2020-06-01 23:59",
        ),
        ({"verificationStatus": {"text": "Entered in Error"}, **IN_STAY}, "its status is entered-in-error"),
        ({"verificationStatus": coded("differential", None), **IN_STAY}, "its status is differential"),
        ({"onsetAge": {"value": 40}}, "no time"),
        ({"verificationStatus": coded("refuted", None), **IN_STAY}, "its status is refuted"),
        ({"modifierExtension": [{"url": "negated"}], **IN_STAY}, "a modifier extension"),
        ({"code": coded("419099009", SNOMED), **IN_STAY}, "tells of the patient's death"),
    ],
)
def test_a_condition_is_known_when_recorded_and_its_stay_is_over(read, elements, known):
    events = read(encounter(diagnosis=[{"condition": {"reference": "Condition/listed"}}]), condition() | elements)
    [found] = [*(time for _, time in times(events, "DIAG")), *reasons(events)]
    assert found.startswith(known)


def test_an_open_stay_has_no_discharge_billing_codes_or_summary(read):
    summary = document(attached("Died."), code="18842-5", context={"encounter": [IN_STAY["encounter"]]})
    coded_in_it = [condition(**IN_STAY, recordedDate=START), condition("E11", recordedDate="2021-03-02"), summary]
    events = read(encounter(status="in-progress"), observation(valueInteger=1, **IN_STAY), *coded_in_it)
    assert set(events.code[events.visit_id == "stay"]) == {"HOSPITAL_ADMISSION", "LAB//LOINC//1-1//UNK"}
    assert set(reasons(events)) == {"known only at the end of a stay that has none"}
    assert sum(events.attrs["left_out"].values()) == 3


def test_zones_and_midnights(read):
    def lab(n, code, time):
        return observation(f"{code}{n}", code, effectiveDateTime=time, valueInteger=1)

    hourly = [lab(hour, "hourly", f"2021-03-01T{hour:02}:00:00-05:00") for hour in range(24)]
    daily = [lab(day, "daily", f"2021-03-0{day}T00:00:00-05:00") for day in (1, 2)]
    events = read(*hourly, *daily, lab(0, "dated", "2021-03-01"))
    assert times(events, "LAB//LOINC//hourly")[0][1] == "2021-03-01 05:00" and events.attrs["zoned"]
    assert [time for _, time in times(events, "LAB//LOINC//da")] == [f"2021-03-0{day} 04:59" for day in (2, 3, 2)]
    assert set(rows(read(hourly[0], daily[0], conventions=Conventions.of(events)))) < set(rows(events))
    assert not read(lab(0, "local", "2021-03-01T10:00:00")).attrs["zoned"]
    with pytest.raises(InputError, match="give a zone to all"):
        read(lab(0, "local", "2021-03-01T10:00:00"), *daily)


@pytest.mark.parametrize(
    "disposition, death, died",
    [
        (coded("exp", "http://terminology.hl7.org/CodeSystem/discharge-disposition"), None, True),
        (coded("20", "https://www.nubc.org/CodeSystem/PatDischargeStatus"), None, True),
        (coded("01", "http://www.nubc.org/patient-discharge"), "2021-03-05", False),
        ({"text": "Home"}, "2021-03-05", False),
        (coded("X7", "https://example.org"), "2021-03-05", True),
        (None, "2021-03-05", True),
        (None, "2021-03-06", False),
        (None, "2021-04", False),
    ],
)
def test_the_discharges_own_mark_decides_a_death(read, disposition, death, died):
    stay = encounter(hospitalization={"dischargeDisposition": disposition})
    events = read(stay, patient=ANN | {"deceasedDateTime": death})
    assert times(events, "HOSPITAL_D") == [("HOSPITAL_DISCHARGE" + "//DIED" * died, "2021-03-05 12:00")]


def test_a_patients_facts(read):
    race = [{"url": "us-core-race", "extension": [{"url": "ombCategory", "valueCoding": {"code": "2054-5"}}]}]
    events = read(patient=ANN | {"birthDate": "1950-06", "deceasedBoolean": True, "extension": race})
    assert times(events) == [
        ("GENDER//F", ""),
        ("MEDS_BIRTH", "1950-06-01 00:00"),
        ("MEDS_DEATH", ""),
        ("RACE//BLACK", ""),
    ]
    assert times(read(patient=ANN | {"birthDate": "1900-01-01", "deceasedBoolean": False})) == [("GENDER//F", "")]


def test_which_encounters_are_stays(read):
    def place(name, first, last):
        period = {"start": f"2021-03-0{first}T10:00:00Z", "end": f"2021-03-0{last}T10:00:00Z"}
        return {"location": {"reference": f"Location/{name}"}, "period": period}

    units = [{"resourceType": "Location", "id": "a", "type": [coded("ICU", None)]}]
    units += [
        {"resourceType": "Location", "id": id_, "name": name} for id_, name in [("b", "SICU"), ("c", "ICU step-down")]
    ]
    events = read(
        *units,
        encounter(location=[place("a", 1, 2), place("b", 2, 3), place("c", 3, 4), {"location": {"display": "ICU"}}]),
        encounter("ward", end="2021-03-02T08:00:00Z", partOf=IN_STAY["encounter"]),
        condition(encounter={"reference": "Encounter/ward"}),
        encounter("before", "EMER", "2021-02-27T08:00:00Z", "2021-03-01T07:00:00Z"),
        encounter("overnight", "EMER", "2021-05-01", "2021-05-02"),
        encounter("watched", "OBSENC", "2021-06-01T08:00:00Z", "2021-06-02T09:00:00Z"),
        encounter("cancelled", status="cancelled"),
    )
    assert set(events.visit_id.dropna()) == {"stay", "watched"}
    assert times(events[events.visit_id == "stay"]) == [
        ("DIAGNOSIS//ICD//10//I10", "2021-03-05 12:00"),
        ("HOSPITAL_ADMISSION", "2021-03-01 08:00"),
        ("HOSPITAL_DISCHARGE", "2021-03-05 12:00"),
        ("ICU_ADMISSION", "2021-03-01 10:00"),
        ("ICU_DISCHARGE", "2021-03-03 10:00"),
    ]


def test_the_best_known_coding_is_taken(read):
    concepts = [
        {
            "coding": [
                {"system": "urn:local", "code": "x"},
                {"system": SNOMED, "code": "1"},
                *coded("e11.22")["coding"],
                *coded("N18.3")["coding"],
            ]
        },
        coded("428.0", "urn:oid:2.16.840.1.113883.6.103"),
        coded("unknown", "http://terminology.hl7.org/CodeSystem/data-absent-reason") | {"text": " Sore  throat"},
    ]
    events = read(*(condition(id_=f"c{n}", recordedDate=START) | {"code": each} for n, each in enumerate(concepts)))
    expected = ["ICD//10//E1122", "ICD//10//N183", "ICD//9//4280", "Sore throat"]
    assert [code for code, _ in times(events, "DIAG")] == [f"DIAGNOSIS//{code}" for code in expected]


def test_drugs_by_concept_reference_and_contained(read):
    def drug(id_, **elements):
        return {"resourceType": "Medication", "id": id_, **elements}

    def given(kind, id_, reference=None, **elements):
        what = (
            {"medicationReference": {"reference": reference}}
            if reference
            else {"medicationCodeableConcept": {"text": id_}}
        )
        return resource(f"Medication{kind}", id_, **what | elements)

    day = "2021-03-0{}T10:00:00Z".format
    parts = [{"itemReference": {"reference": "Medication/m"}}, {"itemCodeableConcept": {"text": "saline"}}]
    events = read(
        encounter(),
        drug("m", code=coded("11", RXNORM)),
        drug("mix", ingredient=parts),
        given("Request", "a", "#m", authoredOn=day(1), contained=[drug("m", code=coded("22", RXNORM))]),
        given("Administration", "b", "Medication/mix", effectivePeriod={"start": day(2), "end": day(4)}),
        given("Dispense", "c", whenPrepared=day(2), whenHandedOver=day(3)),
        given("Statement", "d", effectivePeriod={"start": "2001"}, dateAsserted=day(4)),
        given("Statement", "e", effectiveDateTime="2001", context=IN_STAY["encounter"]),
        given("Request", "f", authoredOn=START, doNotPerform=True),
        given("Request", "g", authoredOn=START, status="cancelled"),
        given("Administration", "h", effectiveDateTime=START, status="not-done"),
        given("Statement", "i", dateAsserted=START, status="not-taken"),
        given("Request", "j", "Medication/gone", authoredOn=START),
    )
    found = {code.removeprefix("MEDICATION//"): int(time[8:10]) for code, time in times(events, "MEDICATION")}
    assert found == {"RXNORM//22": 1, "RXNORM//11": 2, "saline": 2, "c": 3, "d": 4, "e": 5}
    assert sum(events.attrs["left_out"].values()) == 7


@pytest.mark.parametrize(
    "value, code, number",
    [
        ({"valueQuantity": {"value": 0, "unit": "mmHg", "code": "mm[Hg]"}}, "LAB//LOINC//1-1//mm[Hg]", 0),
        (
            {"valueQuantity": {"value": "0.5", "comparator": "<"}, "category": [coded("vital-signs")]},
            "VITAL//LOINC//1-1//UNK",
            0.5,
        ),
        ({"valueInteger": 0}, "LAB//LOINC//1-1//UNK", 0),
        ({"valueRange": {"low": {"value": 2, "unit": "g"}, "high": {"value": 5}}}, "LAB//LOINC//1-1//g", 3.5),
        ({"valueRatio": {"numerator": {"value": 1}, "denominator": {"value": 64}}}, "LAB//LOINC//1-1//UNK", 1 / 64),
        ({"valueString": "> 60"}, "LAB//LOINC//1-1//UNK", 60),
        ({"valueString": "trace"}, "OBSERVATION//LOINC//1-1//trace", None),
        ({"valueBoolean": False}, "OBSERVATION//LOINC//1-1//false", None),
        ({"valueCodeableConcept": coded("260385009", SNOMED, "Negative")}, "OBSERVATION//LOINC//1-1//Negative", None),
        (
            {"component": [{"code": coded("2-2", LOINC), "valueInteger": 4}, {"code": coded("3-3", LOINC)}]},
            "LAB//LOINC//2-2//UNK",
            4,
        ),
        (
            {"code": coded("223761", "http://mimic.mit.edu/CodeSystem/mimic-chartevents-d-items"), "valueInteger": 104},
            "VITAL//temperature",
            40,
        ),
        ({"code": {"text": "Discharge Disposition"}, "valueString": "20"}, None, None),
        ({"code": {"text": "Patient status"}, "valueString": "Expired"}, None, None),
        ({"code": {"text": "Expired tidal volume"}, "valueInteger": 4}, "LAB//Expired tidal volume//UNK", 4),
        ({"code": coded("8716-3", LOINC) | {"text": "Pulse"}, "valueInteger": 88}, "LAB//Pulse//UNK", 88),
        *(
            (
                {"code": {"coding": first["coding"] + coded("8867-4", LOINC)["coding"]}, "valueInteger": 88},
                "LAB//LOINC//8867-4//UNK",
                88,
            )
            for first in (coded("8716-3", LOINC), coded("9-9", LOINC, "Heart panel"))
        ),
        ({"valueDateTime": "2030-01-01"}, None, None),
        ({"valueString": "prose " * 20}, None, None),
        ({"valueInteger": 1, "status": "entered-in-error"}, None, None),
        ({"code": coded("69453-9", LOINC), "valueString": "Stroke"}, None, None),
    ],
)
def test_each_type_of_value(read, value, code, number):
    events = read(observation() | value)
    found = events[events.time == pd.Timestamp(START[:-1])]
    assert list(found.code) == [code] * bool(code) and len(reasons(events)) == (code is None)
    assert list(found.numeric_value.dropna()) == [number] * (number is not None)


def test_a_result_is_known_when_issued(read):
    inside = observation("inside", "4-4", valueInteger=1, effectiveDateTime=None) | {"subject": None}
    results = [{"reference": "Observation/b"}, {"reference": "#inside"}]
    events = read(
        observation("a", "1-1", valueInteger=1, issued="2021-03-01T09:30:00Z"),
        observation("b", "2-2", valueInteger=1),
        observation("c", "3-3", valueInteger=1, effectiveDateTime=None, effectivePeriod={"start": START, "end": END}),
        resource("DiagnosticReport", "r", issued="2021-03-03T07:00:00Z", result=results, contained=[inside]),
    )
    assert [time[8:] for _, time in times(events, "LAB")] == ["01 09:30", "03 07:00", "05 12:00", "03 07:00"]


def test_notes_are_decoded_and_read_once(read):
    in_stay = {"context": {"encounter": [IN_STAY["encounter"]]}}
    events = read(
        encounter(),
        document(attached("Fièvre", "text/plain; charset=ISO-8859-1", "latin-1"), id_="a", status="superseded"),
        document(attached("<style>b{}</style><p>No&nbsp;<b>rash</b></p>", "text/html"), id_="b"),
        document(attached("%PDF", "application/pdf"), {"url": "Binary/x"}, id_="c"),
        {"resourceType": "Binary", "id": "x", **attached("Apart", 'text/plain;charset="utf-16"', "utf-16")},
        document(attached("Twice"), id_="d", **in_stay),
        resource("DiagnosticReport", "d", issued=START, presentedForm=[attached("Twice")], **IN_STAY),
        resource("DiagnosticReport", "e", issued=START, conclusion="Clear lungs"),
        document(attached("%PDF", "application/pdf"), id_="f"),
        document({"url": "https://example.org/note.txt"}, id_="g"),
        document({"data": "not base64!"}, id_="h"),
        document(attached("Wrong patient"), id_="i", docStatus="entered-in-error"),
    )
    assert sorted(events.text_value.dropna()) == ["Apart", "Clear lungs", "Fièvre", "No\xa0rash", "Twice"]
    assert list(events.attrs["left_out"].values()) == [1] * 6


@pytest.mark.parametrize(
    "about",
    [{"code": "18842-5"}, {"description": "Discharge letter"}, {"category": [coded("11490-0")]}]
    + [{"type": {"text": name}} for name in ("Death Summary", "D/C Summary", "DC_SUMM", "Expiration note")],
)
@pytest.mark.parametrize("linked", [True, False])
def test_a_discharge_summary_waits_for_the_discharge(read, about, linked):
    context = {"encounter": [IN_STAY["encounter"]] * linked}
    events = read(encounter(), document(attached("Died on day 5."), context=context, **about))
    assert times(events[events.visit_id == "stay"], "NOTE") == [("NOTE//Discharge summary", "2021-03-05 12:00")]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.ndjson", ndjson([ANN]) + b"\n" + ndjson([condition()])[:-9], "a.ndjson, line 3: the JSON is damaged"),
        ("a.ndjson", ndjson([ANN])[:9] + b"\n" + ndjson([ANN]), "a.ndjson, line 1: the JSON is damaged"),
        ("a.json", b'{\n"resourceType": "Bundle",\n"entry": [,\n]}', "a.json, line 3: the JSON is damaged"),
        ("a.ndjson.gz", gzip.compress(ndjson([ANN] * 99))[:-20], "a.ndjson.gz is damaged"),
        ("a.ndjson", ndjson([ANN, condition(verificationStatus="refuted")]), "line 2: a resource is not FHIR R4"),
        ("a.ndjson", ndjson([ANN, condition(recordedDate="03/04/2021")]), "line 2: '03/04/2021' in Condition/I10"),
        ("a.ndjson", ndjson([ANN, encounter(end="2021-02-30")]), "line 2: '2021-02-30' in Encounter/stay"),
        ("a.ndjson", ndjson([ANN, condition(**IN_STAY)]), "has no Encounter resources"),
        ("a.json", ndjson([bundle([ANN, condition(resourceType="condition")])]), "entry 2: Invalid value 'condition'"),
        ("a.ndjson", ndjson([ANN]).decode().encode("utf-16"), "--encoding"),
    ],
    ids=range(10),
)
def test_a_faulty_file_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / "Patient.ndjson").write_bytes(ndjson([ANN]))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_events(tmp_path)


def test_other_files_are_listed_and_other_sources_still_read(tmp_path):
    folder = dai.write_example("fhir", tmp_path)
    expected = read_events(folder)
    others = {"manifest.json": '{\n"output": []\n}', "log.ndjson": '{"event": {"resourceType": "Patient"}}'}
    others |= {"empty.ndjson": "", "settings.json": "// not JSON", "labels.csv": "subject_id,label\nann,1"}
    for name, text in others.items():
        (folder / name).write_text(text)
    events = read_events(folder)
    assert events.equals(expected) and set(events.attrs["unread"]) - set(expected.attrs["unread"]) == set(others)
    with pytest.raises(InputError, match="has no labs: choose --kinds from diagnoses"):
        read_events(folder, kinds="labs")
    with pytest.raises(InputError, match="read only as FHIR"):
        read_events(folder / "empty.ndjson")
    with pytest.raises(InputError, match="would be lost"):
        dai.prepare(folder, folder / "labels.csv")
    shutil.copytree(dai.write_example("synthea", tmp_path), folder / "csv")
    assert read_events(folder).attrs["source"].startswith("Synthea") and read_events(folder, source="fhir").equals(
        events
    )
    (tmp_path / "wide").write_bytes(ndjson([ANN]).decode().encode("utf-16"))
    assert len(read_events(tmp_path / "wide", source="fhir", encoding="utf-16")) == 2


def test_the_command_line_trains_on_an_export_and_answers_for_one_bundle(tmp_path):
    patients = list(population(1, 60))
    data, model, one, out = (str(tmp_path / name) for name in ("all.ndjson", "model", "one.json", "risks.csv"))
    (tmp_path / "all.ndjson").write_bytes(ndjson(each for patient in patients for each in patient))
    alone = [each for each in patients[0] if each["resourceType"] != "Procedure"]
    (tmp_path / "one.json").write_text(json.dumps(bundle(alone), indent=2))
    assert available_kinds(data) == ["diagnoses", "procedures", "medications", "measurements", "notes", "other"]
    assert not main(["train", data, "--task", "readmission", "--model", "logistic", "--out", model])
    assert not main(["predict", model, one, "--out", out])
    stays = sum("class" in each for each in alone)
    assert pd.read_csv(out).probability.between(0, 1).tolist() == [True] * stays


def test_mimic_is_the_same_from_fhir_as_from_its_tables(shared_data):
    folder, tables = shared_data / "fhir/mimic4-demo", shared_data / "mimic4-demo"
    with gzip.open(folder / "MimicEncounter.ndjson.gz") as lines:
        admissions = {each["id"]: each["identifier"][0]["value"] for each in map(json.loads, lines)}
    events = read_events(folder)
    events = events.assign(visit_id=events.visit_id.astype(str).map(admissions)).dropna(subset="visit_id")
    raw = pd.read_csv(next(tables.rglob("diagnoses_icd.csv*")), dtype=str)
    diagnoses = events[events.code.str.startswith("DIAGNOSIS")]
    expected = zip(raw.hadm_id, "DIAGNOSIS//ICD//" + raw.icd_version + "//" + raw.icd_code.str.strip(), strict=True)
    assert sorted(zip(diagnoses.visit_id, diagnoses.code, strict=True)) == sorted(expected) and len(diagnoses) == 4506
    both = [events, read_events(tables).dropna(subset="visit_id")]
    both = [each.astype({"visit_id": str, "code": str}).sort_values(["visit_id", "code", "time"]) for each in both]
    assert list(both[0].code) == list(both[1].code) and events.attrs["shifted"]
    hours = (both[0].time.to_numpy() - both[1].time.to_numpy()) / pd.Timedelta(hours=1)
    assert set(hours[~both[0].time.astype(str).str.endswith("999999")]) == {4, 5}  # Boston's two zones


@pytest.mark.parametrize("name, patients, stays", [("mimic4-demo", 100, 275), ("bulk", 13, 51), ("bundles", 4, 1)])
def test_the_open_exports_add_up(shared_data, name, patients, stays):
    events, given = read_events(shared_data / "fhir" / name, kinds="all"), 0
    for file in (shared_data / "fhir" / name).glob("*.gz"):
        text = gzip.decompress(file.read_bytes())
        given += len(json.loads(text)["entry"] if name == "bundles" else text.splitlines())
    assert given == events.attrs["rows_read"] == events.attrs["rows_used"] + sum(events.attrs["left_out"].values())
    assert (events.subject_id.nunique(), (events.code == "HOSPITAL_ADMISSION").sum()) == (patients, stays)
