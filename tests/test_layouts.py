"""Each layout, written with its usual writer, gives the same records."""

import csv
import json
import os

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from torchvision.datasets import ImageFolder

import datamodules as dm
from datamodules import DataError, DPOPairDataModule, ImageTextDataModule
from helpers import encoded, epoch, records, signatures, solid, write_jsonl

CAPTIONS = ["a cat, sitting", "None", "007", 'the "猫" sign\non two lines']
SIZES = [(16, 16), (8, 24), (24, 8), (16, 16)]
IMAGES = [solid((10 * n, 0, 0), size) for n, size in enumerate(SIZES)]
NAMES = [f"{n}.png" for n in range(4)]
EXPECTED = list(zip(range(4), CAPTIONS, SIZES, strict=True))


def save_images(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, image in zip(NAMES, IMAGES, strict=True):
        image.save(folder / name)
    return folder


def table(image_column, text_column, images=NAMES):
    return [{image_column: i, text_column: c} for i, c in zip(images, CAPTIONS, strict=True)]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_parquet(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def hugging_face():
    features = datasets.Features({"image": datasets.Image(), "text": datasets.Value("string")})
    return datasets.Dataset.from_dict({"image": IMAGES, "text": CAPTIONS}, features)


def hugging_face_parquet(root):
    (root / "data").mkdir()
    hugging_face().to_parquet(root / "data/train-00000-of-00001.parquet")
    hugging_face().select([0]).to_parquet(root / "data/test-00000-of-00001.parquet")
    return root


def coco(root):
    save_images(root / "train2017")
    images = [{"id": 10 - n, "file_name": f"{3 - n}.png"} for n in range(4)]
    notes = [{"image_id": 7 + n, "caption": caption} for n, caption in enumerate(CAPTIONS)]
    write_json(root / "annotations/captions_val2017.json", {"images": [], "annotations": []})
    write_json(
        root / "annotations/captions_train2017.json", {"images": images, "annotations": notes}
    )
    return root


def karpathy(root):
    save_images(root / "val2014")
    rows = zip(
        [*NAMES, "0.png", "1.png"],
        [*CAPTIONS, "v", "t"],
        ["train", "restval"] * 2 + ["val", "test"],
        strict=True,
    )
    images = [
        {"filepath": "val2014", "filename": n, "split": s, "sentences": [{"raw": c}]}
        for n, c, s in rows
    ]
    return write_json(root / "dataset_coco.json", {"images": images})


def journeydb(root):
    save_images(root / "imgs/000")
    rows = [
        {"img_path": f"./000/{n}", "prompt": c, "Task2": {"Caption": "seen"}}
        for n, c in zip(NAMES, CAPTIONS, strict=True)
    ]
    rows[1]["Task2"], rows[2]["Task2"] = {"caption": "lower"}, {}
    rows.append({"img_path": "./199/absent.jpg", "prompt": "not downloaded"})
    return write_jsonl(root / "train_anno_realease_repath.jsonl", rows)


def sidecars(root):
    for n, caption in enumerate(CAPTIONS):
        (save_images(root) / f"{n}.{'txt' if n % 2 else 'caption'}").write_text(caption + "\n")
    (root / "0.npz").write_bytes(b"cache")
    (root / "._0.png").write_bytes(b"from a Mac")
    return root


def shards(root):
    for shard, numbers in (("a", [0]), ("b", [1, 2, 3])):
        with webdataset.TarWriter(str(root / f"{shard}.tar")) as writer:
            for n in numbers:
                text = (
                    {"txt": CAPTIONS[n], "json": {"caption": "no"}}
                    if n
                    else {"json": {"caption": CAPTIONS[n]}}
                )
                writer.write({"__key__": f"dir.v1/{n}", "png": IMAGES[n], **text})
    write_parquet(root / "a.parquet", [{"url": "as img2dataset leaves it"}])
    return root


def two_metadata_files(root):
    write_jsonl(save_images(root / "train") / "metadata.jsonl", table("file_name", "alt"))
    write_csv(root / "train/metadata.csv", table("file_name", "alt"))
    return root


def in_two_files(root):
    rows = table("img_path", "prompt")
    return [
        write_jsonl(save_images(root) / "a.jsonl", rows[:1]),
        write_jsonl(root / "b.jsonl", rows[1:]),
    ]


LAYOUTS = {
    "LongCat": lambda r: write_jsonl(save_images(r) / "train.txt", table("img_path", "prompt")),
    "CSV": lambda r: write_csv(save_images(r) / "m.csv", table("image", "caption")),
    "TSV": lambda r: write_csv(save_images(r) / "m.tsv", table("path", "text"), delimiter="\t"),
    "JSON": lambda r: write_json(save_images(r) / "m.json", table("image_path", "caption")),
    "manifest's folder": lambda r: (
        write_jsonl(save_images(r) / "m.jsonl", table("image", "text")).parent
    ),
    "Parquet paths": lambda r: write_parquet(save_images(r) / "m.parquet", table("image", "text")),
    "Parquet bytes": lambda r: write_parquet(
        r / "m.parquet", table("jpg", "txt", map(encoded, IMAGES))
    ),
    "Hugging Face Parquet": hugging_face_parquet,
    "imagefolder JSON Lines": lambda r: (
        write_jsonl(save_images(r) / "metadata.jsonl", table("file_name", "alt")).parent
    ),
    "imagefolder CSV": lambda r: write_csv(
        save_images(r / "train") / "metadata.csv", table("photo_file_name", "alt")
    ).parents[1],
    "imagefolder Parquet": lambda r: (
        write_parquet(save_images(r) / "metadata.parquet", table("file_name", "alt")).parent
    ),
    "imagefolder under data/": lambda r: write_jsonl(
        save_images(r / "data/train") / "metadata.jsonl", table("file_name", "alt")
    ).parents[2],
    "imagefolder with two metadata files": two_metadata_files,
    "COCO": coco,
    "Karpathy": karpathy,
    "JourneyDB": journeydb,
    "sidecars": sidecars,
    "WebDataset": shards,
    "list": in_two_files,
    "glob": lambda r: str(in_two_files(r)[0].parent / "*.jsonl"),
    "datasets.Dataset": lambda r: hugging_face(),
    "datasets.Dataset as tensors": lambda r: hugging_face().with_format("torch"),
    "list of dicts": lambda r: table("image", "caption", IMAGES),
    "arrays": lambda r: table(
        "image", "caption", [torch.tensor(np.array(i)).permute(2, 0, 1) for i in IMAGES]
    ),
}


def number(pixels):
    return int(pixels[0, 0, 0]) // 10


def read(data, **options):
    rows = records(ImageTextDataModule(data, buckets=SIZES, **options)).values()
    return [(number(row["images"]), row["prompts"], row["images"].shape[1:]) for row in rows]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "set [1]").mkdir()
    return tmp_path / "set [1]"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_recognised_and_left_untouched(root, layout):
    data = LAYOUTS[layout](root)
    before = sorted(root.rglob("*"))
    assert read(data) == EXPECTED
    assert read(data) == EXPECTED  # from the cache
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_resume_exactly_with_workers(root, layout):
    source = LAYOUTS[layout](root)
    whole, first, second = (
        ImageTextDataModule(source, buckets=SIZES, batch_size=1, num_workers=n) for n in (0, 0, 1)
    )
    first.setup("fit")
    head = next(iter(first.train_dataloader()))
    second.load_state_dict(first.state_dict())
    assert signatures([head, *epoch(second)]) == signatures(epoch(whole))


def test_journeydbs_caption_can_be_chosen_and_absent_images_are_counted(root, caplog):
    rows = read(journeydb(root), columns={"prompt": "Task2.Caption"})
    assert [prompt for _, prompt, _ in rows] == ["seen", "lower", "007", "seen"]
    assert "left out 1 whose image is absent" in caplog.text


def test_karpathy_gives_its_validation_split(root):
    path = karpathy(root)
    assert read(path, val=path) == [(0, "v", (16, 16))]


def test_kohya_repeats_count_and_stay_on_one_side_of_the_split(root):
    sidecars(root / "3_cat")
    save_images(root / "2_sks dog")
    rows = read(root)
    assert [prompt for _, prompt, _ in rows].count("sks dog") == 4 and len(rows) == 8
    trained = [own["prompts"] for own in epoch(dm.ImageTextDataModule(root, batch_size=1))]
    assert (trained.count(["sks dog"]), len(trained)) == (8, 20)
    assert len(read(root, val_fraction=1e-6)) == 1


def test_class_folders_are_labelled_as_in_torchvision(root):
    for name in ("b", "a10", "a2", "Z"):
        save_images(root / name)
    rows = records(ImageTextDataModule(root, buckets=8)).values()
    reference = ImageFolder(root)
    assert [int(row["labels"]) for row in rows] == reference.targets
    assert [row["prompts"] for row in rows] == [reference.classes[n] for n in reference.targets]


def test_folders_called_train_and_val_are_splits_not_classes(root):
    save_images(root / "train/cat")
    save_images(root / "val/dog")
    assert {prompt for _, prompt, _ in read(root)} == {"cat"}
    with pytest.raises(DataError, match='the class "dog"'):
        read(root, val=root)
    (root / "train/dog").mkdir()
    rows = records(ImageTextDataModule(root, root)).values()
    assert {(row["prompts"], int(row["labels"])) for row in rows} == {("dog", 1)}


def test_a_class_may_be_called_train_and_labels_span_a_list(root):
    for name in ("a/bus", "a/train", "b/car"):
        save_images(root / name)
    rows = records(ImageTextDataModule([root / "a", root / "b"])).values()
    assert {row["prompts"]: int(row["labels"]) for row in rows} == {"bus": 0, "car": 1, "train": 2}


@pytest.mark.parametrize("names", [("train-0", "eval-0"), ("part-0", "val-0")])
def test_held_out_files_are_never_trained_on(root, names):
    for name in names:
        write_parquet(root / f"{name}.parquet", [{"image": encoded(IMAGES[0]), "text": name}])
    assert [prompt for _, prompt, _ in read(root) + read(root, val=root)] == list(names)


def test_folders_that_are_left_out_for_their_names_are_named(root, caplog):
    for name in ("cats", "test_tubes"):
        write_jsonl(save_images(root / name) / "metadata.jsonl", table("file_name", "text"))
    assert read(root) == EXPECTED
    assert "of the test split: test_tubes" in caplog.text


@pytest.mark.parametrize(
    ("folders", "file", "content", "cause"),
    [
        (["a", "b"], "notes/list.csv", "image,text\n", "list.csv seems to be a manifest"),
        (["a", "b"], "captions/2.txt", "a cat", "2.txt seems to be a caption"),
        (["images"], "captions.csv", "photo,alt\n", "captions.csv is not read"),
        (["images"], "README", "", '"images" is hardly'),
        (["train2014", "val2014"], "README", "", "train2014: found images but no captions"),
    ],
)
def test_folder_names_never_silently_replace_captions(root, folders, file, content, cause):
    for name in folders:
        save_images(root / name)
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(content)
    with pytest.raises(DataError, match=cause):
        read(root)


def test_class_folders_may_have_other_files_beside_them(root):
    save_images(root / "cat")
    (root / "LICENSE.txt").write_text("Do as you like.")
    write_json(root / "labels.json", {"cat": 0})
    assert {prompt for _, prompt, _ in read(root)} == {"cat"}


def test_image_root_does_not_give_a_folders_captions_to_other_images(root):
    manifest = write_jsonl(root / "m.jsonl", table("img_path", "prompt"))
    for name in NAMES:
        solid("white").save(root / name)
    assert read(manifest, val=sidecars(root / "held"), image_root=root) == EXPECTED


@pytest.mark.parametrize("first", ["1984", None])
def test_an_odd_first_caption_does_not_make_another_column_the_caption(root, first):
    def write(column):
        rows = [{"file_name": "0.png", column: text, "licence": "cc0"} for text in (first, "a")]
        return write_jsonl(save_images(root) / "metadata.jsonl", rows)

    assert [prompt for _, prompt, _ in read(write("my_caption"))] == [first or "", "a"]
    with pytest.raises(DataError, match='"alt", "licence" could each be'):
        read(write("alt"))


@pytest.mark.parametrize("score", [5.31, "5.31", "5", None])
def test_a_score_is_not_taken_for_the_caption(root, score):
    write_jsonl(save_images(root) / "metadata.jsonl", [{"file_name": "0.png", "score": score}])
    with pytest.raises(DataError, match='no "prompt"'):
        read(root)


def test_a_data_set_that_fails_on_one_row_has_one_bad_record():
    class Rows(list):
        def __getitem__(self, index):
            if index == 0:
                raise OSError("cannot identify image file")
            return super().__getitem__(index)

    with pytest.warns(UserWarning, match="row 0.*cannot identify"):
        rows = records(ImageTextDataModule(Rows(table("image", "text", IMAGES)), buckets=8))
    assert [bool(row["valid"]) for row in rows.values()] == [False, True, True, True]


def test_the_index_follows_changes_to_the_source(root):
    read(sidecars(root))
    (root / "1.txt").write_text("Nine")
    assert read(root)[1][1] == "Nine"
    path = LAYOUTS["LongCat"](root)
    read(path)
    solid("black", (24, 8)).save(root / "0.png")
    assert read(path)[0][2] == (24, 8)
    write_jsonl(path, table("img_path", "prompt")[:2])
    assert len(read(path)) == 2


def test_cached_sizes_and_unpacked_parquet_are_not_read_again(root, monkeypatch):
    sources = [LAYOUTS[name](root) for name in ("LongCat", "Parquet bytes")]
    ImageTextDataModule(sources).setup("fit")
    monkeypatch.setattr("datamodules.imaging.headers._open", None)
    monkeypatch.setattr(pq, "ParquetFile", None)
    data = ImageTextDataModule(sources, batch_size=2)
    data.setup("fit")
    assert len(data.plan()) == 4


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O counters")
def test_shuffled_parquet_costs_about_one_samples_bytes_per_sample(root):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    blobs = [encoded(solid("red")) + os.urandom(50_000) for _ in range(100)]
    path = write_parquet(root / "m.parquet", [{"image": blob, "text": ""} for blob in blobs])
    data = ImageTextDataModule(path, buckets=16, batch_size=10, num_workers=0)
    epoch(data)
    before = bytes_read()
    epoch(data)
    assert bytes_read() - before < 1.2 * sum(map(len, blobs))


@pytest.mark.parametrize("keep", [700, 3072])
def test_a_cut_shard_is_an_error_not_a_smaller_data_set(root, keep):
    path = shards(root) / "b.tar"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=r"b\.tar: damaged"):
        read(root)


def test_wrong_or_empty_roots_are_errors(root):
    for data, message in [
        (root, "holds no images"),
        (root / "x", "no such file"),
        ([], "empty"),
        ("", "empty"),
    ]:
        with pytest.raises(DataError, match=message):
            read(data)
    path = write_jsonl(root / "m.jsonl", table("img_path", "prompt"))
    with pytest.raises(DataError, match="image_root"):
        read(path)
    assert read(path, image_root=save_images(root / "elsewhere")) == EXPECTED
    with pytest.raises(DataError, match="no captions"):
        read(root / "elsewhere")
    with pytest.raises(DataError, match="several manifests"):
        read(in_two_files(root)[0].parent)


def test_relative_paths_work_from_any_folder(root, monkeypatch):
    data = ImageTextDataModule(LAYOUTS["CSV"](root).relative_to(root.parent), batch_size=2)
    data.setup("fit")
    monkeypatch.chdir("/")
    assert len(epoch(data)) == len(data.plan()) == 3


def test_an_unwritable_cache_names_the_remedy(root, monkeypatch):
    monkeypatch.setenv("T2I_CACHE_DIR", str(path := LAYOUTS["CSV"](root)))
    with pytest.raises(DataError, match="T2I_CACHE_DIR"):
        read(path)


def read_pairs(data):
    rows = records(DPOPairDataModule(data, buckets=8)).values()
    return [(number(row["images_win"]), number(row["images_lose"])) for row in rows]


@pytest.mark.parametrize("wrap", [encoded, lambda image: {"bytes": encoded(image), "path": None}])
def test_pick_a_pic_leaves_out_and_counts_what_is_no_win(root, wrap, caplog):
    labels = [
        (1, 0, True, True),
        (0, 1, True, True),
        (0.5, 0.5, True, True),
        (1, 0, False, True),
        (1, 0, True, False),
    ]
    names = ("label_0", "label_1", "has_label", "are_different")
    images = {"jpg_0": wrap(IMAGES[0]), "jpg_1": wrap(IMAGES[1]), "caption": "c"}
    rows = [images | dict(zip(names, own, strict=True)) for own in labels]
    assert read_pairs(write_parquet(root / "p.parquet", rows)) == [(0, 1), (1, 0)]
    assert "left out 1 tied, 1 unlabelled, 1 identical" in caplog.text


def test_hpd_preferences_and_rankings(root):
    save_images(root / "train")
    rows = [
        {"prompt": "p", "file_path": NAMES[:2], "human_preference": own}
        for own in ([0, 1], [1, 0], [0, 0])
    ]
    assert read_pairs(write_json(root / "train.json", rows)) == [(1, 0), (0, 1)]
    rows = [{"prompt": "p", "image_path": [f"train/{n}" for n in NAMES], "rank": [10, 2, 9, -1]}]
    assert read_pairs(write_json(root / "test.json", rows)) == [(1, 0), (2, 0), (1, 2)]


def test_image_reward_pairs_within_a_prompt_only(root, caplog):
    ranks = [("a", 0, 2), ("b", 3, 1), ("a", 1, 1), ("a", 2, 2), ("b", 0, 5)]
    rows = [
        {"prompt_id": p, "prompt": "same", "image_path": NAMES[n], "rank": r} for p, n, r in ranks
    ]
    assert read_pairs(write_json(save_images(root) / "m.json", rows)) == [(1, 0), (1, 2), (3, 0)]
    assert "1 tied" in caplog.text


def test_a_ranking_that_is_cut_between_files_is_counted(root, caplog):
    rows = [{"prompt_id": 1, "prompt": "p", "image_path": NAMES[n], "rank": n} for n in range(4)]
    files = [write_json(save_images(root) / f"{n}.json", rows[n : n + 2]) for n in (0, 2)]
    assert read_pairs(files) == [(0, 1), (2, 3)]
    assert "1 rankings are split over two files" in caplog.text


def test_chosen_and_rejected(root):
    features = datasets.Features(
        prompt=datasets.Value("string"), chosen=datasets.Image(), rejected=datasets.Image()
    )
    data = datasets.Dataset.from_dict(
        {"prompt": ["p"], "chosen": IMAGES[2:3], "rejected": IMAGES[:1]}, features
    )
    data.to_parquet(root / "p.parquet")
    assert read_pairs(root / "p.parquet") == read_pairs(data) == [(2, 0)]


def test_the_wrong_datamodule_names_the_right_one(manifest):
    with pytest.raises(DataError, match="Use DPOPairDataModule"):
        read(manifest.parent / "pairs.jsonl")
    with pytest.raises(DataError, match="Use ImageTextDataModule"):
        read_pairs(manifest)


def test_a_reference_image_may_be_there_for_some_pairs(root):
    row = {"img_path_win": "0.png", "img_path_lose": "1.png", "prompt": "p"}
    path = write_jsonl(save_images(root) / "p.jsonl", [row, row | {"ref_img_path": "2.png"}])
    assert [len(own["references"]) for own in records(DPOPairDataModule(path)).values()] == [0, 1]
