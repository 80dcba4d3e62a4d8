"""Downloads VGG16 (550 MB), DINOv2 (90 MB) and, if slow, SigLIP2 (1.5 GB)."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from official_bar.configs import models
from official_bar.configs.parsing import schema
from official_bar.modeling import tokenizer
from official_bar.utils import hub
from official_bar.utils.errors import BarError
from official_bar.weights import (
  convert,
  pretrained,
  state_dict_reader,
)
from tests.fixtures import REFERENCE

STACK = {'width': 16, 'num_layers': 2, 'num_heads': 2, 'mlp_width': 24}
WAVES = np.float32(np.sin(np.arange(224**2 * 3) * 0.37)).reshape(1, 224, 224, 3)


def make_config(**encoder):
  values = {'patch_size': 8, 'position_grid': 4, 'encoder': STACK | encoder}
  return schema.build(models.Tokenizer, values)


@pytest.mark.parametrize('name', ['tokenizer_plain', 'tokenizer_resized'])
def test_teacher_matches_the_authors(name, tmp_path):
  tensors = state_dict_reader.open_state_dict(REFERENCE / name / 'weights.bin')
  known = json.loads((REFERENCE / name / 'sizes.json').read_text())
  heads = known['encoder']['heads'], known['decoder']['heads']
  tower = {
    key.replace('encoder.siglip.', 'vision_model.'): tensors[key].copy()
    for key in tensors
    if key.startswith('encoder.siglip.')
  }
  safetensors.numpy.save_file(tower, tmp_path / 'model.safetensors')
  config = {'num_attention_heads': heads[0]}
  (tmp_path / 'config.json').write_text(json.dumps(config))
  expected = np.load(REFERENCE / name / 'expected.npz')

  model = convert.infer_tokenizer_config(tensors, *heads)
  teacher = pretrained.Siglip(str(tmp_path), model).load_teacher()

  np.testing.assert_allclose(
    teacher(tokenizer.to_pixels(expected['images'])),
    expected['teacher_features'],
    rtol=0,
    atol=5e-5,
  )


def test_lpips_and_gram_match_the_authors():
  expected = np.load(REFERENCE / 'losses.npz')
  real = tokenizer.to_pixels(expected['images'])
  fake = tokenizer.to_pixels(expected['reconstructions'])
  vgg = pretrained.load_vgg('timm/vgg16.tv_in1k')

  lpips = vgg.compute_lpips(real, fake, pretrained.load_lpips())
  gram = np.mean(vgg.compute_gram_distance(real, fake, 224))

  np.testing.assert_allclose(lpips, expected['lpips'], rtol=5e-5)
  np.testing.assert_allclose(gram, expected['gram'], rtol=5e-5)


def test_dinov2_gives_the_features_of_transformers():
  features = pretrained.load_dinov2('facebook/dinov2-small')(WAVES)
  expected = [-0.915845, 0.068586, -4.283617, -3.117522, -2.363769, -2.606434]
  np.testing.assert_allclose(features[0, :6], expected, atol=1e-4)


@pytest.mark.slow
def test_siglip2_gives_the_features_of_transformers():
  base = {'width': 768, 'num_layers': 12, 'num_heads': 12, 'mlp_width': 3072}
  model = schema.build(models.Tokenizer, {'position_grid': 14, 'encoder': base})
  siglip = pretrained.Siglip('google/siglip2-base-patch16-224', model)
  features = siglip.load_teacher()(WAVES)
  expected = [-0.181536, -1.666845, -1.336453, 1.836327, -3.439834, -0.355596]
  np.testing.assert_allclose(features[0, -1, :6], expected, atol=2e-4)


@pytest.mark.parametrize('depth', [1, 2])
def test_encoder_is_initialized_from_first_teacher_blocks(parts, depth):
  config = make_config(num_layers=depth)
  siglip = pretrained.Siglip(parts['siglip'], config)
  encoder, teacher = tokenizer.Encoder(config), siglip.load_teacher()
  pixels = WAVES[:, :16, :16]

  siglip.initialize_encoder(encoder)

  state = teacher.vit(teacher.embedding(pixels))[1][depth - 1]
  np.testing.assert_allclose(
    encoder.compute_features(pixels), teacher.vit.norm(state), atol=1e-6
  )


def test_other_architecture_is_rejected_with_required_overrides(parts):
  remedy = 'task.model.encoder.num_layers=2 task.model.encoder.num_heads=2'
  with pytest.raises(BarError, match=remedy):
    pretrained.Siglip(parts['siglip'], make_config(num_layers=3, num_heads=4))


LOADERS = {
  'siglip': lambda spec: pretrained.Siglip(spec, make_config()).load_teacher(),
  'vgg': pretrained.load_vgg,
  'convnext': pretrained.load_convnext,
  'dino': lambda spec: pretrained.load_dino(spec, 32),
}


@pytest.mark.parametrize('part', LOADERS)
def test_missing_or_wrong_weights_are_rejected(part, parts, tmp_path):
  load = LOADERS[part]
  with pytest.raises(BarError, match='There is no'):
    load(str(tmp_path / 'absent'))
  with pytest.raises(BarError, match=r'holds no model\.safetensors'):
    load(str(tmp_path))
  with pytest.raises(BarError, match='missing'):
    load(parts['convnext' if part == 'dino' else 'dino'])

  shutil.copytree(parts[part], tmp_path, dirs_exist_ok=True)
  values = safetensors.numpy.load_file(tmp_path / 'model.safetensors')
  removed_key = max(key for key in values if key.endswith('bias'))
  del values[removed_key]
  safetensors.numpy.save_file(values, tmp_path / 'model.safetensors')
  with pytest.raises(BarError, match=f'missing: {removed_key}'):
    load(str(tmp_path / 'model.safetensors'))


def test_repository_name_is_downloaded_from_hub(parts, monkeypatch):
  downloads = []

  def download(repository, filename):
    downloads.append((repository, filename))
    return f'{parts["dino"]}/{filename}'

  monkeypatch.setattr(hub, 'download_file', download)
  assert pretrained.load_dino('owner/model.v1', 32).image_size == 32
  assert downloads == [('owner/model.v1', 'model.safetensors')]


def test_siglip_needs_its_config(parts, tmp_path):
  shutil.copy(f'{parts["siglip"]}/model.safetensors', tmp_path)
  with pytest.raises(BarError, match=r'config\.json'):
    pretrained.Siglip(str(tmp_path), make_config())


def test_dino_patch_size_must_divide_image_size(parts):
  with pytest.raises(BarError, match=r'losses\.image_size'):
    pretrained.load_dino(parts['dino'], 36)
