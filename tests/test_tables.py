"""Tables, labels and text files as people have them."""

import gzip
import json
import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import lissom
from lissom.data import text_files
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes, match_labels
from lissom.data.pool import Reader
from lissom.data.sources import TableOptions, is_literal_text, source_for
from lissom.data.texts import TextPreprocessing
from lissom.training.distill.splits import DistillReader

TEXT = TextPreprocessing(16, 16, 100, 0)
PHOTO = ImagePreprocessing(3, (2, 2), (2, 2), mean=(0.5,) * 3, std=(0.5,) * 3)
MOODS = ["bad", "good"]
ROWS = [("NA", "good"), ('say "hi", twice', "bad"), ("007", None), ("two\nlines é", "good")]


def examples(data, task=None, names=None, preprocessing=TEXT, labels=True, answers=False, **options):
    classes = names and Classes.named(names)
    return source_for(
        preprocessing, TableOptions(**options), task=task, classes=classes, labels=labels, answers=answers
    ).read(data)


def read(data, **options):
    return [(example.fetch(), example.label) for example in examples(data, **options)]


def places(data, names, task="classes", **options):
    labels = [example.label for example in examples(data, task, names, **options)]
    return match_labels(task, Classes.named(names), labels)[1].tolist()


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def every_format(table, folder):
    table.to_csv(folder / "a.csv", index=False)
    table.to_csv(folder / "a.tsv", index=False, sep="\t")
    table.to_csv(folder / "a.txt", index=False, sep="\t", encoding="utf-16")
    table.to_json(folder / "a.jsonl", orient="records", lines=True)
    table.to_json(folder / "a.json", orient="records", indent=1)
    table.to_excel(folder / "a.xlsx", index=False)
    table.to_parquet(folder / "a.parquet")
    files = sorted(folder.glob("a.*"))
    zipped = [written(folder / f"z{file.suffix}.gz", gzip.compress(file.read_bytes())) for file in files]
    rows = table.to_dict("records")
    return [
        *files,
        *zipped,
        table,
        table.convert_dtypes(),
        datasets.Dataset.from_pandas(table),
        rows,
        iter(rows),
    ]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda table, path: table.to_csv(path, index=False)),
        (
            "a.CSV",
            lambda table, path: table.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
        ),
        (
            "a.csv",
            lambda table, path: (
                table.rename(columns=str.title).reindex([0, 9, 1, 2, 3]).to_csv(path, index=False)
            ),
        ),
        ("a.csv", lambda table, path: table.to_csv(path, sep="\t", encoding="utf-16", index=False)),
        ("a.csv", lambda table, path: path.write_text("Reviews, May\n\n" + table.to_csv(sep=";"), "utf-8")),
        ("a.csv", lambda table, path: path.write_text("Reviews,\n,\n" + table.to_csv(index=False), "utf-8")),
        ("a.tsv", lambda table, path: table.to_csv(path, sep="\t", index=False)),
        ("a.jsonl", lambda table, path: table.to_json(path, orient="records", lines=True)),
        ("a.parquet", lambda table, path: table.to_parquet(path)),
    ],
)
def test_every_kind_of_table_gives_the_same_rows(name, write, tmp_path):
    table = pd.DataFrame(ROWS, columns=["text", "label"])
    write(table, tmp_path / name)
    assert read(tmp_path / name) == read(table) == read((table["text"], table["label"])) == ROWS


def test_utf_8_is_never_taken_for_another_encoding(tmp_path):
    (tmp_path / "a.txt").write_text(text := "An odd film \x96 but a good one\x85 Really", "utf-8")
    assert read(tmp_path) == [(text, None)]


def test_lines_and_folders_of_text(tmp_path):
    (tmp_path / "good").mkdir()
    (tmp_path / "good" / "a.txt").write_bytes("\ufeffone\r\n\r\ntwo\u2028too\r\n".encode())
    assert read(tmp_path / "good" / "a.txt") == [("one", None), ("two\u2028too", None)]
    assert read(tmp_path) == [("one\n\ntwo\u2028too\n", "good")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sentence,label\nhi,a\n", "no column 'text'.*`text_column`"),
        (b"text,label\nhi, there,a\n", "line 2 has more cells"),
        (b'text,label\n"hi,a\nho,b\n', "cannot read"),
        (b"sentence,kind\nhi,text\nho,b\n", "no column 'text'"),
        ("text\nЭто совсем другой текст на русском языке\n".encode("cp1251"), "UTF-8"),  # noqa: RUF001
        ("text\ncafé\n".encode("cp1252"), "Windows-1252"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(lissom.DataError, match=message):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"text": "a"}\n\n{"text": "b",}', "line 3 is not"), ("[1]", "line 1 is not"), ("\n", "empty")],
)
def test_bad_json_lines_name_the_line(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(lissom.DataError, match=message):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("column", "labels", "names", "expected"),
    [
        ("labels", ["good", None, "bad"], MOODS, [1, -1, 0]),
        ("label", [1, 5, 3], "12345", [0, 4, 2]),
        ("label", [1, 4, 3], "12345", [0, 3, 2]),
        ("label", [1, 4, 0], "12345", [1, 4, 0]),
        ("label", [-1, 1, 1], ["-1", "1"], [0, 1, 1]),
        ("label", [1.0, np.nan, 0.0], MOODS, [1, -1, 0]),
        ("label", [True, False, True], MOODS, [1, 0, 1]),
        ("label", [True, False, None], ["true", "false"], [0, 1, -1]),
        ("label", [1, -100, 0], MOODS, [1, -1, 0]),
        ("label_text", ["good", "", "bad"], MOODS, [1, -1, 0]),
        ("Target", [1, 0, 0], MOODS, [1, 0, 0]),
        ("category", ["good", "bad", "bad"], MOODS, [1, 0, 0]),
        ("label", [1.5, 1.0, 0.5], ["0.5", "1.0", "1.5"], [2, 1, 0]),
        ("label", [0.7, 1.0, 0.0], MOODS, "0.7 is a score"),
        ("label", [-1, 1, 1], MOODS, "label -1 matches none"),
        ("label", [0, 5, 1], "12345", "neither all names nor all"),
        ("label", [0, 1, 2], "021", "either the names or"),
        ("class", ["good", "bda", "bad"], MOODS, "'bda' matches none"),
    ],
)
def test_one_table_gives_one_result_in_every_format(column, labels, names, expected, tmp_path):
    table = pd.DataFrame({"text": ["a b", "c", "007"], column: labels})
    for data in every_format(table, tmp_path):
        if isinstance(expected, str):
            with pytest.raises(lissom.DataError, match=expected):
                places(data, names)
        else:
            assert places(data, names) == expected, data
    assert [text for text, _ in read(tmp_path / "a.xlsx", task="classes", names=names)] == [*table["text"]]


def test_an_embedder_keeps_a_negative_class(tmp_path):
    for data in every_format(pd.DataFrame({"text": [*"abc"], "label": [-1, 1, None]}), tmp_path):
        assert places(data, [], "embedding") == [0, 1, -1]


def test_scores_are_not_classes_for_an_embedder(tmp_path):
    for data in every_format(pd.DataFrame({"text": [*"abc"], "label": [0.5, 1.0, 2.0]}), tmp_path):
        with pytest.warns(UserWarning, match="scores"):
            assert places(data, [], "embedding") == [-1] * 3


def test_a_column_that_may_hold_labels_is_not_passed_over_in_silence():
    rows = [{"text": "a", "category": "books"}, {"text": "b", "category": "films"}]
    for task in ("classes", "embedding"):
        with pytest.warns(UserWarning, match="'category'.*`label_column`"):
            assert places(rows, MOODS, task) == [-1, -1]
    rivals = [{"text": "a", "target": 0, "class": "good"}]
    with pytest.raises(lissom.DataError, match="'target', 'class'"):
        places(rivals, MOODS)
    assert places(rivals, MOODS, label_column="class") == [1] and places(rivals, MOODS, labels=False) == [-1]


def test_numbers_are_settled_over_folders_and_the_final_check_together(tmp_path):
    for name in ("train/1/a.txt", "train/2/a.txt", "val/0/a.txt"):
        written(tmp_path / name, name)
    assert places(tmp_path / "train", "12345") == [0, 1] and places(tmp_path / "train", "021") == [2, 1]
    source = source_for(TEXT, task="classes", classes=Classes.named("12345"))
    assert [one.label for part in source.read_with_check(tmp_path, None) for one in part] == [1, 2, 0]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("wrap", [tuple, lambda pair: DataLoader(TensorDataset(*pair), 1)])
def test_distilling_settles_numbers_over_all_batches(first, wrap):
    truth, classes = torch.arange(40) % 4, Classes.named("12345")
    reader = DistillReader(None, None, TableOptions(), True, None, None, 0, 1, "classes", classes)
    inputs = torch.stack([truth, torch.arange(40)], 1).float()
    for step in reader.read(wrap((inputs, truth + first)), None).train.steps(1):
        assert classes.match(step.labels).tolist() == step.student["pixel_values"][:, 0].tolist()


def test_parquet_keeps_a_data_sets_class_names(tmp_path):
    rows = datasets.Dataset.from_dict({"text": [*"abc"], "label": [0, 1, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=MOODS[::-1]))
    rows.to_parquet(tmp_path / "a.parquet")
    assert places(tmp_path / "a.parquet", MOODS) == places(rows, MOODS) == [1, 0, -1]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'text\tlabel\n"Big\ta\nfine\tb\nall 12"\ta\n', ['"Big', "fine", 'all 12"']),
        ("a.tsv", 'label\ttext\na\t"Big\nb\tfine\na\t12"\n', ['"Big', "fine", '12"']),
        ("a.tsv", 'text\tlabel\n"Big"\ta\n12" long\tb\n', ['"Big"', '12" long']),
        ("a.tsv", 'label\ttext\na\t"Big\nfine 12"""\n', ['Big\nfine 12"']),
        ("a.tsv", 'text\tlabel\n"Big\ta\nfine\n12"\ta\n', "lines 2 to 4"),
        ("a.tsv", 'text\n"Big\nfine\n12"\n', "lines 2 to 4"),
        ("a.tsv", 'text\tlabel\n"two\nlines"\ta\n"cut\nshort', "line 4"),
        ("a.csv", 'text,label\n"Big,a\nfine,b\n12",a\n', "lines 2 to 4"),
        ("a.csv", 'text,label\n"Dear you, hi\nbye",a\n', ["Dear you, hi\nbye"]),
        ("a.txt", "text\none\ntwo\n", ["one", "two"]),
        ("a.txt", "text,label\none,a\n", ["one"]),
        ("a.txt", "text, she said\n\tone\n", ["text, she said", "\tone"]),
        ("a.txt", "review\tstars\none\t1\n", "`text_column`"),
        ("a.json", '["one", "2"]', ["one", "2"]),
        ("a.json", '{"text": 1.50}\n{"text": 7}', ["1.50", "7"]),
        ("a.json", '[["q", "d"]]', "all objects"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "'text' is repeated"),
        ("a.jsonl", '{"text": {"en": "a"}}', "one string a row"),
        ("a.jsonl", '{"text": ["a", "b"]}', "pair of texts"),
        ("a.xlsx", "text\na\n", "cannot read"),
        ("a.csv.gz", gzip.compress(b"text\na\n")[:-9], "cannot read"),
    ],
)
def test_rows_are_read_rightly_or_refused(name, content, expected, tmp_path):
    if isinstance(expected, str):
        with pytest.raises(lissom.DataError, match=expected):
            read(written(tmp_path / name, content))
    else:
        assert [text for text, _ in read(written(tmp_path / name, content))] == expected


def test_a_workbook_must_have_one_sheet_of_inputs(tmp_path):
    table = pd.DataFrame(ROWS, columns=["text", "label"])
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"note": ["May"]}).to_excel(book, sheet_name="About")
        table.to_excel(book, sheet_name="May", startrow=2)
    assert read(path) == ROWS
    with pd.ExcelWriter(path, mode="a") as book:
        table.to_excel(book, sheet_name="June")
    with pytest.raises(lissom.DataError, match="'May', 'June'"):
        read(path)


def test_the_size_limit_is_on_what_is_decompressed(tmp_path):
    part = gzip.compress(bytes(text_files.MAX_FILE_BYTES // 100 + 1))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("sheet.xml", "")
        archive.getinfo("sheet.xml").file_size = text_files.MAX_FILE_BYTES + 1
    for path in (written(tmp_path / "a.csv.gz", part * 100), tmp_path / "a.xlsx"):
        with pytest.raises(lissom.DataError, match="limit"):
            read(path)


def test_a_code_page_is_read_when_it_is_named(tmp_path):
    table = written(tmp_path / "a.csv", "text\ncafé €\n".encode("cp1252"))
    folder = written(tmp_path / "set" / "a.txt", "café €".encode("cp1252")).parent
    assert read(table, encoding="cp1252") == read(folder, encoding="cp1252") == [("café €", None)]
    assert "`encoding`" in str(read(folder)[0][0])
    with pytest.raises(lissom.DataError, match="`encoding`"):
        read(table)
    for name in ("cp9999", "hex"):
        with pytest.raises(lissom.OptionError, match="not a known encoding"):
            read(table, encoding=name)


def test_files_that_are_not_read_are_named(tmp_path):
    for name in ("a.txt", "b.docx", "Thumbs.db"):
        written(tmp_path / name, "a")
    with pytest.warns(UserWarning, match=r"1 file.*b\.docx"):
        assert read(tmp_path) == [("a", None)]


def test_a_table_of_photos(tmp_path):
    (tmp_path / "my photos").mkdir()
    for shade in (1, 2):
        Image.new("L", (2, 2), shade).save(tmp_path / "my photos" / f"{shade}.png")
    paths = ["my photos/1.png", "gone.png", "my photos\\2.png", None]
    files = every_format(pd.DataFrame({"scan": paths, "kind": [*"abcd"]}), tmp_path)[:-5]
    for file in files:
        found = examples(file, preprocessing=PHOTO, image_column="scan", label_column="kind")
        pool = (reader := Reader(PHOTO, 1)).read(
            found, np.array([example.label for example in found], "S1").view("u1")
        )
        assert [*bytes(pool.labels).decode()] == ["a", "c"] and [x.max() for x in pool.inputs] == [1, 2]
        assert len(reader.unreadable) == 2


PAIRS = [("who wrote it", "She wrote it in May."), ("who wrote it", "It rained.")]
TYPED = [{"input_ids": torch.tensor([2, 8, 3, 9]), "token_type_ids": torch.tensor([0, 0, 0, 1])}]


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("task", ["classes", "regression", "multi-label", "embedding", None])
def test_pairs_of_texts_are_refused(task, labels, tmp_path):
    for data in (
        PAIRS,
        PAIRS[:1],
        [*map(list, PAIRS)],
        np.array(PAIRS),
        [("q", "cats"), ("q", "dogs")],
        [(*pair, 1) for pair in PAIRS],
        [(pair, 1) for pair in PAIRS],
        tuple(map(list, zip(*PAIRS, strict=True))),
        DataLoader(PAIRS, 2),
        {"text": "q", "text_pair": "d"},
        TYPED,
        DataLoader(TYPED),
        DataLoader([(TYPED[0], 1)]),
        *every_format(pd.DataFrame(PAIRS, columns=["text", "text_pair"]), tmp_path),
    ):
        with pytest.raises(lissom.DataError, match="pair of texts"):
            examples(data, task, MOODS, labels=labels, answers=True)


def test_what_a_cross_encoder_is_given_is_refused():
    with pytest.raises(lissom.DataError, match="pair of texts"):
        examples(PAIRS[0], "regression")
    with pytest.raises(lissom.DataError, match="'document'"):
        examples(pd.DataFrame(PAIRS, columns=["query", "document"]), "regression", text_column="query")


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("classes", ["very good", "bad"]),
        ("regression", [0.5, "2.5"]),
        ("multi-label", ["bad; very good", "bad"]),
        ("embedding", ["sport", "card_arrival"]),
        ("embedding", ["card arrival", "lost card"] * 2),
    ],
)
def test_texts_with_labels_are_not_pairs(task, labels):
    rows = [(f"text {number}", label) for number, label in enumerate(labels)]
    for data in (rows, [*map(list, rows)]):
        texts, found = zip(*read(data, task=task, names=["bad", "very good"]), strict=True)
        assert [*texts] == [text for text, _ in rows] and (task == "regression" or [*found] == labels)


def test_an_attention_mask_is_applied():
    rows = [
        {"input_ids": torch.tensor([2, 8, 3, 9]), "attention_mask": torch.tensor([1, 1, 1, 0]), "labels": 1}
    ]
    for data in (rows, DataLoader(rows), datasets.Dataset.from_list(rows)):
        assert [(TEXT.prepare(ids).tolist(), label) for ids, label in read(data)] == [([2, 8, 3], 1)]
    for row in (rows[0] | {"attention_mask": [1, 0, 1, 1]}, tuple(rows[0].values())):
        with pytest.raises(lissom.DataError, match="attention_mask"):
            read([row])


def test_a_mistyped_path_is_not_a_sentence(tmp_path, monkeypatch):
    monkeypatch.chdir(written(tmp_path / "My Data" / "a.csv", "text\na").parents[1])
    paths = ["My Data/missing.csv", "My Data/missing", "My Dta/reviews", "Other Data/", "my photo.JPG"]
    paths += ["C:\\My Data\\all", "./gone", "a.csv.gz", "/no/such folder", "My Dta"]
    texts = ["good and/or bad", "10/10", "I could not open the file report.csv", "see https://a.org/b.txt"]
    texts += ["/s that was great", "Great.", "", "good/bad", "a" * 5000, "My Data is gone, w/ all my work"]
    assert [*filter(is_literal_text, paths + texts)] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "1,dog\n0,cat\n", None),
        ("a.txt", "2\tdog\n1\tcat\n", None),
        ("a.txt", "0 cat\n1 dog\n", None),
        ("a.txt", "cat, dog\n", None),
        ("a.csv", 'name,id\n"dog",1\ncat,0\n', None),
        ("a.csv", "label\ncat\ndog\n", None),
        ("a.json", '{"dog": 1, "cat": 0}', None),
        ("config.json", json.dumps({"id2label": {0: "cat", 1: "dog"}, "hidden_size": 8}), None),
        ("config.json", '{"hidden_size": 8}', "no id2label"),
        ("a.csv", "label\ncat\n", "gives 1 names"),
        ("a.txt", "0,cat\n2,dog\n", "indices must count"),
        ("a.txt", "cat\ncat\n", "repeats 'cat'"),
        ("a.json", '["cat", " "]', "empty name"),
        ("a.json", '["cat", null]', "not a name"),
    ],
)
def test_names_of_outputs_are_read_rightly_or_refused(name, content, message, tmp_path):
    if message:
        with pytest.raises(lissom.OptionError, match=message):
            Classes.named("01").renamed(written(tmp_path / name, content))
    else:
        assert Classes.named("01").renamed(written(tmp_path / name, content)).names == ("cat", "dog")


@pytest.mark.parametrize("names", [("1 star", "2 stars"), ("1", "2"), ("tench, Tinca tinca", "label")])
def test_names_that_hold_numbers_or_commas_stay_whole(names, tmp_path):
    assert Classes.named("ab").renamed(written(tmp_path / "a.txt", "\n".join(names))).names == names
