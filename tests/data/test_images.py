import io
import struct
import warnings
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from official_bar import BarError, data
from official_bar.data import images
from tests.data import writers as w

pillow_heif.register_heif_opener()  # To write the HEIF case.

# Four flat quarters, which survive JPEG and show any rotation or flip.
GRAY = np.kron([[30, 90], [160, 220]], np.ones((16, 16))).astype(np.uint8)
RGB = np.stack([GRAY, GRAY.T, 255 - GRAY], -1)
COLOR = Image.fromarray(RGB)
PALETTE = COLOR.quantize(4)


def make_rotated_options():
  exif = Image.Exif()
  exif[0x0112] = 6
  return {'image': np.rot90(RGB), 'exif': exif.tobytes()}


@pytest.mark.parametrize(
  ('options', 'expected'),
  [
    ({'image': RGB, 'format': 'JPEG', 'subsampling': 0}, RGB),
    ({'image': RGB, 'format': 'WEBP', 'lossless': True}, RGB),
    ({'image': RGB, 'format': 'BMP'}, RGB),
    ({'image': RGB, 'format': 'PPM'}, RGB),
    ({'image': GRAY, 'format': 'PPM'}, GRAY),
    ({'image': RGB, 'format': 'JPEG2000'}, RGB),
    (
      {
        **make_rotated_options(),
        'format': 'AVIF',
        'quality': 100,
        'subsampling': '4:4:4',
      },
      RGB,
    ),
    (
      {
        **make_rotated_options(),
        'format': 'HEIF',
        'quality': -1,
        'chroma': 444,
      },
      RGB,
    ),
    ({'image': GRAY.astype(np.int32), 'format': 'TIFF'}, GRAY),
    ({'image': GRAY.astype(np.float32), 'format': 'TIFF'}, GRAY),
    ({'image': RGB, 'format': 'TIFF', 'compression': 'tiff_lzw'}, RGB),
    ({'image': PALETTE}, RGB),
    (
      {
        'image': PALETTE,
        'format': 'GIF',
        'save_all': True,
        'append_images': [PALETTE.rotate(90)],
      },
      RGB,
    ),
    ({'image': COLOR.convert('RGBA')}, RGB),
    ({'image': COLOR.convert('CMYK'), 'format': 'JPEG'}, RGB),
    ({'image': COLOR.convert('CMYK'), 'format': 'TIFF'}, RGB),
    ({'image': GRAY}, GRAY),
    ({'image': GRAY > 127}, (GRAY > 127) * 255),
    ({'image': GRAY.astype(np.uint16) * 257}, GRAY),
    ({'image': GRAY.astype('>u2') * np.uint16(257), 'format': 'TIFF'}, GRAY),
    ({'image': GRAY.astype(np.float32) / 255, 'format': 'TIFF'}, GRAY),
    ({'image': np.stack([0 * GRAY, GRAY], -1)}, 255 - GRAY),
    ({'image': GRAY, 'transparency': 30}, np.where(GRAY == 30, 255, GRAY)),
    ({**make_rotated_options(), 'format': 'JPEG', 'subsampling': 0}, RGB),
    ({**make_rotated_options(), 'format': 'TIFF'}, RGB),
    (make_rotated_options(), RGB),
    ({'image': RGB, 'exif': b'Exif\0\0rubbish'}, RGB),
  ],
)
def test_read_image_returns_displayed_colors(tmp_path, options, expected):
  path = w.write_file(tmp_path / 'named wrongly.JPG', w.encode_image(**options))
  actual = data.read_image(path, data.Crop(32))
  assert (actual.shape, actual.dtype) == ((32, 32, 3), np.uint8)
  assert np.abs(actual.astype(int) - np.atleast_3d(expected)).max() <= 2


def crop_by_reference(image, crop):
  """The published methods: resize the whole image, then crop."""
  size = crop.size
  if crop.is_adm:
    while min(image.size) >= 2 * size:
      image = image.resize([n // 2 for n in image.size], Image.Resampling.BOX)
    sizes = [round(n * (size / min(image.size))) for n in image.size]
    left, top = [(n - size) // 2 for n in sizes]
  else:
    sizes = [int(crop.shorter_edge * n / min(image.size)) for n in image.size]
    left, top = [round((n - size) / 2) for n in sizes]
  resized = np.asarray(image.resize(sizes, Image.Resampling.BICUBIC))
  return resized[top : top + size, left : left + size]


@given(
  st.integers(10, 150), st.integers(10, 150), st.sampled_from([None, 16, 21])
)
def test_crops_match_published_methods(height, width, edge):
  noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), 'u1')
  image, crop = Image.fromarray(noise), data.Crop(16, edge)
  np.testing.assert_equal(
    images.crop_square(image, crop), crop_by_reference(image, crop)
  )


@pytest.mark.parametrize('shape', [(5, 403), (700, 21)])
def test_narrow_image_is_cropped_at_same_offset(shape):
  # Without black or white, whose clipping depends on the order of the passes.
  noise = np.random.default_rng(0).integers(64, 192, (*shape, 3), 'u1')
  image, crop = Image.fromarray(noise), data.Crop(16)
  expected = crop_by_reference(image, crop).astype(int)
  assert np.abs(images.crop_square(image, crop) - expected).max() <= 1


def test_very_narrow_image_is_not_enlarged_whole(tmp_path):
  path = w.write_file(
    tmp_path / 'a.png', w.encode_image(np.full((1, 500_000), 7, 'u1'))
  )
  assert (data.read_image(path, data.Crop(256)) == 7).all()


@pytest.mark.parametrize('size', [11_000, 100_000])
def test_huge_image_is_rejected_by_header(tmp_path, size):
  png = bytearray(w.encode_image(GRAY))
  png[16:24] = struct.pack('>II', size, size)
  png[29:33] = struct.pack('>I', zlib.crc32(png[12:29]))
  with pytest.raises(BarError, match='more than 120,000,000 pixels'):
    data.read_image(w.write_file(tmp_path / 'a.png', png), w.CROP)


def test_read_image_error_names_file(tmp_path):
  w.write_file(tmp_path / 'cut.jpg', w.encode_image(RGB, 'JPEG')[:-30])
  w.write_file(tmp_path / 'empty.png', b'')
  for name in ['cut.jpg', 'empty.png', 'missing.png', '']:
    with pytest.raises(BarError, match=f'Cannot read .*{name}: '):
      data.read_image(tmp_path / name, w.CROP)


def test_crop_rejects_resize_below_size():
  with pytest.raises(BarError, match='at least'):
    data.Crop(16, resize_shorter_edge=8)


def write_and_read(tmp_path, content):
  path = w.write_file(tmp_path / 'image', content)
  assert images.is_image(str(path)) and images.is_image(content)
  return data.read_image(path, data.Crop(32)).astype(int)


def encode_tiff(values, **options):
  options.setdefault('photometric', 'rgb' if values.ndim > 2 else 'minisblack')
  tifffile.imwrite(content := io.BytesIO(), values, **options)
  return content.getvalue()


def scale_pixels(pixels, white, dtype='u2'):
  return np.rint(pixels / 255 * white).astype(dtype)


@pytest.mark.parametrize('bits', [8, 10, 12, 14, 16])
@pytest.mark.parametrize('encode', [imagecodecs.png_encode, encode_tiff])
@pytest.mark.parametrize('pixels', [GRAY, RGB], ids=['gray', 'color'])
def test_partial_bit_depth_is_scaled_to_full_range(
  tmp_path, bits, encode, pixels
):
  content = bytes(encode(scale_pixels(pixels, 2**bits - 1)))
  assert (write_and_read(tmp_path, content) == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize(
  ('content', 'expected'),
  [
    (encode_tiff(RGB.astype('i8')), RGB),
    (encode_tiff(RGB / 255), RGB),
    (encode_tiff((GRAY / 255).astype('f2')), GRAY),
    (encode_tiff(scale_pixels(GRAY, 2**32 - 1, 'u4')), GRAY),
    (encode_tiff(scale_pixels(GRAY, 2**15 - 1, 'i2')), GRAY),
    (
      encode_tiff(scale_pixels(RGB, 4095), compression='lzw', byteorder='>'),
      RGB,
    ),
    (
      encode_tiff(
        scale_pixels(RGB, 4095).transpose(2, 0, 1), planarconfig='separate'
      ),
      RGB,
    ),
    (encode_tiff(scale_pixels(~GRAY, 4095), photometric='miniswhite'), GRAY),
    (
      encode_tiff(
        scale_pixels(np.rot90(RGB), 1023), extratags=[(274, 'H', 1, 6)]
      ),
      RGB,
    ),
    (
      imagecodecs.png_encode(scale_pixels(np.dstack([GRAY & 0, GRAY]), 4095)),
      ~GRAY,
    ),
    (b'P5 32 32 4095\n' + scale_pixels(GRAY, 4095, '>u2').tobytes(), GRAY),
  ],
  ids=range(11),
)
def test_decode_image_reads_high_bit_depth_formats(content, expected):
  actual = np.asarray(
    images.composite_over_background(images.decode_image(bytes(content)))
  )
  assert (actual == np.atleast_3d(expected)).all()


@pytest.mark.parametrize('scale', [-1, np.nan, 1 / 32])
def test_unknown_value_range_is_rejected(tmp_path, scale):
  content = w.encode_image((GRAY * float(scale)).astype(np.float32), 'TIFF')
  with pytest.raises(BarError, match='black and white levels are unknown'):
    write_and_read(tmp_path, content)


def read_crops(directory):
  source = data.open_source(str(directory))
  return np.concatenate(list(data.iterate_images(source, 32, 8))).astype(int)


def test_dark_scan_uses_white_level_of_dataset(tmp_path):
  scan = GRAY.astype(np.uint16) * 16 + 1
  for name, values in zip('abcd', [scan, scan, scan, scan // 8], strict=True):
    w.write_file(tmp_path / f'{name}.png', w.encode_image(values))
  w.write_file(
    tmp_path / 'e.tif', w.encode_image(GRAY.astype(np.int32), 'TIFF')
  )
  peaks = read_crops(tmp_path).max((1, 2, 3))
  assert sorted(peaks) == [27, 219, 219, 219, 220]


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile('sRGB')).tobytes()
# sRGB's profile, with the primaries of red and blue exchanged.
BGR = SRGB.replace(b'rXYZ', b'?XYZ').replace(b'bXYZ', b'rXYZ')
BGR = BGR.replace(b'?XYZ', b'bXYZ')


@pytest.mark.parametrize(
  ('pixels', 'profile', 'expected'),
  [
    (RGB, BGR, RGB[..., ::-1]),
    (PALETTE, BGR, RGB[..., ::-1]),
    (np.dstack([RGB, GRAY | 255]), BGR, RGB[..., ::-1]),
    (RGB, SRGB, RGB),
    (RGB, SRGB + bytes(2**21), RGB),
    (RGB, b'rubbish', RGB),
    (GRAY, BGR, GRAY[..., None]),
  ],
  ids=range(7),
)
def test_color_profile_is_converted_to_srgb(
  tmp_path, pixels, profile, expected
):
  assert (
    write_and_read(tmp_path, w.encode_image(pixels, icc_profile=profile))
    == expected
  ).all()


def test_imagenet_ignores_profile_and_orientation(tmp_path):
  content = w.encode_image(
    **make_rotated_options(), format='JPEG', icc_profile=BGR
  )
  stored = np.asarray(Image.open(io.BytesIO(content)))
  w.write_file(tmp_path / 'imagenet/n01440764_18.JPEG', content)
  w.write_file(tmp_path / 'mine/fish.JPEG', content)

  assert (read_crops(tmp_path / 'imagenet') == stored).all()
  displayed = np.rot90(stored, -1)[..., ::-1]
  assert np.abs(read_crops(tmp_path / 'mine') - displayed).max() <= 1


def test_png_with_long_text_chunk_is_read(tmp_path):
  notes = PngImagePlugin.PngInfo()
  notes.add_text('Comment', 'x' * 2**21, zip=True)
  assert (
    write_and_read(tmp_path, w.encode_image(RGB, pnginfo=notes)) == RGB
  ).all()


def test_raw_file_preview_is_rejected(tmp_path):
  raw = w.encode_image(RGB, 'TIFF', tiffinfo={254: 1})
  assert not images.is_image(raw)
  with pytest.raises(BarError, match='raw file'):
    data.read_image(w.write_file(tmp_path / 'a.nef', raw), w.CROP)


def test_decoding_restores_pillow_settings_and_warning_filters(tmp_path):
  filters = list(warnings.filters)
  write_and_read(tmp_path, w.encode_image(RGB))
  assert warnings.filters == filters
  assert PngImagePlugin.MAX_TEXT_CHUNK < PngImagePlugin.MAX_TEXT_MEMORY
