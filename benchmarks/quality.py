"""The runs of `tinsmith bench quality` with any settings. Each variant prints one line of JSON."""

import argparse
import json
import time
from pathlib import Path

import torch

from tinsmith.bench.quality import VARIANTS, measure
from tinsmith.models.opening import silence_logging
from tinsmith.runs.settings import Settings

DEFAULTS = {"steps": 200, "lr": 2e-5, "batch_size": 2, "seq_len": 128, "seed": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    parser.add_argument("--device")
    parser.add_argument("--held-out-tokens", type=int, default=8192, help="at most a tenth of the data is held out")
    parser.add_argument("--record", type=Path, help="also append the results to this JSON Lines file")
    options = vars(parser.parse_args())
    names, held_out_tokens, record = (options.pop(key) for key in ("variants", "held_out_tokens", "record"))
    settings = Settings(**options)
    common = {key: options[key] for key in ("model", *DEFAULTS)}
    common |= {"data": settings.data.name, "max_grad_norm": settings.clipping_norm, "torch": torch.__version__}
    silence_logging()
    for name in names:
        started = time.perf_counter()
        result = measure(name, settings, held_out_tokens)
        line = json.dumps({"variant": name, **result, **common, "seconds": round(time.perf_counter() - started)})
        print(line, flush=True)
        if record:
            with record.open("a", encoding="utf-8") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
