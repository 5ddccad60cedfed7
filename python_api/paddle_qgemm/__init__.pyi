# The public names. lazy_loader reads this list too, and imports each on first use.

from . import compat as compat
from .layers.linear import QuantLinear as QuantLinear
from .layers.moe import QuantMoE as QuantMoE
from .layers.parallel import ColumnParallelQuantLinear as ColumnParallelQuantLinear
from .layers.parallel import ParallelQuantMoE as ParallelQuantMoE
from .layers.parallel import RowParallelQuantLinear as RowParallelQuantLinear
from .models.checkpoint import Checkpoint as Checkpoint
from .models.checkpoint import load as load
from .models.checkpoint import save as save
from .models.loading import load_model as load_model
from .models.quantize import quantize_model as quantize_model
from .models.recording import record as record
from .models.saving import save_model as save_model
from .operators.joining import join_weights as join_weights
from .operators.joining import stack_experts as stack_experts
from .operators.matmul import matmul as matmul
from .operators.native import register_operators as register_operators
from .operators.packing import pack_quantized as pack_quantized
from .operators.packing import pack_weight as pack_weight
from .operators.quantize import quantize as quantize
from .operators.weight import PackedWeight as PackedWeight
from .storage.shards import Shard as Shard

__version__: str
