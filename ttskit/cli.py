"""The `ttskit` command."""

import argparse
import io
import os
import shlex
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ttskit as tk
from ttskit.corpus.exporting import check_export
from ttskit.store.cache import clear_cache, describe_cache
from ttskit.summaries import counted

_READING = ("format", "root", "encoding", "columns")  # the options of `read_corpus`


def _demo(args: argparse.Namespace) -> int:
    corpus = tk.read_corpus(args.path, **_given(args, *_READING)) if args.path else tk.demo_corpus()
    start = time.perf_counter()
    store = tk.prepare(corpus, mel=args.mel, text=args.text)
    preparing = time.perf_counter() - start
    loader = tk.Loader(store, max_frames=args.max_frames, device="auto")
    start, padded = time.perf_counter(), 0
    for batch in loader:
        padded += batch["mel"].shape[:2].numel()
    loading = time.perf_counter() - start
    seconds = store["seconds"].sum()
    print(f"Corpus      {args.path or 'the demo corpus (synthetic speech)'}")
    print(f"Audio       {counted(len(store), 'clip')}, {seconds / 3600:,.2f} hours")
    print(f"Store       {store.path}, ready in {preparing:,.1f} s")
    print(f"Batches     {len(loader):,} of at most {args.max_frames:,} frames, on {loader.device}")
    print(f"Last batch  {batch!r}")
    print(f"Padding     {1 - store.lengths('mel').sum() / padded:.1%} of the mel frames")
    print(f"Throughput  {len(store) / loading:,.0f} clips a second,", end=" ")
    print(f"{seconds / loading:,.0f} times real time")
    return 0


def _audit(args: argparse.Namespace) -> int:
    for target in {args.json, args.html} - {None, "-"}:  # now, and not after the whole audit
        path = Path(target)
        if not path.parent.is_dir():
            raise ValueError(f"Cannot write {path}: there is no folder {path.parent}. Create it.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(
                f"Cannot write {path}: it is a folder, or read-only. Name another file."
            )
    if args.review and not Path(args.review).is_file():  # `audit` would take it for a new review
        raise ValueError(f"There is no review at {args.review}. Name the file that explore saved.")
    options = _given(args, "mel", "text", "asr", "align", "review", "keep", *_READING)
    report = tk.audit(args.path, **options)
    for target, render in ((args.json, report.to_json), (args.html, report.to_html)):
        if target == "-":
            print(render())
        elif target:
            Path(target).write_text(render(), encoding="utf-8")
    if "-" not in (args.json, args.html):
        print(report)
    return 1 if report.errors else 0


def _cut(args: argparse.Namespace) -> int:
    out = Path(args.out)
    longest = check_export(out, args.format, val=args.val, language=args.language)  # fails early
    if args.max_seconds is None:
        args.max_seconds = min(15, longest)
    names = ("text", "asr", "language", "speaker", "speakers", "min_seconds", "max_seconds")
    corpus = tk.segment(args.recordings, **_given(args, *names, "speech", "encoding"))
    text = None if any(corpus["text"]) else False  # without any, the clips are for a vocoder
    clean = tk.audit(corpus, text=text).clean if len(corpus) else corpus
    for kind in sorted({lost.kind for lost in clean.skipped}):  # by the cutter and by the audit
        stretches = [lost for lost in clean.skipped if lost.kind == kind]
        seconds = sum((lost.end or 0) - (lost.start or 0) for lost in stretches)
        print(f"Lost  {seconds / 60:6.1f} min  {kind}: {len(stretches):,}")
        for lost in stretches[:3]:
            print(f"{'':18}{Path(lost.file).name}, {lost.message}")
    if not len(clean):
        raise tk.DataError("No clip was kept, so there is nothing to export.")
    _print_minutes("Kept", clean, "clips")
    for speaker in sorted(set(clean["speaker"]) - {""}):
        _print_minutes("", clean[clean["speaker"] == speaker], speaker)
    clips = clean.export(out, format=args.format, sample_rate=args.sample_rate, val=args.val)
    print(f"Wrote {out}. Its README.md describes the data, and how to train on it.")
    findings = tk.audit(clips, text=text).findings  # the export has settled rates and channels
    for kind in sorted({finding.kind for finding in findings}):
        found = [finding for finding in findings if finding.kind == kind]
        example = f": {len(found):,}, such as {found[0].id}" if found[0].id else ""
        print(f"Check {kind}{example}")
        print(f"{'':6}{found[0].message}")
    if findings:
        print(f"For the whole list: ttskit audit {shlex.quote(str(out))} --html report.html")
    return 0


def _print_minutes(label: str, clips: tk.Corpus, what: str) -> None:
    print(f"{label:6}{clips['seconds'].sum() / 60:6.1f} min  {what}: {len(clips):,}")


def _cache(args: argparse.Namespace) -> int:
    for folder in clear_cache() if args.clear else ():
        print(f"Kept {folder}, which is being written.")
    print(describe_cache())
    return 0


def _lab(args: argparse.Namespace) -> int:
    from ttskit.display.lab import launch, split_arguments

    folder, options = split_arguments(args.rest)
    return launch(Path(folder or "ttskit-notebooks"), options)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _columns(names: str) -> dict[str, str] | list[str]:
    parts = [part.strip() for part in names.split(",")]
    return dict(part.split("=", 1) for part in parts) if "=" in names else parts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ttskit", description=tk.__doc__)
    parser.add_argument("--version", action="version", version=tk.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="prepare a corpus, load it, and print the speed")
    demo.add_argument("path", nargs="?", metavar="CORPUS", help="default: the demo corpus")
    demo.add_argument("--max-frames", type=int, default=4000, help="in a batch (%(default)s)")
    demo.set_defaults(run=_demo, mel="hifigan", text="characters")

    audit = commands.add_parser("audit", help="find a corpus's faults; exit status 1 on errors")
    audit.add_argument("path", metavar="PATH", help="a folder or a manifest")
    for form in ("json", "html"):
        about = f"write the report as {form.upper()}, to FILE or the standard output"
        audit.add_argument(f"--{form}", nargs="?", const="-", metavar="FILE", help=about)
    audit.add_argument("--asr", metavar="MODEL", help="check transcripts with this recogniser")
    audit.add_argument("--align", action="store_true", help="check them without a recogniser")
    audit.add_argument("--review", metavar="FILE", help="apply a review's decisions first")
    about = "count clips with this warning as usable, such as 'two speakers'; may be repeated"
    audit.add_argument("--keep", action="append", metavar="KIND", help=about)
    audit.set_defaults(run=_audit)

    for command in (demo, audit):
        command.add_argument("--mel", help="a mel preset, such as hifigan or vocos")
        command.add_argument("--text", help="a tokenizer, such as characters or english")
        command.add_argument("--format", help="the corpus's layout, where it is ambiguous")
        command.add_argument("--root", help="the folder that holds the audio")
        command.add_argument("--encoding", help="the manifest's encoding, such as cp1252")
        about = "such as audio=clip,text=sentence, or audio,speaker,text where there is no header"
        command.add_argument("--columns", type=_columns, help=about)

    cut = commands.add_parser("cut", help="cut long recordings into clips, and export them")
    cut.add_argument("recordings", nargs="+", metavar="RECORDINGS", help="files or folders")
    cut.add_argument("out", metavar="OUT", help="a new folder")
    cut.add_argument("--text", help="a script or subtitles; default: the file beside each")
    cut.add_argument("--asr", metavar="MODEL", help="a recogniser, such as openai/whisper-small")
    cut.add_argument("--language", help="such as en or de")
    cut.add_argument("--speaker", help="the name of the only speaker")
    cut.add_argument("--speakers", type=int, metavar="N", help="how many people speak")
    about = "False cuts any sound by its level, such as singing"
    cut.add_argument("--speech", type=lambda word: word.lower() != "false", help=about)
    cut.add_argument("--min-seconds", type=float, default=2, help="of a clip (%(default)s)")
    cut.add_argument("--max-seconds", type=float, help="of a clip (15, or the trainer's limit)")
    cut.add_argument("--encoding", help="the text's encoding, such as cp1252")
    cut.add_argument("--format", default="csv", help="such as piper, f5 or xtts (%(default)s)")
    cut.add_argument("--sample-rate", type=int, help="in Hz; default: the trainer's, or unchanged")
    cut.add_argument("--val", type=float, help="the share of clips in a validation list")
    cut.set_defaults(run=_cut)

    cache = commands.add_parser("cache", help="list the stores in the cache")
    cache.add_argument("--clear", action="store_true", help="delete them")
    cache.set_defaults(run=_cache)

    about = "copy the notebooks to FOLDER (ttskit-notebooks), and open them in JupyterLab"
    usage = "%(prog)s [FOLDER] [JupyterLab's options, such as --port 8890]"
    lab = commands.add_parser("lab", help=about, description=about, usage=usage)
    lab.set_defaults(run=_lab)
    return parser


def _say(message: str) -> None:
    hint = " (In this command, Python's name=value is written --name value.)"
    print(f"ttskit: {message}{hint if '=' in message else ''}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 if an audit found errors, or 2 if the command failed."""
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    args.rest = rest
    if rest and args.run is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a transcript's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return args.run(args)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        _say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
