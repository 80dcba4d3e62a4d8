"""The base class that makes the generator and the tokenizer Keras models."""

from typing import Any, ClassVar, Self

import tf_keras

from official_bar.configs.parsing import schema
from official_bar.modeling import layers


class Network(tf_keras.Model):
  """A model whose constructor creates all of its variables from `config`.

  Attributes:
    config_class: The type of `config`. Its lowercase name is the model's name.
    config: The architecture.
    remat: Whether the blocks use gradient checkpointing.
  """

  config_class: ClassVar[type[schema.Config]]

  def __init__(self, config: Any, remat: bool):
    super().__init__(
      name=self.config_class.__name__.lower(),
      dtype=layers.get_dtype_policy(),
      autocast=False,
    )
    self.config, self.remat = config, remat
    self.built = True

  def get_config(self) -> dict[str, Any]:
    return {
      'config': schema.to_dict(self.config),
      'remat': self.remat,
      'dtype': self.compute_dtype,
    }

  @classmethod
  def from_config(cls, config: dict[str, Any]) -> Self:
    with layers.compute_dtype_scope(config['dtype']):
      return cls(
        schema.build(cls.config_class, config['config']), config['remat']
      )
