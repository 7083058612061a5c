import io
import json
import math
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from tinsmith.data.pictures.files import inspect_image, read_image
from tinsmith.diffusion.data.dataset import buckets, crop_examples, crop_of, split
from tinsmith.diffusion.data.folder import Reading, is_image_folder, read_examples
from tinsmith.errors import UsageError

from support import pipelines

FIXTURES = Path(__file__).with_name("fixtures")
UPRIGHT = np.asarray(pipelines.image(0, (24, 16)))
# How a camera stores the image above, for each of EXIF's orientations.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def colour_of(image, path, **options):
    image.save(path, **options)
    image = read_image(path)
    assert image.mode == "RGB"
    return image.getpixel((0, 0))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_every_orientation_comes_out_upright(suffix, tmp_path):
    lossless = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    for orientation, pixels in STORED.items():
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(pixels).save(path, exif=exif, **lossless)
        assert inspect_image(path)[1] == (24, 16), orientation
        assert np.abs(np.asarray(read_image(path), dtype=int) - UPRIGHT).max() <= 4, orientation


@pytest.mark.parametrize(
    ("mode", "value", "name", "options", "shown"),
    [
        ("RGBA", (255, 0, 0, 0), "clear.png", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 200, 128), "half.png", {}, (127, 127, 227)),
        ("LA", (0, 64), "grey.png", {}, (191, 191, 191)),
        ("P", 0, "palette.gif", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "keyed.png", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("L", 90, "grey.jpg", {}, (90, 90, 90)),
        ("1", 1, "bits.bmp", {}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "cyan.jpg", {}, (0, 255, 255)),
        ("I;16", 100 * 257, "deep.png", {}, (100, 100, 100)),
        ("I;16", 700, "deep keyed.png", {"transparency": 700}, (255, 255, 255)),
        ("I;16B", 100 * 257, "deep.tiff", {}, (100, 100, 100)),
        ("F", 0.2, "float.tiff", {}, (51, 51, 51)),
        ("RGB", (9, 80, 200), "odd profile.png", {"icc_profile": b"not a profile"}, (9, 80, 200)),
    ],
)
def test_colours_are_those_that_a_viewer_shows(mode, value, name, options, shown, tmp_path):
    assert colour_of(Image.new(mode, (8, 8), value), tmp_path / name, **options) == pytest.approx(shown, abs=1)


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_is_blue = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    shown = colour_of(Image.new("RGB", (8, 8), (200, 50, 0)), tmp_path / "swapped.png", icc_profile=red_is_blue)
    assert shown == pytest.approx((0, 50, 200), abs=2)


@pytest.mark.parametrize("name", ["turned_p3_profile.heic", "ten_bit_p3_codes.heic"])
def test_heic_comes_out_upright_and_in_srgb(name):
    """Upright, each is 96 x 64, with these colours of Display P3 in its quarters."""
    stored = np.asarray(Image.open(FIXTURES / name))[16::32, 24::48] / 255  # as the lossy codec gives them back
    assert np.abs(255 * stored - [[(200, 80, 40), (90, 180, 70)], [(50, 70, 190), (128, 128, 128)]]).max() < 2.5
    p3_to_xyz = np.array([[0.48657, 0.26567, 0.19822], [0.22897, 0.69174, 0.07929], [0, 0.04511, 1.04394]])
    srgb_to_xyz = np.array([[0.41239, 0.35758, 0.18048], [0.21264, 0.71517, 0.07219], [0.01933, 0.11919, 0.95053]])
    light = ((stored + 0.055) / 1.055) ** 2.4 @ (np.linalg.inv(srgb_to_xyz) @ p3_to_xyz).T
    shown = 255 * (1.055 * light ** (1 / 2.4) - 0.055)
    assert inspect_image(FIXTURES / name).size == (96, 64)
    assert np.abs(np.asarray(read_image(FIXTURES / name))[16::32, 24::48] - shown).max() <= 2
    assert np.abs(255 * stored - shown).max() > 20


def test_a_heic_that_cannot_be_shown_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"hdr_pq\.heic holds only an HDR picture"):
        inspect_image(FIXTURES / "hdr_pq.heic")
    (path := tmp_path / "cut.HEIC").write_bytes((FIXTURES / "turned_p3_profile.heic").read_bytes()[:-40])
    with pytest.raises(UsageError, match=r"cut\.HEIC is (damaged|no image)"):
        read_image(path)


def png_claiming(side):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


def test_a_bad_file_is_named(tmp_path):
    pipelines.image(0, (64, 64)).save(path := tmp_path / "bad.jpg")
    faults = [
        (path.read_bytes()[:-200], "is damaged or cut short"),
        (b"", "is no image"),
        (png_claiming(9000), "has more than the limit of 80,000,000 pixels"),
        (png_claiming(50_000), "has more than the limit of 80,000,000 pixels"),
    ]
    for content, message in faults:
        path.write_bytes(content)
        with pytest.raises(UsageError, match=f"bad.jpg {message}"):
            read_image(path)


@given(st.integers(16, 9000), st.floats(-math.log(3.9), math.log(3.9)), st.sampled_from([512, 768, 1024, 1040]))
def test_an_image_loses_little_to_its_bucket(height, log_ratio, resolution):
    width = max(1, round(height * math.exp(log_ratio)))
    crop = crop_of((width, height), resolution, 16)
    across, down = crop.bucket
    assert across % 16 == down % 16 == 0
    assert 0.9 * resolution**2 < across * down <= resolution**2
    assert across * down / (width * height * crop.scale**2) > 0.85
    assert len(buckets(resolution, 16)) <= 17


def test_the_crop_is_the_centre_that_sdxl_is_told_of():
    pixels = np.zeros((64, 72, 3), np.uint8)
    pixels[:, 4:68] = 200
    crop = crop_of((72, 64), 64, 8)
    assert crop.conditioning == (64, 72, 0, 4, 64, 64)
    assert (np.asarray(crop.apply(Image.fromarray(pixels))) == 200).all()


def test_captions_come_from_metadata_then_files_then_the_option(tmp_path, tinsmith_command):
    folder = tmp_path / "photos"
    (folder / "more").mkdir(parents=True)
    for seed, name in enumerate(["a.JPG", "b.png", "c.png", "more/e\u0301.png", "more/f.png"]):
        pipelines.image(seed, (80, 40)).save(folder / name)
    for hidden in (".DS_Store", "._a.JPG"):
        (folder / hidden).write_bytes(b"\0\5\26\7")
    (folder / "a.txt").write_text("from a file\r\n", encoding="utf-16")
    (folder / "b.png.TXT").write_text("\ufeffbeside the whole name", encoding="utf-8")
    (folder / "a.JPG.txt").touch()
    (folder / "a.caption").write_text("overruled")
    (folder / "c.txt").write_text(" \n")
    (folder / "more" / "f.txt").write_text("overruled")
    lines = [{"file_name": "\u00e9.png", "text": "listed"}, {"file_name": "./f.png", "Caption": "also listed"}]
    (folder / "more" / "metadata.jsonl").write_text("\n\n".join(map(json.dumps, lines)))

    assert "no caption (c.png)" in tinsmith_command("data", folder, status=2).err
    result = tinsmith_command("data", folder, "--dump", "--caption", "the default", "--resolution", 512)
    captions = [json.loads(line)["text"] for line in result.out.splitlines()]
    assert captions == ["from a file", "beside the whole name", "the default", "also listed", "listed"]
    assert "5 images: 5 at 736 x 352" in result.err
    assert "left out" not in result.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file_name": "gone.png", "text": "x"}', "the folder has no image gone.png"),
        ('{"file_name": "0.png", "text": "x"}', "0.png is listed again"),
        ('{"file_name": "1.png", "title": "x"}', "--text-field"),
        ('{"file_name": "1.png", "text": ["x"]}', "is not text"),
        ('{"text": "x"}', "file_name"),
    ],
)
def test_a_mistake_in_the_metadata_gives_its_line(line, message, tmp_path):
    pipelines.write_images(tmp_path, [(8, 8)] * 2)
    (tmp_path / "metadata.jsonl").write_text(f'{{"file_name": "0.png", "text": "fine"}}\n{line}\n')
    with pytest.raises(UsageError, match=f"metadata.jsonl, line 2: .*{message}"):
        read_examples(tmp_path, Reading())


def test_a_folder_is_of_images_despite_a_run_in_it_and_a_caption_left_behind(tmp_path):
    (pipelines.write_images(tmp_path, [(8, 8)] * 3) / "2.png").unlink()
    pipelines.write_images(tmp_path / "run" / "samples", [(8, 8)])
    for name in ("metrics.jsonl", "settings.toml"):
        (tmp_path / "run" / name).touch()
    assert is_image_folder(tmp_path)
    examples, (note,) = read_examples(tmp_path, Reading())
    assert [each.path.name for each in examples] == ["0.png", "1.png"]
    assert note.endswith(": 2.txt, run")
    (tmp_path / "train.jsonl").touch()
    assert not is_image_folder(tmp_path)


def test_a_phones_export_gives_each_photo_once(tmp_path, tinsmith_command):
    (folder := tmp_path / "100_FUJI").mkdir()
    for name in ("IMG_1.HEIC", "IMG_2.HEIC", "IMG_3.JPG"):  # the last is misnamed, as by some messengers
        shutil.copy(FIXTURES / "turned_p3_profile.heic", folder / name)
    pipelines.image(0, (96, 64)).save(folder / "IMG_2.jpg")
    for name in ("IMG_1.AAE", "IMG_1.MOV", "IMG_3.DNG"):
        (folder / name).touch()
    assert is_image_folder(folder)
    result = tinsmith_command("data", folder, "--trigger", "sks", "--dump")
    rows = [(row["file_name"], row["text"]) for row in map(json.loads, result.out.splitlines())]
    assert rows == [("IMG_1.HEIC", "sks"), ("IMG_2.jpg", "sks"), ("IMG_3.JPG", "sks")]
    assert "3 of the images have no caption but the trigger" in result.err
    assert all(name in result.err for name in ("IMG_2.HEIC", "IMG_1.AAE", "IMG_1.MOV", "IMG_3.DNG"))
    (folder / "IMG_4.DNG").touch()
    with pytest.raises(UsageError, match=r"IMG_4\.DNG.*export them"):
        read_examples(folder, Reading())


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        ('file_name,text\n0.png,"a dog, ""Rex"""\n1.png,007\n', "utf-8"),
        ('My photos\r\n\r\nCaption;File Name\r\n"a dog, ""Rex""";0.png\r\n007;1.png\r\n;\r\n', "utf-8-sig"),
        ('file_name\tprompt\n0.png\ta dog, "Rex"\n1.png\t007\n', "utf-16"),
    ],
)
def test_captions_come_from_a_table(table, encoding, tmp_path):
    (pipelines.write_images(tmp_path, [(8, 8)] * 2) / "metadata.csv").write_bytes(table.encode(encoding))
    assert is_image_folder(tmp_path)
    assert [each.caption for each in read_examples(tmp_path, Reading())[0]] == ['a dog, "Rex"', "007"]


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"1.png,a dog, sitting", "double quotes"), (b"1.png,caf\xe9", "as UTF-8 text$"), (b"2.png,x", "no image 2.png")],
)
def test_a_mistake_in_the_table_gives_its_line(line, message, tmp_path):
    (pipelines.write_images(tmp_path, [(8, 8)] * 2) / "metadata.csv").write_bytes(b"file_name,text\n0.png,x\n" + line)
    with pytest.raises(UsageError, match=f"metadata.csv, line 3: .*{message}"):
        read_examples(tmp_path, Reading())


def test_tiny_images_are_left_out_and_a_panoramas_loss_is_said(tmp_path, tinsmith_command):
    pipelines.write_images(tmp_path, [(600, 400), (400, 600), (1200, 100), (1, 1), (48, 48), (500, 500)])
    (tmp_path / "3.txt").unlink()
    said = tinsmith_command("data", tmp_path).out
    assert said.startswith("4 images")
    assert "as too small to learn from: 3.png, 4.png" in said
    assert "1 of the images are longer than 4:1, and lose their ends to the crop: 2.png (67%)" in said


def test_a_copy_of_a_held_out_image_is_held_out_too(tmp_path):
    for path in list(pipelines.write_images(tmp_path, [(8, 8)] * 5).glob("*.png")):
        path.with_stem(f"{path.stem} copy").write_bytes(path.read_bytes())
    images = split(crop_examples(read_examples(tmp_path, Reading(""))[0], 8, 8), 8, None)
    assert len({row.example.digest for row in images.held_out}) == 1
    assert (len(images.train), len(images.held_out)) == (8, 2)
