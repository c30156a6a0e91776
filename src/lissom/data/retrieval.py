"""An embedder's view of a table of pairs: each query and each document once, with its side."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

from lissom.data.pair_template import Pair


class Document(str):
    # The names that its prompt may have, as in sentence-transformers.
    prompts: ClassVar[tuple[str, ...]] = ("document", "passage", "corpus")

    @property
    def anchor(self) -> str:
        """Texts with one anchor stay in one split."""
        return str(self)


class Query(str):
    prompts: ClassVar[tuple[str, ...]] = ("query",)
    grades: Mapping[str, int]  # of its relevant documents

    @classmethod
    def of(cls, text: str, grades: Mapping[str, int]) -> Self:
        query = cls(text)
        query.grades = grades
        return query

    @property
    def anchor(self) -> str:
        """Its most relevant document, so that no model is checked on finding one that it was trained on."""
        return max(self.grades, key=self.grades.__getitem__, default=str(self))


def sides(pairs: Iterable[Pair], grades: Iterable[int]) -> list[Query | Document]:
    """The queries, and then the documents. A grade above 0 is relevant."""
    relevant, documents = defaultdict[str, dict[str, int]](dict), dict[str, None]()
    for (query, document), grade in zip(pairs, grades, strict=True):
        relevant[query] |= {document: int(grade)} if grade > 0 else {}
        documents[document] = None
    return [*map(Query.of, relevant, relevant.values(), strict=True), *map(Document, documents)]
