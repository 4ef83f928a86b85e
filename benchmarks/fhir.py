"""Preparing a FHIR bulk export of 1 GB: python -m benchmarks fhir

To write the export alone: python -m benchmarks.fhir FOLDER GIGABYTES
"""

import json
import random
import re
import shutil
import sys
import uuid
from base64 import b64encode
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.common import SCRATCH, Figure, run_cli

LOINC, HL7 = "http://loinc.org", "http://terminology.hl7.org/CodeSystem/"
TYPES = ("Patient", "Encounter", "Condition", "Procedure", "MedicationRequest", "Observation", "DocumentReference")
NOTE = "Seen for a cough of three days. No fever, no chest pain. Takes metformin and lisinopril. " * 12


def concept(system: str, code: object, display: str) -> dict:
    return {"coding": [{"system": system, "code": str(code), "display": display}], "text": display}


def observation(chance: random.Random, time: str, issued: str) -> dict:
    def measured(item: int) -> dict:
        value = {"value": round(chance.gauss(100, 20), 1), "unit": "mg/dL", "system": "http://unitsofmeasure.org"}
        return {"code": concept(LOINC, f"{item}-1", f"Analyte {item}"), "valueQuantity": value | {"code": "mg/dL"}}

    category = [concept(HL7 + "observation-category", "laboratory", "Laboratory")]
    value = measured(chance.randrange(300))
    if chance.random() < 0.1:
        value = {"code": value["code"], "component": [measured(301), measured(302)]}
    return {"status": "final", "category": category, "effectiveDateTime": time, "issued": issued} | value


def visit(chance: random.Random, start: datetime, end: datetime) -> Iterator[tuple[str, dict]]:
    def time() -> str:
        return (start + chance.random() * (end - start)).isoformat(timespec="milliseconds") + "-05:00"

    for _ in range(3):
        code = concept("http://hl7.org/fhir/sid/icd-10-cm", f"I{chance.randrange(1000) / 10:04.1f}", "A disease")
        status = concept(HL7 + "condition-ver-status", "confirmed", "Confirmed")
        yield "Condition", {"code": code, "verificationStatus": status, "onsetDateTime": time(), "recordedDate": time()}
    code = concept("http://snomed.info/sct", chance.randrange(500), "A procedure")
    yield "Procedure", {"status": "completed", "code": code, "performedDateTime": time()}
    for _ in range(3):
        drug = concept("http://www.nlm.nih.gov/research/umls/rxnorm", chance.randrange(800), "A drug 10 MG Tablet")
        yield "MedicationRequest", {"intent": "order", "medicationCodeableConcept": drug, "authoredOn": time()}
    for _ in range(12):
        yield "Observation", observation(chance, *sorted([time(), time()]))
    text = {"contentType": "text/plain; charset=utf-8", "data": b64encode(f"{time()} {NOTE}".encode()).decode()}
    kind = concept(LOINC, "11506-3", "Progress note")
    yield "DocumentReference", {"status": "current", "type": kind, "date": time(), "content": [{"attachment": text}]}


def patient(chance: random.Random) -> Iterator[tuple[str, dict]]:
    def new_id() -> str:
        return str(uuid.UUID(int=chance.getrandbits(128)))

    who, start = new_id(), datetime(2010, 1, 1, 8)
    yield "Patient", {"id": who, "gender": chance.choice(["female", "male"]), "birthDate": "1950-03-01"}
    for _ in range(chance.randint(2, 14)):
        is_stay, id_, subject = chance.random() < 0.2, new_id(), {"subject": {"reference": f"Patient/{who}"}}
        start += timedelta(days=chance.randint(10, 300), minutes=chance.randrange(1440))
        end = start + timedelta(hours=90 if is_stay else 1)
        period = {"start": f"{start.isoformat()}-05:00", "end": f"{end.isoformat()}-05:00"}
        setting = {"system": HL7 + "v3-ActCode", "code": "IMP" if is_stay else "AMB"}
        identifier = [{"system": "https://example.org/visits", "value": id_}]
        yield "Encounter", {"id": id_, "identifier": identifier, "class": setting, "period": period} | subject
        reference = {"reference": f"Encounter/{id_}"}
        for name, elements in visit(chance, start, end):
            link = {"context": {"encounter": [reference]}} if name == "DocumentReference" else {"encounter": reference}
            yield name, {"id": new_id()} | subject | link | elements


def write_export(folder: Path, gigabytes: float, seed: int = 0) -> Path:
    """Made-up patients, in resources of under 1 kB, most of which are observations."""
    folder.mkdir(parents=True)
    chance, size = random.Random(seed), 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.ndjson").open("w")) for name in TYPES}
        while size < gigabytes * 1e9:
            for name, elements in patient(chance):
                profile = f"http://hl7.org/fhir/us/core/StructureDefinition/us-core-{name.lower()}"
                updated = (datetime(2024, 5, 1) + timedelta(milliseconds=size)).isoformat(timespec="milliseconds")
                meta = {"versionId": "1", "lastUpdated": f"{updated}Z", "profile": [profile]}
                line = json.dumps({"resourceType": name, "meta": meta} | elements, separators=(",", ":"))
                size += files[name].write(line + "\n")
    return folder


def run(quick: bool) -> Iterator[Figure]:
    gigabytes = 0.02 if quick else 1
    folder = write_export(SCRATCH / "fhir", gigabytes)
    for kinds in ("all", "diagnoses"):
        done = run_cli("prepare", folder, "--kinds", kinds, "--out", SCRATCH / f"fhir-{kinds}.parquet")
        resources = re.search(r"Rows: ([\d,]+) read", done.output)[1]
        name = f"prepare {gigabytes} GB of FHIR NDJSON, {resources} resources, --kinds {kinds}"
        yield Figure(name, done.seconds, "s")
        yield Figure("  peak memory", done.peak_gb, "GB")
    shutil.rmtree(folder)


if __name__ == "__main__":
    write_export(Path(sys.argv[1]), float(sys.argv[2]))
