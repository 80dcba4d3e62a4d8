"""Imports the files and modules that `--import` names."""

import importlib
import sys
from pathlib import Path

from official_bar.utils import files
from official_bar.utils.errors import BarError

# Like `sys.modules`, this describes the whole process.
_imported_files: list[Path] = []


def import_user_module(name: files.PathLike) -> None:
  """Imports a `.py` file or a module, as `python [-m] NAME` would find it."""
  path = files.expand_path(name).absolute()
  is_file = path.suffix == '.py'
  if is_file and not path.is_file():
    raise BarError(f'--import={name}: the file does not exist.')
  if not is_file and not all(map(str.isidentifier, str(name).split('.'))):
    raise BarError(f'--import must be a .py file or a module; got {name!r}.')
  sys.path.insert(0, str(path.parent if is_file else Path.cwd()))
  try:
    module = importlib.import_module(path.stem if is_file else str(name))
  except ModuleNotFoundError as error:
    raise BarError(f'--import={name}: {error}.') from error
  module_file = getattr(module, '__file__', None)
  if is_file and not (module_file and path.samefile(module_file)):
    raise BarError(f'Rename {name}: another module has that name.')
  if module_file and Path(module_file) not in _imported_files:
    _imported_files.append(Path(module_file))


def list_imported() -> list[Path]:
  """Returns the files that `import_user_module` has imported, in order."""
  return list(_imported_files)
