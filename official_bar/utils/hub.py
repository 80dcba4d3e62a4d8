"""Downloads files from the Hugging Face Hub, and detects incomplete clones."""

from pathlib import Path

from official_bar.utils.errors import BarError

_LFS_POINTER_PREFIX = b'version https://git-lfs.github.com/spec/'


class MissingFileError(BarError):
  """The Hub answered that the repository has no such file."""


def download_file(
  repository: str, filename: str, revision: str | None = None
) -> Path:
  """Returns the local path of a file, downloading it if it is not cached.

  Args:
    repository: The repository, as `OWNER/NAME`.
    filename: The path of the file inside the repository.
    revision: A branch, tag or commit. A cached commit needs no connection.

  Raises:
    MissingFileError: If the revision exists and does not contain `filename`.
    BarError: On any other failure, such as a lost connection.
  """
  import huggingface_hub  # Slow to import, and seldom needed.
  from huggingface_hub import errors

  try:
    return Path(
      huggingface_hub.hf_hub_download(repository, filename, revision=revision)
    )
  except Exception as error:  # The HTTP client has its own exception types.
    is_missing = isinstance(error, errors.RemoteEntryNotFoundError)
    if isinstance(error, errors.LocalEntryNotFoundError):  # Offline.
      # The cache also records the files that a revision does not have.
      is_missing = bool(
        huggingface_hub.try_to_load_from_cache(
          repository, filename, revision=revision
        )
      )
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    raise (MissingFileError if is_missing else BarError)(
      f'Cannot fetch {filename} from {repository} on Hugging Face ({reason}). '
      'Check the name and the connection, or give a local path.'
    ) from error


def check_not_lfs_pointer(path: Path) -> None:
  """Raises a `BarError` if `path` is a Git LFS pointer instead of its file."""
  if not path.is_file():
    return
  with path.open('rb') as file:
    if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
      raise BarError(
        f'{path} is a Git LFS pointer, not the file itself. Run `git lfs '
        'install` and `git lfs pull` in that clone.'
      )
