"""Holds a tiny model of every causal type in the installed transformers to its eager self, and writes docs/families.md.

    python tools/sweep_families.py                 # the types that have no record for this version of transformers
    python tools/sweep_families.py llama qwen3     # these, again
    python tools/sweep_families.py --all           # every type, again

Each record is stored as soon as it is made, so a sweep that was stopped goes on where it was.
"""

import argparse
import json
import multiprocessing
import sys
import traceback
import warnings
from pathlib import Path

import transformers

from tinsmith.errors import UsageError
from tinsmith.messages import first_line
from tinsmith.models.families import family_of

ROOT = Path(__file__).resolve().parent.parent
RECORDS, PAGE = ROOT / "benchmarks" / "results" / "families.json", ROOT / "docs" / "families.md"
START = "<!-- tools/sweep_families.py writes the rest of this page -->\n"
TOLERANCE = 2e-4  # of a tensor's largest value, in fp32
SECONDS = 120


def examine(model_type, connection):
    """Runs in a process of its own, which may hang or die."""
    from support import every_model, sweep

    stage = "no tiny model"
    try:
        eager = every_model.eager_twin(model_type)
        stage = "fails unpatched"
        expected = sweep.expected_of(eager)
        stage = "fails"
        record = sweep.compare(eager, *expected) | {"text_type": eager.config.get_text_config().model_type}
        record["errors"] = {name: float(f"{error:.1g}") for name, error in record["errors"].items()}
    except UsageError as error:
        record = {"failure": "refused", "cause": first_line(error)[:200]}
    except Exception as error:
        traceback.print_exc(limit=-3)
        record = {"failure": stage, "cause": f"{type(error).__name__}: {first_line(error)}"[:200]}
    connection.send(record)


def record_of(model_type):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=examine, args=(model_type, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else {"failure": "fails", "cause": f"not done in {SECONDS} s"}
    except EOFError:
        return {"failure": "fails", "cause": "the process died"}
    finally:
        process.kill()
        process.join()


def failure_of(record):
    if "failure" in record:
        return record["failure"]
    return None if all(error <= TOLERANCE for error in record["errors"].values()) else "differs"


def tables(results):
    """The page's own part. Types that fare alike share a row."""
    alike, failed = {}, {}
    for name, record in sorted(results["types"].items()):
        if failure := failure_of(record):
            failed.setdefault(failure, []).append(name)
            continue
        family = family_of(record["text_type"])
        exports = [label for label, spec in (("GGUF", family.gguf), ("MLX", family.mlx)) if spec]
        fused = [kind + "*" * (kind in record["left"]) for kind in record["fused"]]
        alike.setdefault((", ".join(fused), "yes" * record["packs"], ", ".join(exports)), []).append(name)
    count = sum(map(len, alike.values()))
    lines = [f"With transformers {results['transformers']}, {count} of {len(results['types'])} types agree.", ""]
    lines += ["| Model types | Fused | Packs | Exports |", "|---|---|---|---|"]
    for cells, names in sorted(alike.items(), key=lambda item: (not item[0][2], not item[0][1], item[1])):
        lines.append(f"| {' | '.join((', '.join(names), *cells))} |")
    lines += ["", "| Not shown to agree | Model types |", "|---|---|"]
    lines += [f"| {failure} | {', '.join(names)} |" for failure, names in sorted(failed.items())]
    return "\n".join(["", *lines, ""])


def store(results):
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(results["types"].items()))
    RECORDS.write_text(f'{{"transformers": "{results["transformers"]}", "types": {{\n{rows}\n}}}}\n')


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="model types to do again")
    parser.add_argument("--all", action="store_true", help="drop every record first")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT / "tests" / "python"))
    from support import every_model, sweep

    known = every_model.model_types()
    if unknown := set(options.types) - set(known):
        parser.error(f"not causal model types of this transformers: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    results = json.loads(RECORDS.read_text()) if RECORDS.exists() else {}
    if options.all or results.get("transformers") != transformers.__version__:
        results = {"transformers": transformers.__version__, "types": {}}
    sweep.torch.set_num_threads(1)  # a pool of threads does not survive a fork
    first = every_model.eager_twin("llama")  # so that no process imports and starts all of it again
    sweep.compare(first, *sweep.expected_of(first))
    for name in options.types or [each for each in known if each not in results["types"]]:
        results["types"][name] = record = record_of(name)
        print(name, failure_of(record) or "agrees", json.dumps(record), flush=True)
        store(results)
    PAGE.write_text(PAGE.read_text("utf-8").partition(START)[0] + START + tables(results), "utf-8")


if __name__ == "__main__":
    main()
