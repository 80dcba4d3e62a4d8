"""Recognizes archives and array files by their names."""

import os
import re

_COMPRESSED = r'(\.(gz|gzip|bz2|xz|zst|zstd))?'
_ARCHIVE_SUFFIX = re.compile(
  rf'((?P<tar>\.tar{_COMPRESSED}|\.t(gz|bz2?|xz|zst))|(?P<zip>\.zip)'
  r'|(?P<Parquet>\.parquet)|(?P<Arrow>\.arrow)'
  r'|(?P<TFRecord>(\.tfrec(ords?)?(-\d+(-of-\d+)?)?|-\d+-of-\d+)'
  rf'{_COMPRESSED}))$',
  re.IGNORECASE,
)
_ARRAY_SUFFIX = re.compile(
  r'((?P<NumPy>\.np[yz])|(?P<HDF5>\.(h5|hdf5?))|(?P<pickle>\.(pkl|pickle))'
  rf'|(?P<IDX>([-.]idx\d[-.]ubyte|\.idx){_COMPRESSED}))$',
  re.IGNORECASE,
)
# The files of CIFAR-10 and CIFAR-100, in the Python and binary versions.
_CIFAR_NAME = re.compile(
  r'(data_batch_\d+|test_batch|train|test)(\.bin)?|meta|batches\.meta(\.txt)?'
)
# How to convert formats that are not read, by extension.
_CONVERSIONS = {
  '.7z': '7z archives are not read: extract it.',
  '.rar': 'RAR archives are not read: extract it.',
  '.csv': 'A table must name image files. If it holds pixel values, save them '
  'with np.savez(path, images=..., labels=...).',
  '.mdb': 'LMDB is not read: export the images to a directory.',
  '.mat': 'MATLAB files are not read: load it with scipy.io.loadmat, and save '
  'it with np.savez(path, images=..., labels=...).',
  '.pt': 'PyTorch files are not read: load it with torch.load, and save it '
  'with np.savez(path, images=..., labels=...).',
}


def _get_matched_group(pattern: re.Pattern[str], path: str) -> str | None:
  match = pattern.search(path)
  return match and next(k for k, text in match.groupdict().items() if text)


def get_archive_type(path: str) -> str | None:
  """Returns `tar`, `zip`, `Parquet`, `Arrow`, `TFRecord` or None."""
  return _get_matched_group(_ARCHIVE_SUFFIX, path)


def get_array_format(path: str) -> str | None:
  """Returns `NumPy`, `HDF5`, `pickle`, `IDX`, `CIFAR` or None."""
  if _CIFAR_NAME.fullmatch(os.path.basename(path)):
    return 'CIFAR'
  return _get_matched_group(_ARRAY_SUFFIX, path)


def remove_container_suffix(name: str) -> str:
  """Returns `name` without the suffix of an archive or an array file."""
  stem = _ARCHIVE_SUFFIX.sub('', name)
  return _ARRAY_SUFFIX.sub('', name) if stem == name else stem


def describe_conversion(path: str) -> str:
  """Returns advice for a data file in an unsupported format, or ''."""
  return _CONVERSIONS.get(os.path.splitext(path)[1].lower(), '')
