import os
import subprocess
import sys
import unicodedata

import pytest

import ttskit as tk
from tests.support import child_env
from ttskit.corpus.table import origin

ROWS = [("a", 'He said, "café".'), ("b", "Two; three.")]


def pairs(corpus):
    return list(zip(corpus["id"], corpus["text"]))


@pytest.mark.parametrize(
    "content",
    [
        'a|He said, "café".\nb|Two; three.\n',
        '\ufeffa|He said, "café".\r\n\r\n  \r\nb|Two; three.\r\n\r\n',
        'a.wav | He said, "cafe\u0301". \nb.wav | Two; three.',
        'wavs\\a.wav|He said, "café".|\n./wavs/b|Two; three.|\n||',
        'a|He said, "café".|\nb|Two; 3.|Two; three.\n',
        'My corpus\n\nID|Text\na|He said, "café".\nID|Text\nb|Two; three.\n',
        '"a"|"He said, ""café""."\n"b"|"Two; three."\n',
        '"a|He said, ""café""."\nb|Two; three.\n',
        '"a|He said, ""café""."\n"b|Two; three."\n',
        '"id,text"\n"a,""He said, """"café""""."""\n"b,Two; three."\n',
        'a\tHe said, "café".\nb\tTwo; three.\n',
        'a\t"He said, ""café""."\nb\tTwo; three.\n',
        'a,"He said, ""café""."\nb,Two; three.\n',
        'sep=,\na,"He said, ""café""."\nb,Two; three.\n',
        'sep=;\n"File Name";"TRANSCRIPT";;\na.wav;"He said, ""café"".";;\nb;"Two; three.";;\n;;;',
        'Takes,,\nsentence, path\n"He said, ""café"".", wavs/a.wav\nTwo; three., wavs/b.wav\n',
    ],
    ids=range(16),
)
def test_files_as_people_save_them(make, tmp_path, content):
    audio = [str(make(f"wavs/{id}.wav")) for id in "ab"]
    make("metadata.csv", content)
    corpus = tk.read_corpus(tmp_path)
    assert (pairs(corpus), corpus["audio"].tolist()) == (ROWS, audio)


@pytest.mark.parametrize("separator", "|\t")
def test_unbalanced_quotes_are_text(make, separator):
    rows = [("a", '"Stop, she said.'), ("b", "Two."), ("c", 'Go," he said.')]
    assert pairs(tk.read_corpus(make("list.txt", "\n".join(map(separator.join, rows))))) == rows


def test_common_voice_keeps_balanced_quotes_too(make):
    corpus = tk.read_corpus(make("dev.tsv", 'client_id\tpath\tsentence\nx\ta.mp3\t"Go."\n'))
    assert (corpus[0]["text"], corpus[0]["speaker"]) == ('"Go."', "x")


@pytest.mark.parametrize("line", [7, 60])
def test_rows_above_a_header_are_never_lost(make, line):
    rows = [f"x\t{i}.mp3\tOne.\t\t" for i in range(line + 1)]
    rows.insert(line - 1, "client_id\tpath\tsentence\tage\tgender")
    with pytest.raises(tk.DataError, match="line 1: it stands above the header"):
        tk.read_corpus(make("validated.tsv", "\n".join(rows)))


@pytest.mark.parametrize("header", ["", "path,text\n"])
def test_a_path_in_place_of_a_transcript_is_read(make, header):
    make("wavs/a.txt", "One\nmore.\n"), make("wavs/b.lab", "Two.")
    path = make("list.csv", f"{header}wavs/a.wav,wavs/a.txt\nwavs/b.wav,wavs\\b.lab\n")
    assert pairs(tk.read_corpus(path)) == [("a", "One more."), ("b", "Two.")]
    os.remove(path.parent / "wavs/b.lab")
    with pytest.raises(tk.DataError, match="list.csv, line .*b.lab cannot be read"):
        tk.read_corpus(path)
    with pytest.warns(UserWarning, match="left out: 1"):
        assert pairs(tk.read_corpus(path, errors="skip")) == [("a", "One more.")]


def test_a_sentence_may_end_in_a_files_name(make):
    assert tk.read_corpus(make("list.txt", "a|Now open readme.txt"))[0]["text"].endswith("me.txt")


def test_lines_count_blanks_and_breaks_inside_cells(make):
    assert origin(tk.read_corpus(make("a.csv", "a|One.\r\n\r\n  \r\nb|Two.\r\n")), 1)[1] == 4
    corpus = tk.read_corpus(make("a.csv", 'id,text\na,"One\n\nmore."\nb,Two.\n'))
    assert (corpus[0]["text"], origin(corpus, 1)[1]) == ("One\n\nmore.", 5)


def test_values_stay_strings_unless_they_are_plainly_numbers(make):
    assert pairs(tk.read_corpus(make("a.csv", "007|NA\n008|null\n"))) == [
        ("007", "NA"),
        ("008", "null"),
    ]
    corpus = tk.read_corpus(make("a.csv", "id,text,votes,mos,code\n1,2,3,4.5,007\n2,x,,4,1\n"))
    assert [corpus[0][name] for name in ("id", "text", "votes", "mos", "code")] == [
        "1",
        "2",
        3,
        4.5,
        "007",
    ]


@pytest.mark.parametrize(
    "line, expected",
    [
        ("a|Dr. Lee|Doctor Lee", {"text": "Doctor Lee", "raw_text": "Dr. Lee", "speaker": ""}),
        ("a|yes|yes", {"text": "yes", "speaker": ""}),
        ("a|ann|It is so.", {"text": "It is so.", "speaker": "ann"}),
        ("a.wav|It is so.|12", {"text": "It is so.", "speaker": "12"}),
        ("a|你好。|spk_1", {"text": "你好。", "speaker": "spk_1"}),
        ("a|It is 1.|It is one.|1.5", {"text": "It is one.", "seconds": 1.5}),
        ("a|It is 1.|It is one.|ann", {"text": "It is one.", "speaker": "ann"}),
    ],
)
def test_columns_without_a_header(make, line, expected):
    assert tk.read_corpus(make("list.txt", line))[0].items() >= expected.items()


@pytest.mark.parametrize(
    "line",
    [
        "a|ann|happy",
        "a|ann|anna",
        "a|yes|Speaker One",
        "a|It is so.|What a day!",
        "a|你好|ni3 hao3",
    ],
)
def test_unsettled_columns_ask_for_the_format(make, line):
    path = make("list.txt", line)
    with pytest.raises(tk.DataError, match="list.txt: cannot tell.*format=.*columns="):
        tk.read_corpus(path)
    _, second, third = line.split("|")
    assert tk.read_corpus(path, format="ljspeech")[0]["text"] == third
    assert tk.read_corpus(path, columns=["id", "text", "note"])[0]["text"] == second


@pytest.mark.parametrize("header", ["Clip,Words", "Clip,text", "path,Words"])
def test_unknown_headers_ask_for_columns(make, header):
    path = make("list.csv", f"{header}\na.wav,One.\n")
    with pytest.raises(tk.DataError, match="cannot tell which column.*columns="):
        tk.read_corpus(path)
    columns = dict(zip(["audio", "text"], header.lower().split(",")))
    assert pairs(tk.read_corpus(path, columns=columns)) == [("a", "One.")]


def test_a_transcript_is_not_taken_for_a_path(make):
    path = make("list.txt", "It is so.|a")
    with pytest.raises(tk.DataError, match="cannot tell.*columns="):
        tk.read_corpus(path)
    assert pairs(tk.read_corpus(path, columns=["text", "audio"])) == [("a", "It is so.")]


def test_decimal_commas(make):
    corpus = tk.read_corpus(make("list.csv", "id;text;duration\na;x;1,5\nb;y;3,125\n"))
    assert corpus["seconds"].tolist() == [1.5, 3.125]


def test_empty_transcripts_are_rows_for_the_audit(make):
    assert pairs(tk.read_corpus(make("list.txt", "a|\nb|   \nc|♪"))) == [
        ("a", ""),
        ("b", ""),
        ("c", "♪"),
    ]


def test_two_candidates_for_the_text(make):
    path = make("list.csv", "path,sentence,transcript\na.wav,One.,Won.\n")
    with pytest.raises(tk.DataError, match=r"columns=\{'text'"):
        tk.read_corpus(path)
    assert tk.read_corpus(path, columns={"text": "transcript"})[0]["text"] == "Won."


@pytest.mark.parametrize(
    "content, message",
    [
        ("a|One.\nb|left | right\nc|Three.\n", "3 fields found, 2 expected"),
        ("a|One.\nb\nc|Three.\n", "no transcript"),
        ("\nMy own corpus|\na|One.\nc|Three.\n", "no transcript"),
        ("id;text;end\nb;x;1,234\na;One.;2\nc;Three.;\n", "end is '1,234'"),
        ("a|One.\n|Two.\nc|Three.\n", "audio is empty"),
        ("a|One.\na|Two.\nc|Three.\n", "duplicate id, also at .*list.csv, line 1"),
        ('a,One.\nb,"Two" more\nc,Three.\n', "quotation mark"),
        ("\nb|Two.\nid|text\na|One.\nc|Three.\n", "above the header"),
        ("id;text;duration\nb;x;soon\na;One.;1,5\nc;Three.;\n", "seconds is 'soon'"),
        ("id,text,start,end\nb,x,2,1\na,One.,,\nc,Three.,,\n", "ends at 1 s and starts at 2 s"),
    ],
)
def test_a_bad_row_is_named_or_skipped(make, content, message):
    path = make("list.csv", content)
    with pytest.raises(tk.DataError, match=f"list.csv, line 2.*{message}"):
        tk.read_corpus(path)
    with pytest.warns(UserWarning, match="left out: 1") as warned:
        corpus = tk.read_corpus(path, errors="skip")
    assert len(warned) == 1 and corpus["text"].tolist() == ["One.", "Three."]
    assert [(row.file, row.line) for row in corpus.skipped] == [(str(path), 2)]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("content", ["", "\n \n", "\ufeff"])
def test_an_empty_manifest_is_an_error(make, name, content):
    with pytest.raises(tk.DataError, match=f"{name} holds no utterances"):
        tk.read_corpus(make(name, content), errors="skip")


def test_encodings(make):
    path = make("list.csv", b"a|One.\nb|caf\xe9\n")
    with pytest.raises(tk.DataError, match="line 2: not UTF-8"):
        tk.read_corpus(path)
    assert tk.read_corpus(path, encoding="cp1252")[1]["text"] == "café"


@pytest.mark.slow
def test_the_locale_does_not_change_the_encoding(make):
    code = "import sys, ttskit; print(ascii(ttskit.read_corpus(sys.argv[1])[0]['text']))"
    env = child_env(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    command = [sys.executable, "-c", code, make("list.csv", "a|café\n")]
    assert subprocess.check_output(command, env=env).strip() == rb"'caf\xe9'"


def test_ids_come_from_file_names(make):
    lines = [f"{name}.wav|x" for name in ("a.1", "a.2", "p/a", "q/a", "q/b")]
    corpus = tk.read_corpus(make("list.txt", "\n".join(lines)))
    assert corpus["id"].tolist() == ["a.1", "a.2", "p/a", "q/a", "b"]


def test_bare_ids_find_any_extension(make):
    audio = [str(make(name)) for name in ("wavs/a.flac", "wavs/b.1.WAV")]
    assert tk.read_corpus(make("metadata.csv", "a|x\nb.1|y"))["audio"].tolist() == audio


@pytest.mark.parametrize("listed, saved", [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")])
@pytest.mark.parametrize("name", ["voilà/é", "voilà/é.wav"])
def test_either_normal_form_finds_the_audio(make, listed, saved, name):
    make(unicodedata.normalize(saved, "voilà/é.wav"))
    corpus = tk.read_corpus(make("list.txt", unicodedata.normalize(listed, f"{name}|x")))
    assert (corpus[0]["id"], corpus["seconds"][0]) == ("\xe9", 1)


def test_a_path_in_another_case_is_named(make, tmp_path):
    make("wavs/a.wav")
    if (tmp_path / "Wavs").exists():
        pytest.skip("this disk ignores letter case")
    with pytest.raises(tk.DataError, match="line 1.*no audio file at .*Wavs/a.wav"):
        tk.read_corpus(make("list.txt", "Wavs/a.wav|One.")).load_audio(0)


@pytest.mark.parametrize("prefix", ["", "DUMMY/", "/mnt/old/speech/", "D:\\data\\"])
def test_root_replaces_another_machines_folder(make, tmp_path, prefix):
    audio = [str(make(f"here/{name}.wav")) for name in ("p/a", "q/a")]
    make("here/a.wav")
    path = make("lists/train.txt", f"{prefix}p/a.wav|One.\n{prefix}q/a.wav|Two.\n")
    assert tk.read_corpus(path, root=tmp_path / "here")["audio"].tolist() == audio


@pytest.mark.slow
def test_excel(make, tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("takes")
    for row in ["Takes"], [], ["ID", "Text", "Duration"], [7.0, "=1+1", 1.5], ["008", 1984, None]:
        sheet.append(row)
    book.save(tmp_path / "takes.xlsx")
    corpus = tk.read_corpus(tmp_path)
    assert (pairs(corpus), corpus[0]["seconds"]) == ([("7", "=1+1"), ("008", "1984")], 1.5)
    assert origin(corpus, 1)[1] == 5 and corpus[0]["audio"].endswith(f"wavs{os.sep}7.wav")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "takes.xlsx")
    with pytest.raises(tk.DataError, match="2 sheets"):
        tk.read_corpus(tmp_path)
    with pytest.raises(tk.DataError, match="not an Excel workbook"):
        tk.read_corpus(make("other.xlsx", "a|One."))
