from pathlib import Path

import pytest

from dali_torch.sources.cifar.settings import download_url, settings_for_loading


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
@pytest.mark.parametrize(
    ("text", "on"),
    [(text, True) for text in ("1", "True", "YES", "oN")] + [(text, False) for text in ("0", "FALSE", "No", "off")],
)
def test_spellings(monkeypatch, name, text, on):
    monkeypatch.setenv(f"STORE_{name}", text)
    monkeypatch.setenv(f"{name}_OFFLINE", text)
    settings = settings_for_loading(name, "data", None)
    assert settings.keep == on and bool(settings.no_download) == on


@pytest.mark.parametrize("variable", ["STORE_CIFAR10", "CIFAR10_OFFLINE"])
def test_other_values_are_errors(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(ValueError, match=f"{variable} is '2'"):
        settings_for_loading("CIFAR10", "data", None)


def test_empty_variables_and_those_of_the_other_data_set_do_nothing(monkeypatch):
    plain = settings_for_loading("CIFAR10", "data", None)
    for pattern in ("{}_DATASET_PATH", "STORE_{}", "{}_OFFLINE"):
        monkeypatch.setenv(pattern.format("CIFAR10"), "")
        monkeypatch.setenv(pattern.format("CIFAR100"), "1")
    assert settings_for_loading("CIFAR10", "data", None) == plain


def test_roots():
    assert settings_for_loading("CIFAR10", "~/data", None).place == Path.home() / "data"
    assert settings_for_loading("CIFAR10", "", None).place == Path.cwd()
    with pytest.raises(ValueError, match="local path"):
        settings_for_loading("CIFAR10", "s3://bucket/cifar", None)


@pytest.mark.parametrize(
    ("mirror", "url"),
    [
        ("", "https://official.test/x/a.tar.gz"),
        ("http://mirror.test", "http://mirror.test/a.tar.gz"),
        ("https://mirror.test/sets/?key=1", "https://mirror.test/sets/a.tar.gz?key=1"),
        ("https://mirror.test/b.tgz?key=1", "https://mirror.test/b.tgz?key=1"),
    ],
)
def test_mirrors(monkeypatch, mirror, url):
    monkeypatch.setenv("CIFAR10_MIRROR", mirror)
    assert download_url("CIFAR10", "https://official.test/x/a.tar.gz") == url


@pytest.mark.parametrize("mirror", ["/data", "mirror.test", "http://me:secret@mirror.test"])
def test_bad_mirrors(monkeypatch, mirror):
    monkeypatch.setenv("CIFAR10_MIRROR", mirror)
    with pytest.raises(ValueError, match="CIFAR10_MIRROR must be"):
        download_url("CIFAR10", "https://official.test/a.tar.gz")
