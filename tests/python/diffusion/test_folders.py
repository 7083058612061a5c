"""What a folder's names and the options make of its images: repeats, class images, masks and the trigger word."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from tinsmith.diffusion.data.captions import with_trigger
from tinsmith.diffusion.data.dataset import crop_examples, split
from tinsmith.diffusion.data.folder import Reading, is_image_folder, read_examples
from tinsmith.diffusion.data.images import save_image
from tinsmith.errors import UsageError

from support import pipelines


def write(folder, *names, size=(32, 32)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pipelines.image(list(name.encode()), size).save(folder / name)
    return folder


def images_of(folder, held_out=0, **reading):
    return split(crop_examples(read_examples(folder, Reading(**reading))[0], 32, 4), 32, held_out)


def epoch_of(images):
    return Counter((row.example.path.stem, row.example.caption) for row in images.epoch)


def test_a_project_of_kohyas_gives_repeats_and_class_images(tmp_path):
    write(tmp_path, "img/20_sks dog/a.png", "img/4_sks dog/b.png", "img/0_unused/c.png", "model/sample/d.png")
    write(tmp_path, "reg/1_dog/e.png", "reg/1_dog/f.png", "img/4_sks dog/b-masklabel.png")
    (tmp_path / "img/4_sks dog/b.txt").write_text("sks dog, asleep")
    (tmp_path / "model/settings.json").write_text("{}")
    assert is_image_folder(tmp_path)
    expected = {("a", "sks dog"): 20, ("b", "sks dog, asleep"): 4, ("e", "dog"): 12, ("f", "dog"): 12}
    assert epoch_of(images_of(tmp_path)) == expected
    assert epoch_of(images_of(tmp_path / "img", class_data=tmp_path / "reg/1_dog")) == expected
    assert [row.example.is_class for row in images_of(tmp_path, held_out=1).held_out] == [False]
    assert list(epoch_of(images_of(tmp_path, caption="x", plain_images=True)).values()) == [1] * 7


@pytest.mark.parametrize("name", ["2023_holiday", "01_beach", "12_25", "101_PANA", "regatta"])
def test_other_folders_names_mean_nothing(name, tmp_path):
    write(tmp_path, "a.png", f"{name}/b.png")
    assert epoch_of(images_of(tmp_path, trigger="sks")) == {("a", "sks"): 1, ("b", "sks"): 1}


def test_class_images_fill_half_of_an_epoch_and_never_get_the_subjects_caption(tmp_path):
    classes = write(tmp_path, "a.png", *(f"dogs/{n}.png" for n in range(3))) / "dogs"
    save_image(pipelines.image(0), classes / "made.png", prompt="a poodle", seed=0)
    images = images_of(tmp_path, caption="a photo of sks dog", trigger="sks", class_data=classes)
    others = {(str(n), "a photo of dog"): 1 for n in range(3)}
    assert epoch_of(images) == {("a", "a photo of sks dog"): 4, ("made", "a poodle"): 1} | others
    with pytest.raises(UsageError, match=r"3 of the images .* no caption.*1_dog"):
        images_of(tmp_path, caption="a photo of sks dog", class_data=classes)
    with pytest.raises(UsageError, match="a folder of other images"):
        images_of(classes, caption="a dog", class_data=tmp_path)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a dog", "sks a dog"),
        ("a dog, sks, asleep", "a dog, sks, asleep"),
        ("a dog among masks", "sks a dog among masks"),
        ("a photo of [trigger] asleep", "a photo of sks asleep"),
    ],
)
def test_each_caption_has_the_trigger(caption, expected):
    assert with_trigger(caption, "sks") == expected


def test_a_placeholder_is_never_trained_on(tmp_path):
    with pytest.raises(UsageError, match=r"a\.png has \[trigger\]; give --trigger"):
        images_of(write(tmp_path, "a.png"), caption="[trigger] asleep")


def test_a_mask_is_cropped_as_its_image_is_and_counts_nothing_that_is_transparent(tmp_path):
    write(tmp_path, "a.png", size=(320, 32))
    pixels = np.full((32, 320, 2), 255, np.uint8)
    pixels[:, 160:, 1] = 0
    Image.fromarray(pixels).save(tmp_path / "A-MaskLabel.PNG")
    (row,) = images_of(tmp_path, caption="x").rows
    np.testing.assert_allclose(row.loss_weights((4, 2)), [[1, 1, 0, 0]] * 2, atol=0.01)


@pytest.mark.parametrize(("size", "message"), [((32, 16), "its image's proportions"), ((16, 16), "is black")])
def test_a_mask_that_cannot_be_meant_is_refused(size, message, tmp_path):
    Image.new("L", size).save(write(tmp_path, "a.png") / "a-masklabel.png")
    with pytest.raises(UsageError, match=message):
        images_of(tmp_path, caption="x").rows[0].loss_weights((4, 4))


def test_generated_pictures_never_join_a_set(saved, tinsmith_command, tmp_path, monkeypatch):
    def generate(*options):
        quick = ("--prompt", "a", "--steps", 1, "--device", "cpu")
        return tinsmith_command("generate", "--model", saved("sd"), *quick, *options).out.strip()

    monkeypatch.chdir(tmp_path)
    before = epoch_of(images_of(folder := write(tmp_path / "images", "0001.png"), caption="x"))
    assert [generate(), generate()] == ["images-2/0001.png", "images-2/0002.png"]
    generate("--out", folder)
    assert epoch_of(images_of(folder, caption="x")) == epoch_of(images_of(tmp_path, caption="x")) == before
    assert len(images_of(tmp_path / "images-2", caption="x").rows) == 2


def test_data_finds_a_photo_that_is_cut_short(tinsmith_command, tmp_path):
    pipelines.image(0, (256, 256)).save(photo := tmp_path / "dog.jpg")
    photo.write_bytes(photo.read_bytes()[:-1000])
    assert "dog.jpg is damaged or cut short" in tinsmith_command("data", tmp_path, "--trigger", "sks", status=2).err


@pytest.mark.parametrize(("name", "text"), [("metadata.jsonl", ""), ("metadata.csv", "file_name,text\n")])
def test_metadata_that_lists_nothing_is_not_passed_over_in_silence(name, text, tinsmith_command, tmp_path):
    pipelines.image(0).save(tmp_path / "dog.jpg")
    (tmp_path / name).write_text(text)
    result = tinsmith_command("data", tmp_path, "--caption", "a dog")
    assert f"{name} lists no image" in result.out + result.err
