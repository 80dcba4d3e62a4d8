"""Converts images with an ICC profile to sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageChops, ImageCms

_MODE_BY_COLOR_SPACE = {'RGB ': 'RGB', 'GRAY': 'L', 'CMYK': 'CMYK'}
_MAX_ROUNDING_ERROR = 3


def convert_to_srgb(image: Image.Image) -> Image.Image:
  """Returns `image` in RGB, or in RGBA if it has transparency data."""
  mode = 'RGBA' if image.has_transparency_data else 'RGB'
  converted = image if image.mode == mode else image.convert(mode)
  profile = image.info.get('icc_profile')
  transform = _build_transform(profile) if isinstance(profile, bytes) else None
  if transform is None:
    return converted
  is_gray = Image.getmodebase(image.mode) == 'L'
  input_mode = 'L' if is_gray else 'CMYK' if image.mode == 'CMYK' else 'RGB'
  # Like image viewers, ignore a profile for another color space.
  if transform.input_mode != input_mode:
    return converted
  colors = image if input_mode == 'CMYK' else converted.convert(input_mode)
  result = transform.apply(colors)
  if mode == 'RGBA':
    result.putalpha(converted.getchannel('A'))
  return result


@functools.lru_cache(16)
def _build_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
  """Returns the transform to sRGB, or None if `profile` is sRGB or corrupt."""
  try:
    input_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = _MODE_BY_COLOR_SPACE[input_profile.profile.xcolor_space]
    srgb = ImageCms.createProfile('sRGB')
    transform = ImageCms.buildTransform(input_profile, srgb, mode, 'RGB')
  except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
    return None
  # sRGB profiles have many names, so detect them by their effect. Applying one
  # would add rounding errors, and the crop would differ from the authors'.
  colors = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, -1, 1).T
  probe = Image.fromarray(colors.astype(np.uint8)).convert(mode)
  change = ImageChops.difference(probe.convert('RGB'), transform.apply(probe))
  return transform if np.asarray(change).max() > _MAX_ROUNDING_ERROR else None
