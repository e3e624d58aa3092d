"""The public names and signatures, pinned. Lines may join the pin, and options a signature."""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import ttskit as tk
from ttskit.fields import Source
from ttskit.quality import Finding, Report
from ttskit.text import Tokenizer

PIN = Path(__file__).parent / "fixtures/interface.txt"
COMPAT = ("fastspeech", "encodec", "paddlespeech", "speechbrain", "coqui")
# Members that only the kit's other folders use.
STEPS = ("check", "inherit", "is_new", "look_up", "split", "to_recipe")
INTERNAL = {f"tokenizer().{name}" for name in STEPS}
INTERNAL |= {f"tk.WaveDataset.{name}" for name in vars(Source) if name != "lengths"}
INTERNAL |= {"tk.SpeechFormat.join"}
NOT_CONSTRUCTED = (tk.Store, tk.Batch, tk.DataError, Finding, Report, Tokenizer)


def describe(name, value):
    """Yield a line for a name, and for each public name inside it."""
    ours = getattr(value, "__module__", "").startswith("ttskit")
    if callable(value) and ours and value not in NOT_CONSTRUCTED:
        parameters = inspect.signature(value).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        yield name + re.sub(r"<(class|function|bound method)[^>]*>+", "...", str(bare))
    else:
        yield name
    if inspect.ismodule(value):
        inside = value.__all__
    elif inspect.isclass(value) and ours:
        bases = [base for base in value.__mro__ if base.__module__.startswith("ttskit")]
        names = {n for b in bases for n in (*vars(b), *getattr(b, "__dataclass_fields__", ()))}
        inside = [name for name in names if not name.startswith("_")]
    else:
        inside = []
    for member in sorted(m for m in inside if f"{name}.{m}" not in INTERNAL):
        yield from describe(f"{name}.{member}", getattr(value, member, None))


def native():
    returned = {"report": Report, "finding": Finding, "tokenizer()": Tokenizer}
    return [
        line for name, value in {"tk": tk, **returned}.items() for line in describe(name, value)
    ]


def interface():
    modules = {name: import_module(f"ttskit.compat.{name}") for name in COMPAT}
    return native() + [line for name in COMPAT for line in describe(name, modules[name])]


def test_the_interface_is_as_pinned():
    assert interface() == PIN.read_text(encoding="utf-8").splitlines()


def test_every_public_name_is_documented():
    page = (PIN.parents[2] / "docs/api.md").read_text(encoding="utf-8")
    lines = [line for line in native() if not line.startswith("tk.MelConfig.")]
    names = {line.replace("()", "").split("(")[0].split(".")[-1] for line in lines}
    assert names - set(re.findall(r"\w+", page)) == set()


@pytest.mark.slow
def test_batches_need_only_torch_numpy_and_pyarrow(tmp_path):
    program = f"""
import sys
heavy = "soundfile soxr matplotlib ipywidgets IPython tqdm anyascii platformdirs transformers"
heavy += " rapidfuzz langcodes praatio xxhash unicode_rbnf"
sys.modules.update(dict.fromkeys(heavy.split()))  # importing any of them now fails
import ttskit as tk
store = tk.write_store({str(tmp_path)!r}, [dict(tokens=[1, 2])])
print(next(iter(tk.Loader(store, batch_size=1, device="auto")))["tokens"].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[1, 2]]\n"


if __name__ == "__main__":  # python -m tests.test_interface, after adding to the interface
    PIN.write_text("\n".join(interface()) + "\n", encoding="utf-8")
