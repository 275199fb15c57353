"""What the storage services and their clients do, by their own docs, played on loopback."""

import gzip
import shutil
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest
from fsspec.implementations.local import LocalFileSystem

from datamodules import DataError, ImageTextDataModule
from helpers import BUCKETS, encoded, epoch, make_images, records, signatures, solid
from servers import KEYS

SMALL = {"buckets": BUCKETS, "batch_size": 2, "num_workers": 0, "retry_seconds": 0.5}


@pytest.fixture
def expected():
    return signatures(epoch(ImageTextDataModule(make_images(Path("set"), 8), **SMALL)))


def as_s3(http, path="set/train.jsonl", storage=None, **options):
    storage = KEYS | {"endpoint_url": http.url} | (storage or {})
    return ImageTextDataModule(f"s3://{path}", storage_options=storage, **SMALL | options)


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), {}


def first_time(fault, ending=".png"):
    faults = iter([fault])
    return lambda path, _: next(faults, None) if path.endswith(ending) else None


def test_a_version_id_reads_that_version(s3):
    s3.client.create_bucket(Bucket="versions")
    s3.client.put_bucket_versioning(
        Bucket="versions", VersioningConfiguration={"Status": "Enabled"}
    )
    s3.client.put_object(Bucket="versions", Key="0.png", Body=encoded(solid("red")))
    versions = {
        text: s3.client.put_object(Bucket="versions", Key="m.csv", Body=f"image,text\n0.png,{text}")
        for text in ("old", "newer")
    }
    for text, put in versions.items():
        url = f"s3://versions/m.csv?versionId={put['VersionId']}"
        assert records(ImageTextDataModule(url, storage_options=s3.options))[0]["prompts"] == text
    with pytest.raises(DataError, match="takes no query but"):
        records(ImageTextDataModule("s3://versions/m.csv?v=1", storage_options=s3.options))


def test_a_customers_encryption_key_goes_with_every_read(http, expected):
    header = "x-amz-server-side-encryption-customer-key"
    http.fault = lambda _, own: None if header in own.headers or "list-type" in own.path else 400
    extra = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"}
    assert signatures(epoch(as_s3(http, storage={"s3_additional_kwargs": extra}))) == expected


@pytest.mark.parametrize(
    "code", ["ThrottlingException", "RequestThrottled", "RequestLimitExceeded"]
)
def test_throttling_is_waited_out(http, expected, code):
    http.fault = first_time(s3_error(400, code))
    assert signatures(epoch(as_s3(http))) == expected


def test_a_missed_look_up_of_credentials_is_made_again(http, expected, monkeypatch):
    from aiobotocore.credentials import AioCredentialResolver, AioCredentials

    answers = iter([None])

    async def look_up(_):
        return next(answers, AioCredentials("made-up-key", "made-up-secret"))

    monkeypatch.setattr(AioCredentialResolver, "load_credentials", look_up)
    assert signatures(epoch(as_s3(http, storage={"key": None, "secret": None}))) == expected


def test_a_listing_may_begin_with_an_empty_page(http):
    Path("set/photos").mkdir(parents=True)
    solid("red").save("set/photos/0.png")
    more = "<IsTruncated>true</IsTruncated><NextContinuationToken>on</NextContinuationToken>"
    file = "<Contents><Key>photos/0.png</Key><Size>9</Size><ETag>a</ETag></Contents>"

    def fault(path, request):
        if "list-type" not in request.path:
            return None if path.endswith(".png") else 404
        page = file if "continuation-token" in request.path else more
        return 200, f"<ListBucketResult>{page}</ListBucketResult>".encode(), {}

    http.fault = fault
    assert len(records(as_s3(http, "set/photos", layout="uncaptioned"))) == 1


def test_without_leave_to_list_a_missing_image_is_a_bad_record(http, expected):
    http.fault = lambda path, _: s3_error(403, "AccessDenied") if path.endswith("/3.png") else None
    data = as_s3(http, max_bad_fraction=0.5)
    assert [index for index, own in records(data).items() if not own["valid"]] == [3]
    http.fault = lambda *_: s3_error(403, "AccessDenied")
    with pytest.raises(DataError, match="Check the credentials"):
        epoch(data)


@pytest.mark.parametrize("header", ["seconds", "date", "hub"])
def test_a_pause_that_the_server_asks_for_outlasts_retry_seconds(http, expected, header):
    end = int(time.time()) + 2
    headers = {
        "seconds": {"Retry-After": "2"},
        "date": {"Retry-After": formatdate(end, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=2'},
    }
    http.fault = lambda *_: (429, b"", headers[header]) if time.time() < end else None
    assert (
        signatures(epoch(ImageTextDataModule(f"{http.url}/set/train.jsonl", **SMALL))) == expected
    )
    assert sum(not request.sent for request in http.log) <= 1


@pytest.mark.parametrize("start", ["datasets/", "models/", ""])
def test_the_hub_is_not_asked_when_offline(http, expected, cache, monkeypatch, start):
    def data(name="train"):
        options = {"endpoint": http.url, "token": "made-up"}
        return ImageTextDataModule(
            f"hf://{start}lab/set/{name}.jsonl", storage_options=options, **SMALL
        )

    shutil.copy("set/train.jsonl", "set/other.jsonl")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    assert len(records(data())) == 8
    http.log.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert signatures(epoch(data())) == expected
    with pytest.raises(DataError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        epoch(data("other"))
    assert not http.log


class Unsatisfiable(Exception):
    code = 416


class PlainGCS(LocalFileSystem):
    """Stands in for gcsfs.core.GCSFileSystem."""

    def _strip_protocol(self, path):
        return str(Path(path).absolute())

    def info(self, path):
        return super().info(path) | {"name": str(Path(path).absolute().relative_to(Path.cwd()))}

    def ls(self, path, detail):
        return list(map(self.info, Path(path).iterdir()))

    def cat_file(self, path, start=None, end=None):
        if "private" in path:
            raise OSError(f"Forbidden: {path}\nThe caller does not have storage.objects.get")
        if end and not Path(path).stat().st_size:
            raise Unsatisfiable
        return Path(path).read_bytes()[start:end]


def test_gcs_needs_no_grpc_and_its_errors_are_understood(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "gcsfs.core", SimpleNamespace(GCSFileSystem=PlainGCS))
    make_images(Path("set"), 4)
    Path("set/m.csv").write_text("image,text\n" + "".join(f"{n}.png,a\n" for n in range(4)))
    Path("set/1.png").write_bytes(b"")
    found = records(ImageTextDataModule("gs://set/m.csv", max_bad_fraction=0.5, **SMALL))
    assert [index for index, own in found.items() if own["valid"]] == [0, 2, 3]
    shutil.copy("set/m.csv", "set/private.csv")
    with pytest.raises(DataError, match="access was refused"):
        records(ImageTextDataModule("gs://set/private.csv", **SMALL))


@pytest.mark.parametrize("bypassed", ["", "127.0.0.1"])
def test_a_token_goes_through_a_proxy_whatever_netrc_holds(http, expected, monkeypatch, bypassed):
    Path("netrc").write_text("machine 127.0.0.1 login me password made-up\n")
    for name, value in {"NETRC": "netrc", "http_proxy": http.url, "no_proxy": bypassed}.items():
        monkeypatch.setenv(name, value)
    storage = {"Authorization": "Bearer made-up"}
    data = ImageTextDataModule(f"{http.url}/set/train.jsonl", storage_options=storage, **SMALL)
    assert signatures(epoch(data)) == expected
    seen = {(own.path.startswith("http:"), own.headers["Authorization"]) for own in http.log}
    assert seen == {(not bypassed, "Bearer made-up")}


def test_a_manifest_may_be_served_compressed(http, expected):
    text = Path("set/train.jsonl").read_bytes().replace(b"}", b" " * 5000 + b"}")
    packed = gzip.compress(text, 0)

    def fault(path, request):
        headers = {"Content-Encoding": "gzip", "ETag": "a"}
        if path.endswith(".jsonl") and (wanted := request.headers.get("Range")):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(packed)}"
            return 206, packed[first : last + 1], headers
        return (200, packed, headers) if path.endswith(".jsonl") else None

    http.fault = fault
    assert (
        signatures(epoch(ImageTextDataModule(f"{http.url}/set/train.jsonl", **SMALL))) == expected
    )


def test_a_changed_caption_is_noticed_where_listings_have_no_dates(http):
    Path("set").mkdir()
    solid("red").save("set/0.png")
    for caption in ("cat", "dog"):
        Path("set/0.txt").write_text(caption)
        assert records(ImageTextDataModule(f"{http.url}/set", **SMALL))[0]["prompts"] == caption


def test_a_sparse_tar_member_is_refused():
    with open("0.bmp", "wb") as file:
        file.write((content := encoded(solid("black", (600, 600)), "BMP"))[:54])
        file.truncate(len(content))
    Path("0.txt").write_text("black")
    subprocess.run(["tar", "--sparse", "-cf", "0.tar", "0.bmp", "0.txt"], check=True)
    if Path("0.tar").stat().st_size > len(content):
        pytest.skip("needs a file system with holes")
    with pytest.raises(DataError, match=r"0\.bmp is a sparse member"):
        records(ImageTextDataModule("0.tar"))
