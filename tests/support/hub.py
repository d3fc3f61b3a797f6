"""A Hugging Face cache of a test's own making, used offline."""

import hashlib

from huggingface_hub import constants


class OfflineHub:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(self, name, branch="main", version=0):
        """An empty folder that `name` has at `branch`. Its name is the commit."""
        commit = hashlib.sha1(f"{name} {branch} {version}".encode()).hexdigest()
        repository = self.folder / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        return repository / "snapshots" / commit
