"""The layouts in which data names its pictures."""

import base64
import hashlib
import io
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image

from tinsmith.cli import main
from tinsmith.data.options import DataOptions
from tinsmith.data.records.types import Pair, picture_mark
from tinsmith.data.sources import read_source
from tinsmith.errors import UsageError


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


RED, BLUE = (saved(Image.new("RGB", (6, 4), colour)) for colour in ("red", "blue"))
R, B = (picture_mark(hashlib.sha256(each).hexdigest()) for each in (RED, BLUE))
ENCODED = base64.b64encode(RED).decode()
URL = f"data:image/png;base64,{ENCODED}"
TEXT, BLANK = {"type": "text", "text": "q"}, {"type": "image"}
ANSWER = {"role": "assistant", "content": "a"}


def chat(*parts, **more):
    return {"messages": [{"role": "user", "content": [*parts]}, ANSWER], **more}


@pytest.fixture(autouse=True)
def _pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set/in").mkdir(parents=True)
    for name, content in {"red.png": RED, "in/blue.png": BLUE, "cut.png": RED[:-25], "text.png": b"no"}.items():
        Path("set", name).write_bytes(content)


def source_of(*records, **options):
    Path("set/data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return read_source(Path("set/data.jsonl"), DataOptions(**options), objective="auto")


def questions(source):
    return [record.messages[0]["content"] for _, record in source.entries()]


@pytest.mark.parametrize(
    ("record", "question"),
    [
        (chat(BLANK, TEXT, BLANK, images=["red.png", "in\\blue.png"]), f"{R}q{B}"),
        (chat(TEXT, {"type": "image", "text": None, "index": 0}, image="set/red.png"), f"q{R}"),
        (chat(TEXT, images=[URL]), f"{R}q"),
        (chat({"type": "image", "image": "red.png"}, {"type": "image", "path": "in/blue.png"}), R + B),
        (chat({"type": "image", "image": "red.png"}, TEXT, images=["red.png"]), f"{R}q"),
        (chat(TEXT, {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}), f"q{R}"),
        (chat({"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "q"}), f"{R}q"),
        (chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}), R),
        ({"messages": [{"role": "user", "content": "q", "images": [ENCODED]}, ANSWER]}, f"{R}q"),
        ({"conversations": [{"from": "human", "value": "q<image>"}, ANSWER], "images": ["red.png"]}, f"q{R}"),
        ({"instruction": "<image>q<image>", "output": "a", "images": ["in/blue.png", "red.png"]}, f"{B}q{R}"),
        ({"prompt": [TEXT, BLANK], "completion": "a", "image_path": "red.png"}, f"q{R}"),
        ({"question": "q", "answer": "a", "image": {"bytes": None, "path": "red.png"}}, f"{R}q"),
        (chat({"type": "text", "text": "an <image> tag"}), "an <image> tag"),
        ({"messages": [{"role": "user", "content": "q"}, ANSWER | {"content": "<image>"}], "images": []}, "q"),
    ],
)
def test_each_layout_is_read_and_its_dump_reads_back(record, question, capsys):
    assert questions(source := source_of(record)) == [question]
    assert not any("not trained on" in note for note in source.notes())
    assert main(["data", "set/data.jsonl", "--dump"]) == 0
    assert questions(source_of(json.loads(capsys.readouterr().out))) == [question]


def test_tables_hold_bytes_and_lists():
    rows = [chat(BLANK, TEXT, images=[{"bytes": each, "path": "gone.png"}]) for each in (RED, BLUE)]
    for row in rows:
        row["messages"][1] = {"role": "assistant", "content": [{"type": "text", "text": "a"}]}
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "data.parquet")
    pd.DataFrame([chat(BLANK, TEXT, images=[name]) for name in ("red.png", "in/blue.png")]).to_csv("set/data.csv")
    for name in ("data.parquet", "set/data.csv"):
        assert questions(source := read_source(Path(name))) == [f"{R}q", f"{B}q"]
        assert source.album.image(source.pictures[1]).getpixel((0, 0)) == (0, 0, 255)


def test_both_answers_of_a_pair_have_the_picture():
    sides = {
        "chosen": chat(BLANK, TEXT)["messages"],
        "rejected": [chat(BLANK, TEXT)["messages"][0], ANSWER | {"content": "b"}],
    }
    ((_, pair),) = source_of(sides | {"images": ["red.png"]}).entries()
    assert pair.good.messages[0]["content"] == pair.bad.messages[0]["content"] == f"{R}q"


def test_a_column_that_may_be_about_something_else_is_read_only_if_it_is_named():
    record, named = {"q": "q", "a": "a", "image": "red.png"}, {"completion_field": "a"}
    assert questions(source_of(record, prompt_field="image,q", **named)) == [f"{R}q"]
    assert next(source_of(record | {"image": "q"}, prompt_field="image", **named).entries())[1] == Pair("q", "a")
    listing = {"prompt": "q", "completion": "a", "image_url": "https://example.invalid/a.png"}
    for each, options in ((record, {"prompt_field": "q", **named}), (listing, {})):
        source = source_of(each, **options)
        assert [read for _, read in source.entries()] == [Pair("q", "a")]
        assert any('not trained on: "image' in note for note in source.notes())


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat(TEXT, image="gone.png"), 'there is no picture "gone.png" in set'),
        (chat(TEXT, image="in"), "there is no picture"),
        (chat(TEXT, image="cut.png"), "cut.png is damaged or cut short"),
        (chat(TEXT, image="text.png"), "text.png is no image"),
        (chat(TEXT, image=URL[:-40]), "the embedded picture"),
        (chat(TEXT, image=7), "7 is no picture"),
        (chat({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}), "never fetches"),
        (chat({"type": "image", "source": {"type": "url", "url": "HTTP://example.invalid/a"}}), "never fetches"),
        (chat({"type": "input_image", "file_id": "file-1"}), "a file that a service keeps"),
        (chat(BLANK, BLANK, images=["red.png"]), 'a place for 2 pictures, and "images" has 1'),
        (chat(BLANK), 'there is no field "images"'),
        (chat({"type": "text", "text": "<image>q"}, images=[]), 'a place for 1 picture, and "images" has 0'),
        ({"instruction": "<image>q", "output": "a", "image": None}, 'a place for 1 picture, and "image" has 0'),
        ({"prompt": "q", "completion": "<image>", "image": "red.png"}, "an answer holds a picture"),
    ],
)
def test_a_bad_picture_is_named_by_its_line_or_skipped(record, cause):
    good = chat(TEXT, image="red.png")
    with pytest.raises(UsageError, match=f"line 2: .*{cause}"):
        source_of(good, record)
    assert questions(source_of(good, record, skip_bad_records=True)) == [f"{R}q"]


def test_a_phone_s_photo_is_upright_and_transparency_is_white():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    files = (saved(Image.new("RGB", (64, 32)), "JPEG", exif=exif), saved(Image.new("RGBA", (4, 4))))
    source = source_of(chat(TEXT, images=[f"data:;base64,{base64.b64encode(each).decode()}" for each in files]))
    turned, clear = source.pictures
    assert source.album.pictures[turned].size == source.album.image(turned).size == (32, 64)
    assert source.album.image(clear).getpixel((0, 0)) == (255, 255, 255)


def test_a_tag_without_a_field_of_pictures_is_named_by_its_line():
    source = source_of(chat(TEXT), chat({"type": "text", "text": "<image>q"}, file_name="red.png"))
    assert any("kept <image> as text in 1" in note and "line 2" in note for note in source.notes())


@pytest.mark.parametrize("key", ["videos", "audios"])
def test_a_film_or_a_sound_is_not_dropped_in_silence(key):
    with pytest.raises(UsageError, match=f'line 2: "{key}" belongs to the example.*no video or sound'):
        source_of(chat(TEXT, **{key: []}), chat(TEXT, **{key: ["a.mp4"]}))


def test_a_scan_of_several_pages_is_refused_and_one_with_a_thumbnail_is_not():
    page, thumbnail = Image.new("L", (8, 8)), Image.new("L", (2, 2))
    page.save("pages.tif", save_all=True, append_images=[page.copy(), page.copy()])
    with pytest.raises(UsageError, match=r"line 1: pages\.tif has 3 pages"):
        source_of(chat(TEXT, image="pages.tif"))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    page.save("page.tif", save_all=True, append_images=[thumbnail])
    assert len(source_of(chat(TEXT, image="page.tif")).pictures) == 1
