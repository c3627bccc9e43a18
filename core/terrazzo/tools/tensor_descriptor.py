"""`TensorDescriptor`, under the name that Triton's users import it by."""

from terrazzo.runtime.arguments.descriptor import TensorDescriptor

__all__ = ["TensorDescriptor"]
