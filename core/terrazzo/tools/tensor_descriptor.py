"""`TensorDescriptor`, under the name that Triton's users import it by."""

from terrazzo.runtime.descriptor import TensorDescriptor

__all__ = ["TensorDescriptor"]
