"""Set a text's words apart from what may not be spoken: names, brackets and other markup.

The patterns here give only the chance that something is spoken. The aligner decides by the sound.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ttskit.segmenting.scripts import Line
from ttskit.text.spelling import UNSPACED, letters

HARDLY, PERHAPS, PROBABLY = 0.001, 0.3, 0.7  # the chances that a part is spoken
UNCLEAR = "[unclear]"  # stands for speech that the text does not spell out

_WIDE = f"[{UNSPACED}\u3001-\u303f\uff01-\uff60]"  # with Chinese and Japanese punctuation
_WRAP = re.compile(rf"(?:(?<={_WIDE})|(?<={_WIDE}[”’]))\s*\n\s*(?=[“‘]?{_WIDE})")
_ROW = re.compile(r"^[^\s|]*\d[^\s|]* ?\|(.*)", re.MULTILINE)  # "f001|text", as in a manifest
_LAYOUT = re.compile(  # footnote marks, times, rules, and Markdown's headings and emphasis
    r"\[\^?\d[\d:.]*\]|(?<=[^\w\s])[⁰¹²³⁴-⁹]+|^[^\w\n]+$|^#+ |```\w*|\*+|\b_+|_+\b", re.MULTILINE
)
_HEADING = re.compile(  # a paragraph of a few words with no full stop, or a line's number or id
    r"(\A\s*(?:[^\s:]+ ){0,3}[^\s:]{0,20}\w(?=\s*\Z)|^ *[IVXLC]+\.? *$"
    r"|^ *[-a-zA-Z_]*\d[-a-zA-Z_\d]*(?:\.?[ \t]|[,;](?!\d)|\.?$))",
    re.MULTILINE,
)
_CENSORED = re.compile(r"(?i)[\[(]\s*(__+|bleep|inaudible|unintelligible)[^\])]*[\])]")
_BRACKET = re.compile(r"( ?(?:\[[^\[\]]*\]|[(（][^()（）]*[)）]|【[^【】]*】|(?<!\w)\*[^*]+\*))")
_NOISE = re.compile(r"(?i)laugh|chuckl|applau|m[uú]si|sighs?\b|cough|lacht|rires|risas|笑|拍手")
_LINE = re.compile(
    r"""(?=.|\n)[ ]*(?:<v[^\s>]*[ ](?P<voice>[^>]*)>[ ]*)?
    (?P<label>
        [\[(]?(?P<numbered>(?i:speaker)[ _]?\d+)(?:[\])]:?|[ ]?:)[ ]*
      | (?P<name>\[[^\]]+\]|[^\W\d][^:：,;!?，。"“(\[\n]{0,30}?)
        (?:[ ]?[(\[][^)\]]*[)\]])?                 # MAN (on the phone):
        [ ]?(?::(?!\S)|：)[ ]*                   # but not 50:50
    )?(?P<rest>.*\n?)""",
    re.VERBOSE,
)


def join_lines(text: str) -> str:
    """Return a text on one line. A line break is a space, except in Chinese or Japanese.

    >>> join_lines("one\\ntwo "), join_lines("我们\\n回家")
    ('one two', '我们回家')
    """
    return " ".join(_WRAP.sub("", text).split())


def parse_script(text: str) -> list[Line]:
    """Return a script's lines, without the marks of its layout.

    >>> [(line.text, line.chance) for line in parse_script("f01|A *red* sky.[1] [Music]")]
    [('A red sky.', 1.0), (' [Music]', 0.001)]
    """
    text = _ROW.sub(lambda row: max(row[1].split("|")[::-1], key=len).strip(), text)
    blocks = []
    for paragraph in re.split(r"(?<=\n\n)", _LAYOUT.sub("", _CENSORED.sub(UNCLEAR, text))):
        parts = enumerate(_HEADING.split(paragraph))
        blocks += [Line(part, chance=PROBABLY if k % 2 else 1.0) for k, part in parts]
    return split_markup(blocks)


def split_markup(blocks: Sequence[Line]) -> list[Line]:
    """Split cues or paragraphs into labels, brackets and plain words, each with its speaker.

    As in WebVTT, a line that opens with `<v Ann>` is Ann's turn. `<v >` is someone else's.
    """
    rows = []
    for block in blocks:
        text = _BRACKET.sub(lambda part: part[0].replace("\n", " "), block.text)
        text = re.sub(r"[^\S\n]", " ", text)
        rows += [(block, row) for row in _LINE.finditer(_CENSORED.sub(UNCLEAR, text))]
    counts = Counter(row["name"] for _, row in rows)
    chances = [_judge_label(row, counts[row["name"]]) for _, row in rows]
    names = [
        (row["numbered"] or row["name"]).strip("[] ") if chance < 0.5 else row["voice"]
        for (_, row), chance in zip(rows, chances)
    ]
    # A transcript names every turn, so a name holds until the next. A film names only some cues.
    is_transcript = len(set(names) - {None}) > 1 and names[0] and "" not in names

    lines: list[Line] = []
    speaker = last = ""
    for (block, row), name, chance in zip(rows, names, chances):
        turn = name == "" or name not in (None, last)
        if name is not None:
            speaker = last = name
        label, rest = row["label"] or "", row["rest"]
        if chance == 1:
            label, rest = "", row[0] if row["voice"] is None else label + rest
        if block.end >= 0 and row.end() < len(row.string):  # a cue wraps wherever it has to
            rest = rest[:-1] + ("" if _WRAP.match(row.string, row.end() - 1) else " ")
        for text, likely in [(label, chance), *_split_brackets(rest, row.string)]:
            if text:
                likely = min(likely, block.chance)
                lines.append(Line(text, block.start, block.end, speaker, likely, turn))
                turn = False
        if row.end() == len(row.string) and rest.endswith("\n") and not is_transcript:
            speaker = ""
    return lines


def _judge_label(row: re.Match[str], count: int) -> float:
    """Return the chance that a line's label is spoken, given how many lines it opens."""
    name, words = row["name"] or "", (row["name"] or "").split()
    if row["numbered"] or name.startswith("["):
        return HARDLY
    quotes = row["rest"].startswith(("“", "「", "『")) and name == name.lower()  # 他说：“好。”
    if not 0 < len(words) <= 3 or words[0].islower() or words[-1].islower() or quotes:
        return 1.0
    in_capitals = name.isupper() and len(letters(name)) > 2  # "JOSÉ: ", but not "OK: "
    if count > 1 or (in_capitals and not row["rest"].isupper()):
        return HARDLY
    before_sentence = row["rest"][:1].isupper() and not re.search(r"\d", name)  # no "Step 2: "
    return PERHAPS if before_sentence and not name.isupper() else PROBABLY


def _split_brackets(text: str, block: str) -> Iterator[tuple[str, float]]:
    """Yield the parts of one of a block's lines, each with the chance that it is spoken."""
    parts = _BRACKET.split(text)
    for before, bracket in zip(parts[::2], parts[1::2]):
        yield before, 1.0
        inside = bracket.strip()[1:-1].strip()
        if not letters(inside):
            continue
        is_long = len(re.findall(rf"[{UNSPACED}]{{1,2}}|\S+", inside)) > 3 and not inside.isupper()
        is_alone = bracket.strip() == block.strip()
        is_note = _NOISE.search(inside) or (bracket[-1] in "]】" and not (is_long and is_alone))
        if inside[-1] in ".!?,;。" or UNCLEAR in bracket or (is_long and not is_note):
            yield bracket, 1.0  # if it is not read, the aligner leaves it out like any other line
        elif is_note:
            yield bracket, PERHAPS if is_long else HARDLY
        else:  # "the agency (NASA)", or "Come in. (door opens)"
            yield bracket, PROBABLY if before[-1:].isalnum() else PERHAPS
    yield parts[-1], 1.0
