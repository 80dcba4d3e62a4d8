"""Reads zip files in place."""

import operator
import struct
import zipfile
from collections.abc import Iterator

import numpy as np

from official_bar.data import images
from official_bar.data.sources import disk_cache, source
from official_bar.data.sources.dataset_index import FileListing
from official_bar.data.sources.filesystem import ByteRange
from official_bar.utils.errors import BarError

_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
# The attributes of a `ZipInfo` that `ZipFile.open` reads, besides its name.
_INFO_FIELDS = (
  *('header_offset', 'compress_size', 'file_size'),
  *('compress_type', 'CRC', 'flag_bits'),
)
# A local file header, up to the lengths of its name and of its extra field.
_LOCAL_HEADER = struct.Struct('<26xHH')


def _decode_name(member: zipfile.ZipInfo) -> str | None:
  """Returns the name of `member` as UTF-8, or None if it is not UTF-8."""
  if member.filename.isascii() or member.flag_bits & _UTF8_FLAG:
    return member.filename
  try:  # macOS and Info-ZIP write UTF-8 without setting the flag.
    return member.filename.encode('cp437').decode()
  except UnicodeError:
    return None


def _get_path(member: zipfile.ZipInfo) -> str:
  name = _decode_name(member) or member.filename
  return name.replace('\\', '/').removeprefix('./')  # PowerShell writes both.


def list_members(
  content: ByteRange, limit: disk_cache.DecompressionLimit, location: str
) -> FileListing:
  """Returns the files in a zip file.

  Args:
    content: The zip file.
    limit: Bounds its extracted size.
    location: Its path, for error messages.
  """
  try:
    archive = zipfile.ZipFile(content.open(read_ahead=False))
  except (zipfile.BadZipFile, ValueError, NotImplementedError):
    raise BarError(
      f'{location} is truncated, or is not a zip file. Copy it again.'
    ) from None
  # Of two members with one name, extraction keeps the later one.
  member_by_path = {_get_path(member): member for member in archive.infolist()}
  paths = sorted(path for path in member_by_path if not path.endswith('/'))
  members = [member_by_path[path] for path in paths]
  if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
    raise BarError(f'{location} needs a password. Extract it yourself.')
  # zipfile never returns more than a member's declared size.
  limit.add_bytes(sum(member.file_size for member in members))
  # A `ZipInfo` takes 600 bytes, and these arrays take a tenth of that.
  get_name = source.PackedStrings(member.orig_filename for member in members)
  table = np.array(
    [*map(operator.attrgetter(*_INFO_FIELDS), members)], np.int64
  )
  archive.infolist().clear()
  archive.NameToInfo.clear()

  def build_info(i: int) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(get_name(i))
    for field, value in zip(_INFO_FIELDS, table[i].tolist(), strict=True):
      setattr(member, field, value)
    return member

  def iterate_chunks(member: zipfile.ZipInfo, size: int) -> Iterator[bytes]:
    try:
      with archive.open(member) as file:
        while chunk := file.read(size):
          yield chunk
    except Exception as error:  # Each compression method has its own types.
      if getattr(error, 'errno', None):  # An I/O error, not corrupt data.
        raise
      raise source.CorruptExampleError(error) from None

  def read_member(i: int) -> bytes:
    member = build_info(i)
    images.check_file_size(member.file_size)
    return b''.join(iterate_chunks(member, member.file_size))

  def get_range(i: int) -> ByteRange:
    member = build_info(i)
    header = content.read(_LOCAL_HEADER.size, max(0, member.header_offset))
    is_stored = member.compress_type == zipfile.ZIP_STORED
    if is_stored and len(header) == _LOCAL_HEADER.size:
      header_size = len(header) + sum(_LOCAL_HEADER.unpack(header))
      offset = member.header_offset + header_size
      return content.get_subrange(offset, member.file_size)
    return disk_cache.extract_cached(
      content, i, lambda: iterate_chunks(member, disk_cache.CHUNK_BYTES), limit
    )

  return FileListing(
    paths,
    read=read_member,
    get_range=get_range,
    archive=content,
    non_utf8_paths=[_get_path(x) for x in members if _decode_name(x) is None],
  )
