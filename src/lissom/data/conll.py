"""Files in CoNLL's format: a word on each line, with its tag last, and an empty line after a sentence."""

import re

SUFFIXES = frozenset({".conll", ".iob", ".iob2", ".bio"})
TAG = re.compile(r"O|[BIESLU]-\S+")


def sentences(content: str, surely: bool) -> list[dict[str, list[str]]] | None:
    """None for another kind of file, unless it `surely` is of this one."""
    rows, sentence = list[dict[str, list[str]]](), list[list[str]]()
    for number, line in enumerate([*content.split("\n"), ""], 1):
        fields = line.split()
        if len(fields) > 1 and TAG.fullmatch(fields[-1]):
            sentence += [fields] * (fields[0] != "-DOCSTART-")
        elif fields and fields[0] != "-DOCSTART-" and not line.startswith("# "):
            if surely or len(rows) > 1:
                raise ValueError(f"line {number} is not a word and its tag, such as B-PER")
            return None
        elif sentence and not fields:
            rows.append({"tokens": [one[0] for one in sentence], "ner_tags": [one[-1] for one in sentence]})
            sentence = []
    return rows or None
