"""The fine-tune's models and exports against transformers' own. It records the tests' logits."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import harness
from examples import hub
from examples.llama import config as configs
from examples.llama import export, files, model
from tests.integration import families


def _loaded(folder: Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def _logits(folder: Path) -> np.ndarray:
    return _loaded(folder)(torch.tensor(families.TOKENS)).logits.detach().numpy()


def _gaps(source: Path) -> list[float]:
    """Ours for the files as they are and as transformers saves them; and theirs for our export."""
    saved, exported = source.with_name("saved"), source.with_name("exported")
    _loaded(source).save_pretrained(saved)
    found = []
    for folder in (saved, source):
        reader = files.Reader(folder, configs.read(folder))
        found.append(model.logits(reader.config, reader.read(), families.TOKENS))
    tokenizer = hub.tokenizer(source)
    export.whole_model(
        reader.fetch, reader.config, source, tokenizer, export.Folder(exported, "a"), 0
    )
    return [np.abs(x - _logits(source)).max() for x in (*found, _logits(exported))]


def main() -> None:
    transformers.logging.disable_progress_bar()
    harness.table_head("model", "saved by transformers", "as written", "exported")
    recorded = {}
    for name in families.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            source = families.save(Path(folder, "source"), name)
            gaps = _gaps(source)
            recorded[name] = _logits(source)[0, -1, :8].astype(float).round(6).tolist()
        harness.table_row(name, *(f"{x:.0e}" for x in gaps))
        harness.require(max(gaps) < 1e-4, f"the logits of {name} are transformers'")
    families.RECORD.write_text(json.dumps(recorded).replace("], ", "],\n ") + "\n")


if __name__ == "__main__":
    main()
