"""Stands in for the hub, with a cache that its real client reads offline."""

import hashlib
import shutil

import huggingface_hub.constants


def publish(monkeypatch, tmp_path, name, **revisions):
    """Makes each folder a revision of the hub name, and returns their commits."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    commits = {revision: hashlib.sha1(revision.encode()).hexdigest() for revision in revisions}
    for revision, folder in revisions.items():
        shutil.copytree(folder, repository / "snapshots" / commits[revision])
        (repository / "refs" / revision).write_text(commits[revision])
    return commits
