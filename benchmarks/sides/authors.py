"""The authors' PyTorch code with random weights, in their environment."""

import sys
from unittest import mock

import torch
from omegaconf import OmegaConf
from PIL import Image

from benchmarks import harness


class UpstreamWorker:
  """One of their generators, with a tokenizer and an optimizer on request."""

  def __init__(self, repo: str, model: str, threads: int, device: str):
    sys.path.insert(0, repo)
    from modeling.generator import BAR

    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32 = True  # As in their scripts.
    self.config = OmegaConf.load(f'{repo}/configs/generator/{model}.yaml')
    torch.manual_seed(0)
    self.generator, self.tokenizer = BAR(self.config).eval(), None
    self.bits_per_image = (
      self.config.model.generator.image_seq_len
      * self.config.model.vq_model.token_size
    )
    self.bits = torch.randint(2, (1, self.bits_per_image))
    self.configure(device)

  def configure(self, device: str, dtype: str = 'float32') -> None:
    """Moves the networks to `device`, and selects autocast by `dtype`."""
    self.device = torch.device(device)
    self.autocast = torch.autocast(device, torch.bfloat16, dtype == 'bfloat16')
    self.generator.disable_kv_cache()  # A failed call leaves its cache behind.
    for network in filter(None, (self.generator, self.tokenizer)):
      network.to(device)
    torch.cuda.empty_cache()

  def describe(self) -> str:
    return f'PyTorch {torch.__version__}'

  def get_max_batch_size(self, memory_fraction: float) -> int:
    """Returns the batch whose float32 KV cache fills a fraction of the GPU."""
    config = self.config.model.generator
    positions = self.generator.image_seq_len + config.repeat_class_condition + 1
    # Keys and values, for the conditional and the unconditional pass.
    floats = 4 * positions * config.num_hidden_layers * config.hidden_size
    return int(memory_fraction * torch.cuda.mem_get_info()[1] / (4 * floats))

  def add_tokenizer(self, with_encoder: bool = False) -> None:
    """Builds the decoder and, only for `save`, the encoder and its teacher."""
    from modeling import tokenizer

    patch = mock.patch.object(
      tokenizer, 'SigLIP2Encoder', lambda _: mock.Mock(width=1152)
    )
    if with_encoder:
      import transformers

      siglip_config = transformers.Siglip2VisionConfig(
        hidden_size=1152,
        intermediate_size=4304,
        num_hidden_layers=27,
        num_attention_heads=16,
      )
      siglip = transformers.Siglip2VisionModel(siglip_config)
      model = mock.Mock(vision_model=getattr(siglip, 'vision_model', siglip))
      patch = mock.patch(
        'transformers.AutoModel.from_pretrained', lambda _: model
      )
    with patch:
      self.tokenizer = tokenizer.BAR_FSQ(self.config).eval().to(self.device)

  def randomize(self) -> None:
    """Gives random values to the AdaLN gates, which start at zero."""
    torch.manual_seed(1)
    for name, weight in self.generator.named_parameters():
      if 'adaLN' in name:
        torch.nn.init.normal_(weight, std=0.02)

  def save(self, part: str, path: str) -> None:
    torch.save(getattr(self, part).state_dict(), path)

  def load(self, part: str, path: str) -> None:
    weights = torch.load(path, 'cpu', mmap=True)
    getattr(self, part).load_state_dict(weights, strict=part == 'generator')

  def sample(self, labels: list[int]) -> None:
    config = self.config.model.generator
    with self.autocast:
      self.bits = self.generator.generate(
        torch.tensor(labels, device=self.device),
        guidance_scale=config.guidance_scale,
        randomize_temperature=config.mbm_head.randomize_temperature,
        tokens_allocation=config.mbm_head.tokens_allocation,
      ).cpu()

  @torch.no_grad()
  def decode(self, count: int = 1, path: str | None = None) -> None:
    """Decodes `count` copies of the last sample, and saves one to `path`."""
    with self.autocast:
      pixels = self.tokenizer.decode_tokens(
        self.bits[[0] * count].to(self.device)
      )
    images = ((pixels + 1) / 2).clamp(0, 1) * 255
    images = images.permute(0, 2, 3, 1).to(torch.uint8).cpu().numpy()
    if path:
      Image.fromarray(images[0]).save(path)

  def start_training(self, batch_size: int, compiled: bool) -> None:
    self.generator.train()
    self.forward = torch.compile(self.generator) if compiled else self.generator
    self.optimizer = torch.optim.AdamW(self.generator.parameters(), 4e-4)
    shape = batch_size, self.bits_per_image
    self.tokens = torch.randint(2, shape, device=self.device)

  def train(self) -> float:
    """Runs one step with its update, and returns the loss."""
    labels = torch.randint(1000, self.tokens.shape[:1], device=self.device)
    orders = self.generator.sample_orders(self.tokens, 1.0)
    classes = self.generator.preprocess_condition(labels, 0.1)
    with self.autocast:
      loss = self.forward(self.tokens, classes, orders=orders)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(self.generator.parameters(), 1.0)
    self.optimizer.step()
    self.optimizer.zero_grad(set_to_none=True)
    return loss.item()


if __name__ == '__main__':
  harness.serve_worker(UpstreamWorker)
