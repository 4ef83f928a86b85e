"""The extractor, the encoders and the vectors, each on its own."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist

from doctorai.data.entities.grammar import ENTITY_TYPES
from doctorai.data.entities.vectors import entity_vectors
from doctorai.data.extractor import Extractor
from doctorai.errors import InputError
from doctorai.models.notes import NOTE_ENCODERS, ConvEntities, Doc2Vec, MeanEntities
from doctorai.sources.synthetic.notes import RESCUE_DRUGS, ROUTINE_ORDERS


@pytest.fixture(scope="module")
def extract():
    return Extractor(["Nephrocaps"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("LASIX 40MG IV Q6H", "DRUG//furosemide, STRENGTH//40 mg, ROUTE//iv, FREQUENCY//q 6 h"),
        ("furosemide 40\nmg i.v. q. 6 h.", "DRUG//furosemide, STRENGTH//40 mg, ROUTE//iv, FREQUENCY//q 6 h"),
        ("heparin 5,000 units subq", "DRUG//heparin, STRENGTH//5000 units, ROUTE//subq"),
        ("Levophed gtt at 0.1 mcg/kg/min", "DRUG//norepinephrine, ROUTE//gtt, STRENGTH//0.1 mcg / kg / min"),
        ("albuterol inhaler 2 puffs prn", "DRUG//albuterol, FORM//inhaler, DOSAGE//2 puffs, FREQUENCY//prn"),
        ("cefazolin x 3 days", "DRUG//cefazolin, DURATION//x 3 days"),
        ("potassium chloride and nephrocaps", "DRUG//potassium chloride, DRUG//nephrocaps"),
        ("Takes Newbrandix 5 mg", "DRUG//newbrandix, STRENGTH//5 mg"),
        ("Glucose 140 mg/dL, creatinine 1.2. Walks daily for two weeks.", ""),
        ("Denies aspirin, heparin or warfarin", "NO_DRUG//aspirin, NO_DRUG//heparin, NO_DRUG//warfarin"),
        ("No fever, on vancomycin", "DRUG//vancomycin"),
        ("No heparin but on aspirin", "NO_DRUG//heparin, DRUG//aspirin"),
        ("Not on heparin. Aspirin given", "NO_DRUG//heparin, DRUG//aspirin"),
        ("Heparin stopped and aspirin started", "NO_DRUG//heparin, DRUG//aspirin"),
        ("Propofol weaned off", "NO_DRUG//propofol"),
        ("No change in metoprolol", "DRUG//metoprolol"),
        ("Allergic to codeine", "NO_DRUG//codeine"),
    ],
)
def test_entities_of_a_sentence(extract, text, expected):
    assert ", ".join(extract(text)) == expected


def test_the_synthetic_drugs_are_known(extract):
    assert all(len(extract(drug)) == 1 for drug in [*ROUTINE_ORDERS, *RESCUE_DRUGS])


PIECES = [
    "no",
    "Aspirin",
    "İ",
    "ß",
    "5",
    "mg",
    "p.o.",
    "by",
    "mouth",
    "held",
    ",",
    ".",
    "\n",
    "\0",
    "q",
    "x",
    "½",
    "日",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=40), st.sampled_from(["", " "]))
def test_mentions_are_in_order_and_point_at_their_text(extract, pieces, gap):
    text = gap.join(pieces) + " . Aspirin"
    mentions = extract.mentions(text)
    edges = [edge for mention in mentions for edge in (mention.start, mention.end)]
    assert edges == sorted(edges) and {mention.type for mention in mentions} <= set(ENTITY_TYPES)
    assert text[mentions[-1].start : mentions[-1].end] == "Aspirin"


def batch_of(sequences):
    ids = torch.tensor([entity for sequence in sequences for entity in sequence], dtype=torch.long)
    return {"entities": ids, "entity_offsets": torch.tensor([0, *map(len, sequences)]).cumsum(0)}


SEQUENCES = st.lists(st.lists(st.integers(0, 6), max_size=9), min_size=1, max_size=5)


@given(SEQUENCES, st.sampled_from([None, 3]))
def test_convolutions_match_each_sample_convolved_alone(sequences, first):
    encoder = ConvEntities(7, first)
    plain = torch.nn.Sequential(*(part for layer in encoder.layers for part in (layer, torch.nn.ReLU())))
    alone = [plain(encoder.vectors[one[:first]].T).amax(1) if one else torch.zeros(96) for one in sequences]
    torch.testing.assert_close(encoder(batch_of(sequences)), torch.stack(alone))


@given(SEQUENCES)
def test_the_mean_is_the_mean(sequences):
    encoder = MeanEntities(7)
    expected = [encoder.vectors[one].mean(0).nan_to_num() for one in sequences]
    torch.testing.assert_close(encoder(batch_of(sequences)), torch.stack(expected))


def test_doc2vec_infers_by_gradient_ascent_on_the_likelihood():
    encoder, entities = Doc2Vec(7), [1, 1, 4]
    document = torch.zeros(100, requires_grad=True)
    optimizer = torch.optim.SGD([document], encoder.step_size)
    for _ in range(encoder.steps):
        optimizer.zero_grad()
        (-(encoder.vectors @ document).log_softmax(0)[entities].mean()).backward()
        optimizer.step()
    torch.testing.assert_close(encoder(batch_of([[2], entities]))[1], document.detach())


@pytest.mark.parametrize("kind", NOTE_ENCODERS)
def test_weights_scale_entities_and_have_gradients(kind):
    encoder, batch = NOTE_ENCODERS[kind](7), batch_of([[1, 2, 3], [], [4, 4]])
    weights = torch.tensor([1.0, 1, 1, 0, 0], requires_grad=True)
    weighted = encoder(batch | {"entity_weights": weights})
    torch.testing.assert_close(weighted[0], encoder(batch)[0])
    assert not weighted[1:].any()
    assert torch.autograd.grad(weighted.square().sum(), weights)[0][:3].all()


NAMES = ["DRUG//aspirin", "NO_DRUG//aspirin", "DRUG//heparin", "STRENGTH//20 mg", "ROUTE//po"]
SENTENCES = csr_array((np.ones(200), np.arange(200) % 5, [0, 0, *range(10, 201, 10)]), (21, 5))


@pytest.mark.parametrize("kind", ["word2vec", "fasttext", "both"])
def test_a_seed_decides_the_vectors(kind):
    one, again, other = (entity_vectors(kind, NAMES, SENTENCES, seed=seed) for seed in (1, 1, 2))
    assert one.shape == (5, 100) and np.array_equal(one, again) and not np.allclose(one, other)


@pytest.mark.parametrize("width", [3, 300])
def test_own_vectors_keep_their_geometry(width):
    own = dict(zip("abcde", np.random.default_rng(0).normal(size=(5, width)), strict=True))
    ratios = pdist(entity_vectors(own, [f"DRUG//{word}" for word in own], SENTENCES)) / pdist(list(own.values()))
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


@pytest.mark.parametrize("name", ["words.txt", "words.bin", "words.vec.gz"])
def test_own_vectors_from_a_file(tmp_path, name):
    from gensim.models import KeyedVectors

    own = dict(zip(["aspirin", "heparin", "mg"], np.random.default_rng(0).random((3, 8), np.float32), strict=True))
    words = KeyedVectors(8)
    words.add_vectors(list(own), list(own.values()))
    words.save_word2vec_format(str(tmp_path / name), binary=name.endswith("bin"))
    read = entity_vectors(tmp_path / name, NAMES, SENTENCES)
    np.testing.assert_allclose(read, entity_vectors(own, NAMES, SENTENCES), atol=1e-4)
    assert not np.allclose(read[0], read[1])


def test_own_vectors_from_fasttext(tmp_path):
    from gensim.models import fasttext

    model = fasttext.FastText([["aspirin", "heparin"]] * 5, vector_size=8, bucket=100, workers=1)
    fasttext.save_facebook_model(model, str(tmp_path / "words.bin"))
    read = entity_vectors(tmp_path / "words.bin", NAMES, SENTENCES)
    np.testing.assert_allclose(read, entity_vectors(model.wv, NAMES, SENTENCES), atol=1e-4)


def test_unusable_vectors_are_refused(tmp_path):
    (tmp_path / "words.model").write_bytes(b"\x80\x04a pickle")
    for vectors in ("word2vex", tmp_path / "words.model", tmp_path):
        with pytest.raises(InputError, match="cannot be read; choose from word2vec"):
            entity_vectors(vectors, NAMES, SENTENCES)
    with pytest.raises(InputError, match="none of the entities' words, such as 'aspirin'"):
        entity_vectors({"cat": [1.0, 2.0]}, NAMES, SENTENCES)
    with pytest.raises(InputError, match="NaN"):
        entity_vectors({"aspirin": [np.nan, 2.0]}, NAMES, SENTENCES)


def test_a_missing_gensim_gives_an_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim", None)
    with pytest.raises(InputError, match=r"pip install 'doctorai\[vectors\]'"):
        entity_vectors("word2vec", NAMES, SENTENCES)
