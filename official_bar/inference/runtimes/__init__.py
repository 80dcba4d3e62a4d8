"""What runs a model's networks: TensorFlow, LiteRT, or JAX for StableHLO."""

from official_bar.inference import execution_plan
from official_bar.inference.runtimes import base, litert_cache
from official_bar.utils import hardware
from official_bar.weights import model_directory


def open_runtime(
  directory: model_directory.ModelDirectory,
  xla: bool | None = None,
  dtype: str | None = None,
  int8_kv_cache: bool = False,
  *,
  device_name: str | None = None,
  num_images: int | None = None,
) -> base.Runtime:
  """Returns the runtime of `directory`. It imports only that runtime's library.

  Args:
    directory: The model or export.
    xla: As in `execution_plan.select_execution_plan`.
    dtype: Likewise.
    int8_kv_cache: Likewise.
    device_name: The TensorFlow device of a replica.
    num_images: As in `execution_plan.select_execution_plan`.
  """
  is_export = directory.config.runtime != 'tensorflow'
  device = hardware.get_cpu_device() if is_export else base.find_device()
  plan = execution_plan.select_execution_plan(
    directory.config,
    device,
    0 if is_export else directory.count_parameters('generator'),
    xla=xla,
    dtype=dtype,
    int8_kv_cache=int8_kv_cache,
    num_images=num_images,
    can_convert=not is_export and litert_cache.can_store_conversion(directory),
  )
  if plan.runtime == 'litert':
    from official_bar.inference.runtimes import litert

    return litert.LiteRtRuntime(directory, plan)
  if plan.runtime == 'stablehlo':
    from official_bar.inference.runtimes import stablehlo

    return stablehlo.StableHloRuntime(directory, plan)
  from official_bar.inference.runtimes import tensorflow

  return tensorflow.TensorFlowRuntime(
    directory, device=device, plan=plan, device_name=device_name
  )
