"""Files of preference data."""

import json
from pathlib import Path


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


def pairs(count=20):
    """Of unequal length. Tin is always the better answer."""
    return [
        {
            "prompt": [user("?" * n)],
            "chosen": [assistant("tin" + "!" * (n % 3))],
            "rejected": [assistant("wood" * (n % 2 + 1))],
        }
        for n in range(1, count + 1)
    ]


def labelled(count=20):
    return [
        {"prompt": each["prompt"], "completion": each["chosen" if n % 3 else "rejected"], "label": n % 3 > 0}
        for n, each in enumerate(pairs(count))
    ]


def write_for(objective, path="judged.jsonl", count=20):
    return write_records(path, labelled(count) if objective == "kto" else pairs(count))
