"""Detokenize WikiText, whose lines are paragraphs with spaces around all punctuation.

Without this step, the corpus is itself a whitespace perturbation.
"""

import re
from collections.abc import Iterator, Sequence

_MIN_WORDS = 8
_MAX_WORDS = 40

_HEADING = re.compile(r"=( =)* .* =")
_IN_WORD_PUNCTUATION = re.compile(r" @([-,.])@ ")
_SPACED_PUNCTUATION = re.compile(r" [.,](?: |$)")
# The period of an abbreviation is attached to it, so a period after a space ends a sentence.
_SENTENCE_BOUNDARY = re.compile(r"(?<= \.) (?![a-z\d])")
_DETOKENIZATION_RULES = [
    (_IN_WORD_PUNCTUATION, r"\1"),
    (re.compile(r"(?<=\d) ([–:]) (?=\d)"), r"\1"),
    (re.compile(r'" (.*?) "'), r'"\1"'),
    (re.compile(r" ('(?:s|t|d|m|re|ve|ll)|n't)\b"), r"\1"),
    (re.compile(r"(?<=s) '(?= )"), "'"),
    (re.compile(r" ([,.;:!?%)])"), r"\1"),
    (re.compile(r"([($£€#]) "), r"\1"),
]
# Punctuation whose original spacing is ambiguous, and artifacts of removed markup.
_ARTIFACT = re.compile(r"""(?:^|[\s(])[^\w\s](?:[\s)]|$)|\s'|[][<>@=*|‘’“”]|\.\.|\(\W*\)|,[,.]""")


def is_wikitext(lines: Sequence[str]) -> bool:
    """Detect WikiText from its content, so that its hub rows and its files are treated alike."""
    paragraphs = [line for line in lines if not _HEADING.fullmatch(line)]
    has_markup = len(paragraphs) < len(lines) or any(map(_IN_WORD_PUNCTUATION.search, paragraphs))
    if not has_markup:
        return False
    spaced_count = sum(bool(_SPACED_PUNCTUATION.search(line)) for line in paragraphs)
    return 2 * spaced_count > len(paragraphs)


def extract_sentences(lines: Sequence[str]) -> Iterator[str]:
    """Yield the declarative sentences of 8 to 40 words that can be detokenized unambiguously."""
    for line in lines:
        for tokenized in _SENTENCE_BOUNDARY.split(line):
            sentence = tokenized
            for pattern, replacement in _DETOKENIZATION_RULES:
                sentence = pattern.sub(replacement, sentence)
            if (
                tokenized.endswith(" .")
                and " . " not in tokenized
                and sentence[0].isupper()
                and _MIN_WORDS <= len(sentence.split()) <= _MAX_WORDS
                and sentence.count('"') % 2 == 0
                and sentence.count("(") == sentence.count(")")
                and not _ARTIFACT.search(sentence)
            ):
                yield sentence
