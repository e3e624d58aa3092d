"""The `ttskit` command."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ttskit as tk
from ttskit.store.cache import clear_cache, describe_cache


def _demo(args: argparse.Namespace) -> int:
    corpus = tk.read_corpus(args.path, **_reading(args)) if args.path else tk.demo_corpus()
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
    print(f"Audio       {len(store):,} clips, {seconds / 3600:,.2f} hours")
    print(f"Store       {store.path}, ready in {preparing:,.1f} s")
    print(f"Batches     {len(loader):,} of at most {args.max_frames:,} frames, on {loader.device}")
    print(f"Last batch  {batch!r}")
    print(f"Padding     {1 - store.lengths('mel').sum() / padded:.1%} of the mel frames")
    print(f"Throughput  {len(store) / loading:,.0f} clips a second,", end=" ")
    print(f"{seconds / loading:,.0f} times real time")
    return 0


def _audit(args: argparse.Namespace) -> int:
    report = tk.audit(args.path, mel=args.mel, text=args.text, **_reading(args))
    for target, render in ((args.json, report.to_json), (args.html, report.to_html)):
        if target == "-":
            print(render())
        elif target:
            Path(target).write_text(render(), encoding="utf-8")
    if "-" not in (args.json, args.html):
        print(report)
    return 1 if report.errors else 0


def _cache(args: argparse.Namespace) -> int:
    for folder in clear_cache() if args.clear else ():
        print(f"Kept {folder}, which is being written.")
    print(describe_cache())
    return 0


def _lab(args: argparse.Namespace) -> int:
    from ttskit.display.lab import launch

    return launch(Path(args.folder), args.rest)


def _reading(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("format", "root", "encoding", "columns")}
    return {name: value for name, value in options.items() if value}


def _columns(names: str) -> dict[str, str] | list[str]:
    parts = [part.strip() for part in names.split(",")]
    return dict(part.split("=", 1) for part in parts) if "=" in names else parts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ttskit", description=tk.__doc__)
    parser.add_argument("--version", action="version", version=tk.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="take a corpus to batches, and print the figures")
    demo.add_argument("path", nargs="?", metavar="CORPUS", help="default: the demo corpus")
    demo.add_argument("--max-frames", type=int, default=4000, help="a batch's cap (%(default)s)")
    demo.set_defaults(run=_demo, mel="hifigan", text="characters")

    audit = commands.add_parser("audit", help="find a corpus's faults; exit status 1 on errors")
    audit.add_argument("path", metavar="PATH", help="a folder or a manifest")
    for form in ("json", "html"):
        about = f"write the report as {form.upper()}, to FILE or the standard output"
        audit.add_argument(f"--{form}", nargs="?", const="-", metavar="FILE", help=about)
    audit.set_defaults(run=_audit)

    for command in (demo, audit):
        command.add_argument("--mel", help="a mel preset, such as hifigan or vocos")
        command.add_argument("--text", help="a tokenizer, such as characters or english")
        command.add_argument("--format", help="the corpus's layout, where it is ambiguous")
        command.add_argument("--root", help="the folder that holds the audio")
        command.add_argument("--encoding", help="the manifest's encoding, such as cp1252")
        about = "such as audio=clip,text=sentence, or audio,speaker,text where there is no header"
        command.add_argument("--columns", type=_columns, help=about)

    cache = commands.add_parser("cache", help="list the stores in the cache")
    cache.add_argument("--clear", action="store_true", help="delete them")
    cache.set_defaults(run=_cache)

    about = "copy the notebooks and open JupyterLab, which gets any other --option=value"
    lab = commands.add_parser("lab", help=about, description=about)
    lab.add_argument("folder", nargs="?", default="ttskit-notebooks", metavar="FOLDER")
    lab.set_defaults(run=_lab)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 if an audit found errors, or 2 if the command failed."""
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    args.rest = rest
    if rest and args.run is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if hasattr(sys.stdout, "reconfigure"):  # a console may lack a transcript's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"ttskit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
