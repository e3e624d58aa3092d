"""Bringing a store's folder up to date: what it carries on, what it refuses, and if it is done."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from ttskit.errors import DataError
from ttskit.features.driver import digest_json
from ttskit.files import StrPath, cache_folder, local_path
from ttskit.store import earlier, legacy
from ttskit.store.building import build, report
from ttskit.store.cache import cached_folders
from ttskit.store.recipe import Recipe, differences, merge, settings
from ttskit.store.rows import Job, digest_keys
from ttskit.store.shards import VERSION, read_manifest
from ttskit.store.store import Store, open_store
from ttskit.store.writing import check_loss, check_recipe, claim, sweep


def update(
    job: Job,
    fixed: Recipe,
    like: Recipe,
    like_folders: list[Path],
    out: StrPath | None,
    overwrite: bool,
) -> Store:
    """Return the job's store. `fixed` is its recipe without the tables that are still to learn."""
    recipe, rows = job.learn_tables(fixed, like), job.digest_rows(job.table.drop_columns("audio"))
    paths = digest_json(job.table["audio"].to_pylist())
    folder = _find_in_cache(job, recipe, like, [rows, paths]) if out is None else local_path(out)
    with claim(folder := folder.resolve()) as (old, unlocked):
        if old and out is not None:
            base = old["recipe"]  # a named folder keeps its tables, unless like= has other ones
            if like:
                base = like if differences(base, like) else merge(like, base)
            recipe = job.learn_tables(fixed, base)
        if guarded := bool(old) and out is not None and not overwrite:
            added = recipe["extractors"] | old["recipe"].get("extractors", {})  # which lose nothing
            check_recipe(folder, old["recipe"] | {"extractors": added}, recipe)
        store = _open_or_warn(folder) if old else None
        job.check_rows(recipe)
        notes: dict[str, Any] = {"paths": paths}
        if recipe["extractors"].get("durations", "").startswith("learn"):
            # The folder keeps its aligner, unless that was learnt on under half as many rows.
            count = old.get("aligner_rows", len(store or job.inputs))
            own = [folder] if guarded and 2 * count >= len(job.inputs) else []
            notes |= _fit_aligner(job, recipe, [*like_folders, *own])
        job.find_keys()
        fields = [(each.field.pad, each.field.axis) for each in job.extractors.values()]
        sources = digest_json(recipe, fields, rows, list(job.keys), digest_keys(job.keys))
        notes["sources"] = sources
        if store and old["version"] < VERSION:
            sources = legacy.find_sources(job, recipe, old["version"], fields)
            if guarded and job.tokenizer and "sources" in old:
                legacy.warn_of_new_tokens(job, recipe, store)
        is_right = store and old.get("sources") == sources and (job.skip or not store.skipped)
        # Rows that were left out are tried again, since their fault may have passed.
        if store and is_right and old.get("paths") == paths and not store.skipped:
            if not unlocked:
                sweep(folder, old)
            report(store)
            return store

        stored, repairing = (
            earlier.read_rows(store, folder, old) if store else [],
            bool(old and not store),
        )
        del store  # Windows cannot delete a file that is mapped
        if guarded:
            check_loss(folder, earlier.count_staying(stored, job), len(stored))
        try:
            if unlocked:
                raise unlocked
            donors = cached_folders() if out is None else []
            return build(job, recipe, folder, donors, repairing, stored, notes)
        except OSError:
            if not is_right:
                raise
            # It cannot be rewritten, but only its format or its audio's paths are out of date.
            report(store := open_store(folder))
            return store


def _find_in_cache(job: Job, recipe: Recipe, like: Recipe, rows: list[str]) -> Path:
    """Return the folder in the cache for these settings and rows."""
    name = digest_json(recipe, rows, [each.settings for each in job.extractors.values()])
    folder = cache_folder() / digest_json(settings(recipe))[:12] / name[:12]
    text = job.tokenizer
    if text and text.is_new and text.name != "symbols" and not (like or folder.exists()):
        legacy.check_ids(job, recipe, cached_folders())
    return folder


def _open_or_warn(folder: Path) -> Store | None:
    try:
        return open_store(folder)
    except DataError as error:
        warnings.warn(f"Repairing the store: {str(error).split('. ')[0]}.", stacklevel=4)
        return None


def _fit_aligner(job: Job, recipe: Recipe, lenders: list[Path]) -> dict[str, Any]:
    """Give the job the first fitting aligner of these stores, or a new one. Return its notes."""

    def kind(recipe: Recipe) -> list[object]:
        return [recipe["extractors"]["durations"], *map(recipe["text"].get, ("name", "g2p"))]

    saved, count = None, len(job.inputs)
    for folder in lenders:
        with contextlib.suppress(DataError, OSError):
            manifest = read_manifest(folder)
            if "aligner" in manifest and kind(manifest["recipe"]) == kind(recipe):
                saved, count = manifest["aligner"], manifest.get("aligner_rows", count)
                break
    return {"aligner": job.fit(saved), "aligner_rows": count}
