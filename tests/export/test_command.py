import shutil

import pytest

from tests.export import exports


@pytest.mark.parametrize(
  'format_name', ['saved_model', 'litert', 'stablehlo', 'pytorch', 'adapter']
)
@pytest.mark.parametrize('model', ['run', 'run/model', 'run/best'])
@pytest.mark.parametrize('output', ['run/model', 'run/model/new', 'link/new'])
def test_output_inside_the_model_is_rejected(
  format_name, model, output, model_path, tmp_path, capsys
):
  directory = shutil.copytree(model_path, tmp_path / 'run' / 'model')
  (tmp_path / 'link').symlink_to(directory)
  files = sorted(tmp_path.rglob('*'))

  status = exports.run_export(
    tmp_path / model, tmp_path / output, f'--format={format_name}'
  )

  assert status == 1 and sorted(tmp_path.rglob('*')) == files
  message = capsys.readouterr().err
  assert 'input' in message or 'is not a file' in message
