"""`Run.push`: a model's folder to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi

from snugfit.errors import ModelError, SettingsError
from snugfit.models.source import EXPORT
from snugfit.runs import manifest


def push(folder: Path, repo: str, public: bool) -> str:
    """Only the files that snugfit wrote go, where it has a list of them."""
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} holds no model. Give the folder of a finished run.")
    listed = manifest.read(folder, EXPORT) or manifest.read(folder)
    if (folder / manifest.NAME).exists() and (damage := manifest.damage(folder)):
        raise ModelError(f"{damage}, so nothing is pushed. Copy the whole model again.")
    written = [*(name + "/*" * (folder / name).is_dir() for name in listed["files"]), "README.md"] if listed else None
    hub = HfApi()
    try:
        made = hub.create_repo(repo, private=not public, exist_ok=True)
        hub.upload_folder(repo_id=made.repo_id, folder_path=folder, allow_patterns=written, ignore_patterns=".*")
    except Exception as error:  # The client passes on those of its HTTP library.
        refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = "Log in with a token that may write there: hf auth login" if refused else "Check the name and network."
        raise SettingsError(f"Cannot push to {repo}: {str(error).strip()}. {advice}") from None
    return str(made)
