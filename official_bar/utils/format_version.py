"""Checks the version of a stored format."""

from official_bar.utils.errors import BarError


def check_version(version: object, max_version: int, source: object) -> None:
  """Raises a `BarError` unless `version` is an integer in [1, `max_version`].

  Args:
    version: The stored value, or None if it is missing.
    max_version: The newest version that this release reads.
    source: The file to name in the error.
  """
  if type(version) is not int or version < 1:
    raise BarError(
      f'{source} is corrupt, or was not written by official_bar: its format '
      f'version is {"missing" if version is None else repr(version)}.'
    )
  if version > max_version:
    raise BarError(
      f'{source} has format version {version}, and this release reads up to '
      f'{max_version}. Upgrade to a newer official_bar.'
    )
