"""Whether a job's text is English, by a rule that needs no model and reads only a sample.

Text counts as English unless it shows otherwise, so that keywords, names and code do.
"""

import re
from collections.abc import Sequence

_SAMPLE = 400  # characters of a text, and of all documents together
_ENGLISH = """
    the of and to with that for was were are is it this from by at be been has have had not what
    which who when where why how does did you your they their his she its or can will would there
"""
# Frequent words that English text seldom has, and that have no accent to give them away.
_FOREIGN_WORDS = {
    "German": "der das und ist nicht ein eine einen dem den des von zu mit auf im wie wer wo wann "
    "warum welche wurde werden wird sind ich mein meine kann auch aus bei nach sich",
    "Dutch": "het een niet zijn voor wat hoe waar wordt werd ik mijn ook naar maar deze dat bij",
    "Spanish": "el la los las de del que en un una por para con es se su al como cual donde fue mi",
    "French": "le les du et est une dans pour qui sur avec pas ce je quel quelle combien au aux "
    "sont mon vous nous il elle ou",
    "Portuguese": "da dos das uma em na ao foi qual quem onde meu minha mais quanto seu sua pelo",
    "Italian": "di che della nel nella sono gli lo quale quando cosa dove mio alla dei delle ci",
    "Romanian": "este sunt cu pe din nu fost cine sau lui ale mai pentru unde",
    "Nordic": "och og att det som av af ikke inte jag jeg hur hvordan hvad hva vad ett har til",
    "Finnish": "ja ei oli ovat joka miten kuinka kuka kun olla voi tai mutta kanssa",
    "Slavic": "nie jest jak czy sie ze od po jsou jako kde kdy ili koji kako za sam gdje",
    "Hungarian": "az egy nem hogy meg mikor hol hogyan volt vagy",
    "Turkish": "bir ve bu ile ne nedir hangi olarak olan daha nerede",
    "Indonesian": "yang dan ini itu dengan untuk dari tidak adalah apa bagaimana saya pada dalam "
    "berapa siapa ke akan",
    "Swahili": "ya wa kwa katika ni kuwa nini gani hii yake",
    "Tagalog": "ang ng mga sa ay ano paano ko ito hindi",
}
_ENGLISH_WORDS = frozenset(_ENGLISH.split())
_FOREIGN = frozenset(" ".join(_FOREIGN_WORDS.values()).split())
# Letters and their marks, from Greek on, but for Vietnamese ones, symbols and emoji.
_OTHER_SCRIPTS = re.compile(
    "[\u0370-\u1cff\u1f00-\u1fff\u2d00-\u2dff\u3040-\ud7ff\uf900-\ufdff\ufe70-\ufefc\uff66-\uffdc"
    "\U00020000-\U0003ffff]+"
)
_LATIN = re.compile("[A-Za-z]+")
# Capitalised words are left out: English text is full of foreign names.
_ACCENTED = re.compile(r"(?<![\w'’-])(?=[a-z]*[ß-öø-ɏḀ-ỿ\u0300-\u036f])\w+")


def is_english(query: str, documents: Sequence[str]) -> bool:
    query = query[:_SAMPLE]
    for text in (query, *documents):
        if not text.isascii() and _is_in_another_script(text[:_SAMPLE]):
            return False
    # The start of a few documents, from all over the list.
    few = documents[:: len(documents) // 4 or 1]
    sample = " ".join([query, *[text[: _SAMPLE // len(few)] for text in few]])
    return not (_has_foreign_words(query) or _has_foreign_words(sample))


def _is_in_another_script(text: str) -> bool:
    """By bytes, since a Chinese character says about as much as three letters."""
    other = len("".join(_OTHER_SCRIPTS.findall(text)).encode())
    return other > 0 and other > len("".join(_LATIN.findall(text)))


def _has_foreign_words(text: str) -> bool:
    text = text.lstrip("¿¡")
    text = text[:1].lower() + text[1:]
    signs = len(_FOREIGN.intersection(text.split()))
    if not text.isascii():
        accented = len(set(filter(str.islower, _ACCENTED.findall(text))))
        signs += accented if signs else accented - 1  # English borrows some, as in crème brûlée
    return signs >= 2 and signs > 2 * len(_ENGLISH_WORDS.intersection(text.lower().split()))
