"""Which reranker answers a job. The texts are model-written."""

import pytest

from bucketline.jobs import Rerank
from config.settings import Settings
from tasks.rerank import model_name
from tests.support.jobs import ANSWER, OTHERS, QUERY, TINYBERT

ENGLISH = [
    (QUERY, [ANSWER, *OTHERS]),
    ("", []),
    ("usb c cable 2m", ["USB-C Cable 2 m, braided – €9.99 ★★★★☆ 🙂", "HDMI™ lead"]),
    ("crème brûlée recipe", ["Crème brûlée is a custard with a burnt top.", "Sauté the purée."]),
    ("who wrote La Casa de los Espíritus", ["Isabel Allende wrote it in Caracas."]),
    ("São Paulo population", ["São Paulo: 12 million", "Zürich: 400,000"]),
    ("what does 返金 mean", ["The word 返金 (henkin) means a refund."]),
    ("del statement", ["del x[0]; y = {k: v for k, v in z}", "α = 0.5 * β + offset"]),
]
OTHER = [
    ("Wie lange dauert eine Erstattung?", ["Fünf Werktage."]),
    ("kaffeemaschine entkalken", ["So wird die Maschine mit Essig wieder sauber."]),
    ("¿Cuánto tarda un reembolso?", [ANSWER, *OTHERS]),
    ("Quel est le délai de remboursement ?", ["Cinq jours."]),
    ("Quanto tempo demora o reembolso?", ["O reembolso demora cinco dias úteis."]),
    ("Hoe lang duurt een terugbetaling?", ["Vijf dagen."]),
    ("Berapa lama pengembalian dana?", ["Dana akan kembali dalam lima hari."]),
    ("Jak długo trwa zwrot pieniędzy?", ["Pięć dni."]),
    ("Hoàn tiền mất bao lâu?", ["Năm ngày."]),
    ("Para iadesi ne kadar sürer?", ["Beş gün."]),
    ("iPhone 15 退款需要多久", [ANSWER]),
    (QUERY, [*OTHERS * 20, "Возврат занимает пять дней.", *OTHERS]),
    *((word, [ANSWER]) for word in ("استرداد", "επιστροφή", "धनवापसी", "คืนเงิน", "환불", "החזר")),
]


@pytest.mark.parametrize(("query", "documents"), ENGLISH)
def test_english_stays_on_the_default(query, documents):
    assert model_name(Rerank(query=query, documents=documents), Settings()) == "default"


@pytest.mark.parametrize(("query", "documents"), OTHER)
def test_other_text_goes_to_multilingual_unless_someone_chose(query, documents):
    job = Rerank(query=query, documents=[{"text": text} for text in documents])
    assert model_name(job, Settings()) == "multilingual"
    assert model_name(job, Settings(reranker=TINYBERT)) == "default"
    assert model_name(job.model_copy(update={"model": "default"}), Settings()) == "default"
